// A handle to a value of a Program, and element-wise arithmetic on it. What is built is simplified on the way:
// identities are dropped, constants folded, and a function of broadcast values is computed before the broadcast.
#pragma once

#include <optional>
#include <span>

#include "core/error.h"
#include "graph/program.h"

namespace weft::ops {

class Val {
 public:
  // An absent tensor: None.
  Val() = default;
  // A wrapped value is a Python number, which takes the dtype of the tensor that it meets.
  Val(Program& program, ValueId id, bool wrapped = false) : program_(&program), id_(id), wrapped_(wrapped) {}

  explicit operator bool() const { return program_ != nullptr; }
  Program& program() const { return *program_; }
  ValueId id() const { return id_; }
  bool is_wrapped() const { return wrapped_; }

  DType dtype() const { return program_->type(id_).dtype; }
  Dims sizes() const;
  int64_t rank() const { return std::ssize(program_->type(id_).sizes); }
  // A negative axis counts from the end.
  int64_t size(int64_t axis) const { return program_->type(id_).sizes[axis < 0 ? axis + rank() : axis]; }
  int64_t count() const { return element_count(program_->type(id_).sizes); }

  // The primitive that made it, if that is a P. The pointer holds until the next value is built.
  template <class P>
  const P* made_by() const {
    return program_->producer(id_).as<P>();
  }
  // The first input of that primitive.
  Val source() const { return {*program_, program_->producer(id_).inputs[0]}; }

 private:
  Program* program_ = nullptr;
  ValueId id_ = -1;
  bool wrapped_ = false;
};

using Vals = std::vector<Val>;

std::string to_text(Val x);

// Adds a node as it is, but for one whose outputs are empty, which gives constants.
Vals emit(Program& program, const Primitive& primitive, const Vals& inputs, const std::vector<TensorType>& outputs);
Val emit_one(const Primitive& primitive, const Vals& inputs, DType dtype, const Dims& sizes);
// For a sum of products: the result has the compute type, and is zero if an input is empty.
Val emit_sum(const Primitive& primitive, const Vals& inputs, const Dims& sizes);
// Whether to emit a routine on these in place of other primitives. Both pass over absent inputs.
bool prefers_routine(const Vals& inputs);
Vals emit_routine(const prim::Routine& routine, Vals inputs, const std::vector<TensorType>& outputs);

Val number(Program& program, Scalar value);
Val full(Program& program, const Dims& sizes, Scalar value, DType dtype);
// Zeros of the dtype of `like`.
Val zeros(Val like, const Dims& sizes);
// 0, 1, ..., length - 1.
Val iota(Program& program, int64_t length, DType dtype = DType::I64);
// The dtype that is fastest to compare positions in and that holds those up to `length` exactly.
DType position_type(int64_t length);
// The one value that all of x's elements have, if that is known now.
std::optional<Scalar> constant_of(Val x);
bool is_constant(Val x, double value);

// PyTorch's result_type. Absent operands are passed over.
DType result_type(const Vals& operands);
// float32 for float16 and bfloat16, and otherwise the same.
DType wide_type(DType dtype);
// float32 for integers and bool, and otherwise the same.
DType float_type(DType dtype);

Val cast(Val x, DType dtype);
Val widen(Val x);
// x as an operand of an op on `dtype`, in wide_type(dtype). A number is not rounded to a short float on the way.
Val widen_as(Val x, DType dtype);

// A Val or a literal number. One operand of each function below must be a Val.
struct Operand {
  Operand(Val value) : value(value) {}
  template <class T>
  requires std::is_arithmetic_v<T> Operand(T literal) : literal(literal) {}

  Val value;
  Scalar literal;
};

// These broadcast and promote as PyTorch does. Arithmetic on numbers alone gives a number.
Val apply(std::string_view function, std::initializer_list<Operand> operands);
Val predicate(std::string_view function, std::initializer_list<Operand> operands);
Val where(Val condition, Operand a, Operand b);
// Broadcasts, and leaves dtypes to the caller.
Val map(const ElementOp& function, const Vals& inputs, DType result);

Val operator+(Operand a, Operand b);
Val operator-(Operand a, Operand b);
Val operator*(Operand a, Operand b);
Val operator/(Operand a, Operand b);
Val operator-(Val a);
Val operator<(Operand a, Operand b);
Val operator<=(Operand a, Operand b);
Val operator>(Operand a, Operand b);
Val operator>=(Operand a, Operand b);
Val operator&(Val a, Val b);
Val operator|(Val a, Val b);
Val eq(Operand a, Operand b);
Val ne(Operand a, Operand b);
Val fma(Operand a, Operand b, Operand c);
Val maximum(Operand a, Operand b);
Val minimum(Operand a, Operand b);
Val clamp(Val x, Operand low, Operand high);
Val abs(Val x);
Val exp(Val x);
Val log(Val x);
Val log1p(Val x);
Val sqrt(Val x);
Val rsqrt(Val x);
Val sigmoid(Val x);
Val floor(Val x);
// Small constant exponents become products and roots.
Val pow(Val x, Val exponent);

inline constexpr double kInfinity = __builtin_inf();
inline constexpr double kNan = __builtin_nan("");

}  // namespace weft::ops
