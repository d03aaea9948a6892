// An op's arguments, with checked access. They are numbered as in ATen's schema.
#pragma once

#include "graph/graph.h"
#include "ops/builder/val.h"

namespace weft::ops {

using Value = Nested<Val>;

std::string describe(const Value& value);

class Call {
 public:
  Call(Program& program, std::string_view name, Value::List args)
      : program_(&program), name_(name), args_(std::move(args)) {}

  Program& program() const { return *program_; }
  // For a decomposition that serves several ops.
  std::string_view name() const { return name_; }
  bool name_has(std::string_view part) const { return name_.find(part) != std::string_view::npos; }

  // Whether the argument is there and is not None.
  bool has(size_t i) const { return i < args_.size() && !args_[i].is_none(); }
  const Value& value(size_t i) const;
  const Value::List& list(size_t i) const;

  Val tensor(size_t i) const;
  Val optional_tensor(size_t i) const { return has(i) ? tensor(i) : Val{}; }
  // None gives an absent Val, and is refused unless `optional`.
  Vals tensors(size_t i, bool optional = false) const;
  // A tensor or a number.
  Val operand(size_t i) const;
  // A number, which may be known only at run time, or a 0-dim tensor.
  Val number(size_t i) const;

  // These are needed when the plan is made.
  Scalar scalar(size_t i) const { return to_scalar(i, value(i)); }
  int64_t integer(size_t i) const { return to_integer(i, value(i)); }
  double real(size_t i) const { return scalar(i).to_double(); }
  bool flag(size_t i) const { return integer(i) != 0; }
  const std::string& string(size_t i) const;
  DType dtype(size_t i, DType if_none) const;
  Dims integers(size_t i) const;
  // One integer stands for all `count`.
  Dims integers(size_t i, int64_t count) const;

  int64_t axis(size_t i, int64_t rank) const;
  // From an axis or a list of them: wrapped, distinct and sorted. A 0-dim tensor has none.
  Dims axes(size_t i, int64_t rank) const;
  // As axes(), but None and an empty list mean all.
  Dims axes_or_all(size_t i, int64_t rank) const;

 private:
  [[noreturn]] void refuse(size_t i, std::string_view expected) const;
  Scalar to_scalar(size_t i, const Value& item) const;
  int64_t to_integer(size_t i, const Value& item) const;

  Program* program_;
  std::string_view name_;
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
