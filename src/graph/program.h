// A graph with its sizes bound and its ops decomposed into primitives.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/primitives.h"

namespace weft {

struct TensorType {
  DType dtype;
  Dims sizes;

  bool operator==(const TensorType&) const = default;
};

using ValueId = int;

struct Node {
  Primitive primitive;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;

  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }

  bool operator==(const Node&) const = default;
};

// Nodes stand after those they read. A node whose outputs are all empty is never run.
class Program {
 public:
  Program() = default;
  explicit Program(bool prefers_routines) : prefers_routines_(prefers_routines) {}

  // Returns the outputs of an equal node if there is one. Raises if an output's size overflows.
  std::vector<ValueId> add(Primitive primitive, std::vector<ValueId> inputs, std::vector<TensorType> outputs);

  // Names the op and the graph's node that the next nodes come from, for errors at run time and for profiles.
  void set_origin(std::string op, int graph_node = -1) { origin_ = {std::move(op), graph_node}; }
  int64_t new_random_stream() { return random_streams_++; }
  // Whether an op that can be said in other primitives may emit a Routine in their place.
  bool prefers_routines() const { return prefers_routines_; }
  bool is_random() const { return random_streams_ > 0; }

  // add() invalidates the references that these return.
  const std::vector<Node>& nodes() const { return nodes_; }
  const TensorType& type(ValueId value) const { return types_[value]; }
  const Node& producer(ValueId value) const { return nodes_[producers_[value]]; }
  const std::string& origin(ValueId value) const { return origins_[producers_[value]].op; }
  // The first that asked for the value, or -1.
  int graph_node(ValueId value) const { return origins_[producers_[value]].graph_node; }
  int value_count() const { return static_cast<int>(types_.size()); }

  bool operator==(const Program& other) const { return nodes_ == other.nodes_ && types_ == other.types_; }

 private:
  struct Origin {
    std::string op;
    int graph_node = -1;
  };

  std::vector<Node> nodes_;
  std::vector<Origin> origins_;
  std::vector<TensorType> types_;
  std::vector<int> producers_;
  std::unordered_multimap<uint64_t, int> nodes_by_hash_;
  Origin origin_;
  int64_t random_streams_ = 0;
  bool prefers_routines_ = false;
};

std::string to_text(const TensorType& type);
std::string to_text(const Program& program);

}  // namespace weft
