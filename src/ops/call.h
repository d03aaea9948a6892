// An op's arguments and attributes by name, with checked access.
#pragma once

#include "ops/op.h"

namespace weft::ops {

std::string describe(const Value& value);

class Call {
 public:
  Call(Program& program, const Op& op, Value::List args) : program_(&program), op_(&op), args_(std::move(args)) {}

  Program& program() const { return *program_; }
  const Op& op() const { return *op_; }

  // Whether this op has it, and it is given and not None.
  bool has(Name name) const;
  const Value& value(Name name) const;
  const Value::List& list(Name name) const;

  Val tensor(Name name) const;
  Val self() const { return tensor("self"); }
  Val grad() const { return tensor("grad"); }
  Val optional_tensor(Name name) const { return has(name) ? tensor(name) : Val{}; }
  // None gives an absent Val, and is refused unless `optional`.
  Vals tensors(Name name, bool optional = false) const;
  // A tensor or a number.
  Val operand(Name name) const;
  // A number, which may be known only at run time, or a 0-dim tensor.
  Val number(Name name) const;

  // These are needed when the plan is made.
  Scalar scalar(Name name) const { return scalar(name, value(name)); }
  Scalar scalar(Name list, const Value& item) const;
  int64_t integer(Name name) const { return integer(name, value(name)); }
  double real(Name name) const { return scalar(name).to_double(); }
  bool flag(Name name) const { return integer(name) != 0; }
  bool flag(Name name, bool if_none) const { return has(name) ? flag(name) : if_none; }
  const std::string& string(Name name) const;
  DType dtype(DType if_none, Name name = "dtype") const;
  // What a factory is asked for by `size` and `dtype`, or else by `self`.
  TensorType requested_type(DType otherwise = DType::F32) const;
  Dims integers(Name name) const;
  // One integer stands for all `count`.
  Dims integers(Name name, int64_t count) const;

  // These read `dim`, unless they are given another name.
  int64_t axis(int64_t rank, Name name = "dim") const;
  // From an axis or a list of them: wrapped, distinct and sorted. A 0-dim tensor has none.
  Dims axes(int64_t rank, Name name = "dim") const;
  // As axes(), but None and an empty list mean all.
  Dims axes_or_all(int64_t rank) const;

 private:
  const Value* find(Name name) const;
  [[noreturn]] void refuse(Name name, std::string_view expected) const;
  int64_t integer(Name name, const Value& item) const;

  Program* program_;
  const Op* op_;
  Value::List args_;
};

// These return x, or raise an error that calls it `role`. An absent x passes.
Val expect_rank(Val x, std::string_view role, int64_t lowest, int64_t highest);
Val expect_rank(Val x, std::string_view role, int64_t rank);
Val expect_sizes(Val x, std::string_view role, const Dims& sizes);
Val expect_dtype(Val x, std::string_view role, DType dtype);
Val expect_float(Val x, std::string_view role);

// A number to fill a tensor of `dtype` with. Raises if it is known to be out of that dtype's range.
Val fill_value(Val number, DType dtype);

}  // namespace weft::ops
