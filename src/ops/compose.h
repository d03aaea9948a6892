// Lets one op's decomposition use another op of the table.
#pragma once

#include "ops/call.h"

namespace weft::ops {

// Converts to an op's argument. An absent Val is None.
struct Given {
  Given() = default;
  Given(Value value) : value(std::move(value)) {}
  Given(Val x) : value(x ? Value{x} : Value{}) {}
  Given(DType dtype) : value{dtype} {}
  Given(const char* text) : value{std::string(text)} {}
  Given(const Dims& integers);
  Given(const Vals& tensors);
  template <class T>
  requires std::is_arithmetic_v<T> Given(T number) : value{Scalar(number)} {}

  Value value;
};

// Raises if the table has no such op.
Value run_op(Program& program, std::string_view name, Value::List args);

// These run the op `name` in the program of `caller`.
Val call_op(const Call& caller, std::string_view name, std::initializer_list<Given> args);
Vals call_op_for_list(const Call& caller, std::string_view name, std::initializer_list<Given> args);

// What a gradient rule gets: a call, its results, and a tangent or an absent Val for each.
struct Forward : Call {
  // Runs the op in the attribute `backward`, or else the one of this name and "_backward". An argument that is not
  // `given` is the first tangent, a mask that asks for all gradients, or this call's of the same name.
  Vals backward(std::initializer_list<std::pair<Name, Given>> given = {}) const;

  Vals results, tangents;
  Val y = results[0], g = tangents[0];
};

// The rule for an op whose backward op takes nothing but a tangent and its arguments.
inline Vals backward_op(const Forward& f) { return f.backward(); }

}  // namespace weft::ops
