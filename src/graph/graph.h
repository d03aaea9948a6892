// What a front end builds: ATen ops whose sizes are not known yet. Integers flow through it as values, so one graph
// serves every batch size and sequence length.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/layout.h"
#include "core/scalar.h"

namespace weft {

// An op's argument or result: None, a number, a string, a dtype, a Leaf, or a list of these.
template <class Leaf>
struct Nested {
  using List = std::vector<Nested>;
  std::variant<std::monostate, Scalar, std::string, DType, Leaf, List> value;

  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&value);
  }
  bool is_none() const { return value.index() == 0; }

  bool operator==(const Nested&) const = default;
};

// The result of a graph node. An op with several results gives a list, which "getitem" takes apart.
struct NodeRef {
  int node;

  bool operator==(const NodeRef&) const = default;
};

using GraphArg = Nested<NodeRef>;

enum class InputKind : uint8_t {
  Tensor,
  FrozenTensor,  // promised not to change, so what is computed from these alone can be kept between calls
  Size,          // a number that is bound when a plan is made, and so is part of its key
  Number,        // a scalar operand, read at run time
};

struct GraphNode {
  std::string op;              // ATen's name and overload ("add.Tensor", "relu"); empty for an input
  std::vector<GraphArg> args;  // in the order of ATen's schema, keyword-only ones included

  bool operator==(const GraphNode&) const = default;
};

struct GraphInput {
  int node;
  InputKind kind;
  // Frozen inputs of several graphs are the same tensor if they have one name and run with one FrozenConstants.
  std::optional<int> name{};

  bool operator==(const GraphInput&) const = default;
};

// A tensor or a number. A tensor output never shares memory with an input or with another output.
struct GraphOutput {
  NodeRef value{};
  // It is dense, with its axes in this order, outermost first. Without an order the planner chooses.
  std::optional<Dims> order{};
  // Its memory comes from RunOptions::allocate_output.
  bool caller_allocates = false;
  // If set, it is written over this input once all else has run, and the result in its place is empty.
  std::optional<int> overwrites_input{};
  // Lets the plan write that input as it goes, with no temporary. The caller promises that no other input shares its
  // memory, and accepts that an error may leave it partly written.
  bool writes_directly = false;

  bool operator==(const GraphOutput&) const = default;
};

class Graph {
 public:
  NodeRef add_input(InputKind kind, std::optional<int> name = {});
  NodeRef add_node(std::string op, std::vector<GraphArg> args);
  void add_output(GraphOutput output);

  const std::vector<GraphNode>& nodes() const { return nodes_; }
  const std::vector<GraphInput>& inputs() const { return inputs_; }
  const std::vector<GraphOutput>& outputs() const { return outputs_; }

  // Only speeds up look-ups: graphs are compared in full.
  uint64_t hash() const { return hash_; }
  // About how much memory it holds.
  int64_t bytes() const { return bytes_; }

  bool operator==(const Graph&) const = default;

 private:
  void absorb(const GraphArg& arg);

  uint64_t hash_ = 0;
  int64_t bytes_ = 0;
  std::vector<GraphNode> nodes_;
  std::vector<GraphInput> inputs_;
  std::vector<GraphOutput> outputs_;
};

std::string to_text(const Graph& graph);

constexpr uint64_t mix_hash(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ (hash >> 29);
}

}  // namespace weft
