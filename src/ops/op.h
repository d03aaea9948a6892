// The definition of an op, which every front end asks. Names are ATen's, with the overload unless it is the default.
#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "graph/graph.h"
#include "ops/builder/val.h"
#include "ops/traits.h"

namespace weft::ops {

using Name = std::string_view;
using Value = Nested<Val>;
class Call;

struct Op {
  std::string name{};
  // In the order of ATen's schema, up to the last that matters. The main operand is `self` and a tangent is `grad`.
  std::vector<std::string> arguments{};
  // Constants that tell apart the ops that share a decomposition, or that name a related op.
  std::map<std::string, Value, std::less<>> attributes{};
  Traits traits{};
  // Empty for an op that PyTorch takes apart before Weft sees it, or that is SizedByData.
  std::function<Value(const Call&)> decompose{};
  int formula_operands = 0;  // if it is given by a formula, how many arguments that promotes

  Name without_overload() const { return Name(name).substr(0, name.find('.')); }
  // The number of arguments if it has no such one.
  size_t place_of(Name argument) const { return std::ranges::find(arguments, argument) - arguments.begin(); }
  // The op that an attribute names, or null.
  const Op* related(Name attribute) const;
};

const std::map<std::string, Op, std::less<>>& definitions();
// Null unless there is one with a decomposition.
const Op* find_op(Name name);
inline bool has_trait(Name name, Trait trait) {
  const Op* const op = find_op(name);
  return op != nullptr && op->traits.has(trait);
}

}  // namespace weft::ops

namespace weft {

// Whether a front end's graph may hold it.
bool has_op(std::string_view name);
// Of those, sorted.
std::vector<std::string> op_names();

}  // namespace weft
