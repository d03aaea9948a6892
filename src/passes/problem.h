// What the passes are given, and the questions that several of them ask about it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/program.h"
#include "passes/pass_control.h"

namespace weft {

struct ProblemInput {
  DType dtype = DType::I64;
  Layout layout;
  bool frozen = false;
  bool is_number = false;  // 8 bytes in the host's memory, whatever the device
};

struct ProblemOutput {
  ValueId value;
  std::optional<Dims> order;
  std::optional<int> overwrites_input;
  bool writes_directly = false;
};

struct Problem {
  Program program;
  std::vector<ProblemInput> inputs;  // one for each of the graph's
  std::vector<ProblemOutput> outputs;
  PassControl control{};
  // As on GPUs, where a loop that reads a narrow float many times loses nothing by widening it each time.
  bool widens_for_free = false;
};

template <class... Primitives>
bool is_any_of(const Node& node) {
  return is_any_of<Primitives...>(node.primitive);
}

inline bool is_view(const Node& node) { return is_any_of<prim::View, prim::Reshape>(node); }
// A loop can work these out on the spot, so they need no memory.
inline bool is_element_wise(const Node& node) {
  return is_any_of<prim::Map, prim::Cast, prim::Constant, prim::Iota, prim::Random>(node);
}
// Whether the node reads this input inside a loop, and not through a kernel that needs it in memory.
bool reads_in_loop(const Node& node, size_t input);
// Whether the node is a floating-point product, whose result can go straight into a loop.
bool takes_epilogue(const Program& program, const Node& node);

inline int64_t count_of(const Program& program, ValueId value) { return element_count(program.type(value).sizes); }

// The value under any views of it.
ValueId base_of(const Program& program, ValueId value);
// Where `view` lies, given where its direct source does.
std::optional<Access> apply_view(const Program& program, ValueId view, const Access& source);
// Where `value` lies, given where its base does.
std::optional<Access> access_from_base(const Program& program, ValueId value, const Access& base);
// The reverse; nothing if a view on the way drops or repeats elements.
std::optional<Access> access_of_base(const Program& program, ValueId value, Access access);

// For each value, how many times nodes and outputs read it.
std::vector<int> use_counts(const Problem& problem);
// For each value, whether it is the same on every call. All false unless an input is frozen.
std::vector<bool> constant_values(const Problem& problem);

// The part of `program` that `roots` need, which are renumbered to match.
Program extract(const Program& program, std::span<ValueId> roots);
// Adds a copy of `node` to `to`, reading `inputs`, and returns its outputs.
std::vector<ValueId> copy_node(const Program& from, const Node& node, std::vector<ValueId> inputs, Program& to);

}  // namespace weft
