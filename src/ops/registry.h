// How the op families fill the table.
#pragma once

#include "ops/call.h"

namespace weft::ops {

// A signature names the ops that share a definition, and then their arguments. Attributes stand in brackets, and are
// integers, words or true: "avg_pool2d[rank=2] avg_pool3d[rank=3](self, size) sort(self, dim) tril[lower](self)".
class Registry {
 public:
  void add(Name signature, const Traits& traits, Val (*decompose)(const Call&));
  void add(Name signature, const Traits& traits, Vals (*decompose)(const Call&));
  void add(Name signature, const Traits& traits, Value (*decompose)(const Call&));
  void add(Name signature, auto decompose) { add(signature, {}, decompose); }

  // An element-wise op given by a formula. It gets the op's first arguments promoted and widened, and its result is
  // narrowed again.
  void add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val));
  void add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val, Val));
  void add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val, Val, Val));
  using Formula = std::function<Val(const Call&, const Vals&)>;
  void add_formula(Name signature, const Traits& traits, int arity, const Formula& formula);

  // Ops that have traits and no decomposition.
  void declare(Name signature, const Traits& traits) { insert(signature, {.traits = traits}); }

  std::map<std::string, Op, std::less<>> ops;

 private:
  void insert(Name signature, Op op);
};

// The dtype that an op under this rule works in. Raises if it refuses these operands.
DType operand_type(Promotion promotion, const Vals& operands);

}  // namespace weft::ops
