// Sizes, and Python's arithmetic on them.
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

bool is_real(Val x) { return x.dtype() == DType::F64; }

// A sym op's operand: an int64 or float64 number.
Val argument(const Call& c, Name name) {
  const Val x = c.number(name);
  return {c.program(), cast(x, is_float(x.dtype()) ? DType::F64 : DType::I64).id(), true};
}

// What is known now becomes a Scalar, so that it can be a size. The rest is computed at run time.
Value result(Val x) {
  const std::optional<Scalar> value = constant_of(x);
  return value ? Value{*value} : Value{Val{x.program(), x.id(), true}};
}

bool are_known_integers(Val a, Val b) { return !is_real(a) && !is_real(b) && constant_of(a) && constant_of(b); }

int64_t known(Val x) { return constant_of(x).value_or(0).to_int(); }

// Raises where Python's integers would outgrow int64, in which the function wraps.
Value arithmetic(std::string_view function, Val a, Val b) {
  if (are_known_integers(a, b)) {
    int64_t exact = 0;
    const bool overflows = (function == "add" && __builtin_add_overflow(known(a), known(b), &exact)) ||
                           (function == "sub" && __builtin_sub_overflow(known(a), known(b), &exact)) ||
                           (function == "mul" && __builtin_mul_overflow(known(a), known(b), &exact)) ||
                           (function == "floor_divide" && known(a) == INT64_MIN && known(b) == -1);
    if (overflows) fail(ErrorKind::Memory, "the result for ", known(a), " and ", known(b), " overflows 64 bits");
  }
  return result(apply(function, {a, b}));
}

Value binary(const Call& c) { return arithmetic(c.string("function"), argument(c, "a"), argument(c, "b")); }

Value quotient(const Call& c) {
  check(!is_constant(argument(c, "b"), 0), "ZeroDivisionError: got a divisor of 0, expected any other");
  return binary(c);
}

Value power_of_sizes(const Call& c) {
  const Val base = argument(c, "a");
  const Val exponent = argument(c, "b");
  if (is_real(base) || is_real(exponent) || known(exponent) < 0) {
    check(!is_constant(base, 0) || constant_of(exponent).value_or(0).to_double() >= 0,
          "ZeroDivisionError: got 0 to a negative power");
    return result(apply("pow", {base * 1.0, exponent}));
  }
  int64_t product = 1;
  int64_t square = c.integer("a");
  for (int64_t n = c.integer("b"); n > 0; n /= 2) {
    if (n % 2 != 0) product = checked_mul(product, square);
    if (n > 1) square = checked_mul(square, square);
  }
  return {product};
}

Value to_integer(const Call& c) {
  const Val whole = apply(c.string("function"), {argument(c, "a")});
  if (const std::optional<Scalar> value = constant_of(whole); value && is_real(whole)) {
    check(value->to_double() >= -0x1p63 && value->to_double() < 0x1p63, "got ", *value,
          ", expected a number that int64 holds without overflow");
  }
  return result(cast(whole, DType::I64));
}

Value bitwise(const Call& c) {
  const bool on_bools = c.number("a").dtype() == DType::Bool && c.number("b").dtype() == DType::Bool;
  return on_bools ? result(predicate(c.string("logical"), {c.number("a"), c.number("b")})) : binary(c);
}

Value item(const Call& c) {
  const Value::List& items = c.list("list");
  const int64_t index = c.integer("index");
  const int64_t count = std::ssize(items);
  if (index < -count || index >= count) {
    fail(ErrorKind::Index, "index ", index, " is out of range for a list of ", count);
  }
  return items[index < 0 ? index + count : index];
}

}  // namespace

void add_sizes(Registry& table) {
  table.add("sym.assert(self, message)", OnSizes, [](const Call& c) {
    check(c.flag("self"), "got data for which it is false that ", c.string("message"), ", as the model assumes");
    return c.value("self");
  });
  table.add("getitem(list, index)", TakesComplex, item);
  table.add("sym_size.int(self, dim)", TakesComplex, [](const Call& c) {
    const Val x = expect_rank(c.self(), "input", 1, INT64_MAX);
    return Value{x.size(c.axis(x.rank()))};
  });
  table.add("sym_numel(self)", TakesComplex, [](const Call& c) { return Value{c.self().count()}; });
  table.add(
      "sym.add[function=add] sym.sub[function=sub] sym.mul[function=mul] sym.max[function=maximum] "
      "sym.min[function=minimum](a, b)",
      OnSizes, binary);
  table.add("sym.floordiv[function=floor_divide] sym.mod[function=remainder] sym.truediv[function=div](a, b)", OnSizes,
            quotient);
  table.add("sym.pow(a, b)", OnSizes, power_of_sizes);
  table.add("sym.neg(a)", OnSizes,
            [](const Call& c) { return arithmetic("mul", argument(c, "a"), number(c.program(), -1)); });
  table.add("sym.sqrt(a)", OnSizes, [](const Call& c) {
    const Val x = argument(c, "a");
    check(!is_constant(x < 0, 1), "got ", describe(c.value("a")), ", expected a number that is not negative");
    return result(sqrt(x));
  });
  table.add("sym.float(a)", OnSizes, [](const Call& c) { return result(cast(argument(c, "a"), DType::F64)); });
  table.add("sym.int[function=trunc] sym.floor[function=floor] sym.ceil[function=ceil](a)", OnSizes, to_integer);
  table.add("sym.not(a)", OnSizes, [](const Call& c) { return result(eq(argument(c, "a"), 0)); });
  table.add("sym.and[function=bitwise_and,logical=logical_and] sym.or[function=bitwise_or,logical=logical_or](a, b)",
            OnSizes, bitwise);
  for (const Name function : {"eq", "ne", "lt", "le", "gt", "ge"}) {
    table.add(text("sym.", function, "[function=", function, "](a, b)"), OnSizes, [](const Call& c) {
      return result(predicate(c.string("function"), {argument(c, "a"), argument(c, "b")}));
    });
  }
}

}  // namespace weft::ops
