#include "ops/call.h"

#include <algorithm>
#include <cmath>

#include "ops/builder/views.h"

namespace weft::ops {
namespace {

[[noreturn]] void refuse_tensor(Val x, std::string_view role, const std::string& expected) {
  fail(ErrorKind::Value, "got ", role, " ", x, ", expected ", expected);
}

bool fits(Scalar value, DType dtype) {
  const double given = value.to_double();
  if (is_float(dtype)) return !std::isfinite(given) || std::isfinite(value.rounded_to(dtype).to_double());
  if (!is_integer(dtype)) return true;
  if (dtype == DType::U8) return std::abs(given) < 256;  // PyTorch lets small negative numbers wrap
  return value.rounded_to(dtype).to_double() == std::trunc(given);
}

}  // namespace

std::string describe(const Value& value) {
  if (const auto* scalar = value.get_if<Scalar>()) return to_text(*scalar);
  if (const auto* string = value.get_if<std::string>()) return text("'", *string, "'");
  if (const auto* dtype = value.get_if<DType>()) return to_text(*dtype);
  if (const auto* tensor = value.get_if<Val>()) return to_text(*tensor);
  const auto* list = value.get_if<Value::List>();
  if (list == nullptr) return "None";
  std::string items;
  for (const Value& item : *list) items += text(items.empty() ? "" : ", ", describe(item));
  return text("[", items, "]");
}

void Call::refuse(Name name, std::string_view expected) const {
  fail(ErrorKind::Value, "got ", describe(value(name)), " as '", name, "', expected ", expected);
}

const Value* Call::find(Name name) const {
  if (const size_t at = op_->place_of(name); at < op_->arguments.size())
    return at < args_.size() ? &args_[at] : nullptr;
  const auto attribute = op_->attributes.find(name);
  return attribute != op_->attributes.end() ? &attribute->second : nullptr;
}

bool Call::has(Name name) const {
  const Value* const found = find(name);
  return found != nullptr && !found->is_none();
}

const Value& Call::value(Name name) const {
  const Value* const found = find(name);
  if (found == nullptr) fail(ErrorKind::Value, "got ", args_.size(), " arguments, expected '", name, "' too");
  return *found;
}

const Value::List& Call::list(Name name) const {
  const auto* items = value(name).get_if<Value::List>();
  if (items == nullptr) refuse(name, "a list");
  return *items;
}

Val Call::tensor(Name name) const {
  const auto* x = value(name).get_if<Val>();
  if (x == nullptr) refuse(name, "a tensor");
  return {*program_, x->id()};
}

Vals Call::tensors(Name name, bool optional) const {
  Vals result;
  for (const Value& item : list(name)) {
    const auto* x = item.get_if<Val>();
    if (x == nullptr && !(optional && item.is_none())) refuse(name, "a list of tensors");
    result.push_back(x != nullptr ? Val{*program_, x->id()} : Val{});
  }
  if (result.empty()) refuse(name, "at least one tensor");
  return result;
}

Val Call::operand(Name name) const {
  if (const auto* constant = value(name).get_if<Scalar>()) return ops::number(*program_, *constant);
  const auto* x = value(name).get_if<Val>();
  if (x == nullptr) refuse(name, "a tensor or a number");
  return *x;
}

Val Call::number(Name name) const {
  const Val x = operand(name);
  if (x.rank() != 0) refuse(name, "a number or a 0-dim tensor");
  return x;
}

Scalar Call::scalar(Name name, const Value& item) const {
  if (const auto* constant = item.get_if<Scalar>()) return *constant;
  if (const auto* x = item.get_if<Val>(); x != nullptr && x->is_wrapped()) {
    fail(ErrorKind::Unsupported, "'", name, "' is known only at run time, but is needed to make the plan");
  }
  refuse(name, "a number");
}

int64_t Call::integer(Name name, const Value& item) const {
  const Scalar constant = scalar(name, item);
  if (constant.dtype() == DType::F64) refuse(name, "an integer");
  return constant.to_int();
}

const std::string& Call::string(Name name) const {
  const auto* result = value(name).get_if<std::string>();
  if (result == nullptr) refuse(name, "a string");
  return *result;
}

DType Call::dtype(DType if_none, Name name) const {
  if (!has(name)) return if_none;
  const auto* result = value(name).get_if<DType>();
  if (result == nullptr) refuse(name, "a dtype");
  return *result;
}

TensorType Call::requested_type(DType otherwise) const {
  return {dtype(has("self") ? self().dtype() : otherwise), has("size") ? integers("size") : self().sizes()};
}

Dims Call::integers(Name name) const {
  if (value(name).get_if<Value::List>() == nullptr) return {integer(name)};
  Dims result;
  for (const Value& item : list(name)) result.push_back(integer(name, item));
  return result;
}

Dims Call::integers(Name name, int64_t count) const {
  Dims result = integers(name);
  if (result.size() == 1) result.assign(count, int64_t{result[0]});
  if (std::ssize(result) != count) refuse(name, text("1 or ", count, " integers"));
  return result;
}

int64_t Call::axis(int64_t rank, Name name) const { return wrap_axis(integer(name), rank); }

Dims Call::axes(int64_t rank, Name name) const {
  Dims result = integers(name);
  for (int64_t& given : result) given = wrap_axis(given, rank);
  std::ranges::sort(result);
  if (std::ranges::adjacent_find(result) != result.end()) refuse(name, "each axis at most once");
  return rank == 0 ? Dims{} : result;
}

Dims Call::axes_or_all(int64_t rank) const {
  const Dims given = has("dim") ? axes(rank) : Dims{};
  return given.empty() ? identity_order(rank) : given;
}

Val expect_rank(Val x, std::string_view role, int64_t lowest, int64_t highest) {
  if (!x || (x.rank() >= lowest && x.rank() <= highest)) return x;
  if (lowest == highest) refuse_tensor(x, role, text(lowest, " axes"));
  refuse_tensor(x, role, x.rank() < lowest ? text("at least ", lowest, " axes") : text("at most ", highest, " axes"));
}

Val expect_rank(Val x, std::string_view role, int64_t rank) { return expect_rank(x, role, rank, rank); }

Val expect_sizes(Val x, std::string_view role, const Dims& sizes) {
  if (x && x.sizes() != sizes) refuse_tensor(x, role, text("sizes ", sizes));
  return x;
}

Val expect_dtype(Val x, std::string_view role, DType dtype) {
  if (x && x.dtype() != dtype) refuse_tensor(x, role, text("dtype ", dtype));
  return x;
}

Val expect_float(Val x, std::string_view role) {
  if (x && !is_float(x.dtype())) refuse_tensor(x, role, "a floating-point dtype");
  return x;
}

Val fill_value(Val number, DType dtype) {
  if (is_complex(number.dtype()) && !is_complex(dtype))
    fail(ErrorKind::Unsupported, "a complex number fills a real tensor");
  if (const std::optional<Scalar> value = constant_of(number); value && number.is_wrapped()) {
    check(fits(*value, dtype), "got the value ", *value, ", expected one that ", dtype, " holds without overflow");
  }
  return cast(number, dtype);
}

}  // namespace weft::ops
