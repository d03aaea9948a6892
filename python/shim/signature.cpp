#include "signature.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/DefaultDtype.h>

#include <array>
#include <cfloat>
#include <cmath>

#include "conversions.h"
#include "session.h"

namespace weft::shim {
namespace {

// Ops compare numbers with 0, 1 and the limits of the dtypes. Values that lie alike among these pass the same checks.
int64_t value_class(double value) {
  static constexpr std::array<double, 17> kLandmarks{0,      1,          127,     128,     129,        256,
                                                     32767,  32768,      65504,   65520,   0x1p31 - 1, 0x1p31,
                                                     0x1p63, 0x1.fep127, FLT_MAX, DBL_MAX, HUGE_VAL};
  if (std::isnan(value)) return 0;
  const double size = std::abs(value);
  int64_t place = 0;
  while (kLandmarks[place] < size) ++place;
  return (2 * place + (kLandmarks[place] == size ? 2 : 1)) * (std::signbit(value) ? -1 : 1);
}

bool has_quick_power(double exponent) { return std::abs(exponent) <= 8 && exponent * 2 == std::floor(exponent * 2); }

std::optional<int> first_weft_device(std::span<const c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && is_on_weft(value.toTensor())) return value.toTensor().device().index();
    if (!value.isList()) continue;
    const c10::ArrayRef<c10::IValue> items = value.toListRef();
    if (const std::optional<int> found = first_weft_device({items.data(), items.size()})) return found;
  }
  return std::nullopt;
}

// The tensor that a value is, or that its list of one holds. Null if there is none.
const at::Tensor* only_tensor(const c10::IValue& value) {
  if (value.isList()) return value.toListRef().empty() ? nullptr : only_tensor(value.toListRef()[0]);
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

int device_of_call(const Form& form, std::span<const c10::IValue> arguments) {
  if (form.device_at != kAbsent && arguments[form.device_at].isDevice()) {
    TORCH_CHECK(form.pin_memory_at == kAbsent || !arguments[form.pin_memory_at].toOptional<bool>().value_or(false),
                "Only dense CPU tensors can be pinned");
    return checked_index(arguments[form.device_at].toDevice().index());
  }
  return checked_index(first_weft_device(arguments).value_or(-1));
}

}  // namespace

Signature::Signature(const Form& form, std::span<const c10::IValue> arguments, Numbers numbers)
    : form_(form), numbers_(numbers), device_(device_of_call(form, arguments)) {
  inputs_.reserve(form.argument_count);
  words_.push_back(reinterpret_cast<int64_t>(&form));
  put(dtype_for(c10::get_default_dtype_as_scalartype()));
  for (const int place : form.targets) {
    const at::Tensor* const target = place != kAbsent ? only_tensor(arguments[place]) : nullptr;
    target != nullptr ? add_target(*target) : put(Token::None);
  }
  for (const FormArgument& argument : form.arguments) {
    if (argument.source != kAbsent && !arguments[argument.source].isNone()) {
      add_argument(arguments[argument.source], argument);
    } else if (argument.role == Role::ResultType && !targets_.empty() &&
               !form.op->traits.has(ops::Trait::NeedsExactOut)) {
      put(Token::DType);
      put(dtype_for(targets_[0]->scalar_type()));
    } else {
      put(Token::None);
    }
  }
  words_.push_back(static_cast<int64_t>(shares_memory_));
}

DType Signature::dtype_for(c10::ScalarType dtype) {
  const std::optional<DType> known = engine_dtype(dtype);
  if (!known) obstacle_ = "Weft has no such dtype";
  return known.value_or(DType::Bool);
}

Scalar Signature::scalar_for(const c10::Scalar& scalar) {
  if (scalar.isFloatingPoint()) return scalar.toDouble();
  if (scalar.isBoolean()) return scalar.toBool();
  if (scalar.type() == c10::kLong) return scalar.toLong();
  obstacle_ = "a number is too large for int64";
  return {};
}

void Signature::add_argument(const c10::IValue& value, const FormArgument& argument) {
  if (argument.role == Role::Contiguity) {
    add_constant(value.toTensor().is_contiguous());
  } else if (value.isTensor() && value.toTensor().defined()) {
    add_operand(value.toTensor(), argument.role == Role::Indices);
  } else if (value.isTensor() || value.isNone()) {
    put(Token::None);
  } else if (argument.role == Role::DType || argument.role == Role::ResultType) {
    put(Token::DType);
    put(dtype_for(value.toScalarType()));
  } else if (value.isScalar()) {
    add_number(value.toScalar(), argument);
  } else if (value.isList()) {
    put(Token::List);
    words_.push_back(std::ssize(value.toListRef()));
    for (const c10::IValue& item : value.toListRef()) add_argument(item, argument);
  } else if (value.isString()) {
    put(Token::String);
    words_.push_back(std::ssize(value.toStringRef()));
    words_.append(value.toStringRef().begin(), value.toStringRef().end());
  } else {
    obstacle_ = "Weft does not take one of its arguments";
  }
}

void Signature::add_number(const c10::Scalar& given, const FormArgument& argument) {
  if (given.isComplex()) {
    put(Token::Complex);
    add_number(given.toComplexDouble().real(), argument);
    return add_number(given.toComplexDouble().imag(), argument);
  }
  const Scalar number = scalar_for(given);
  const double value = number.to_double();
  const bool varies = argument.role == Role::Exponent ? !has_quick_power(value) : argument.role == Role::Number;
  const std::optional<double> before = std::exchange(last_number_, value);
  if (!varies || numbers_ == Numbers::AsConstants || argument.neutral == value) return add_constant(number);
  put(Token::Number);
  put(number.dtype());
  // Bounds come in pairs, whose order is checked.
  words_.push_back(value_class(value) * 2 + static_cast<int64_t>(before && *before > value));
  inputs_.emplace_back(number);
}

void Signature::add_constant(Scalar value) {
  put(Token::Constant);
  put(value.dtype());
  words_.push_back(value.bits());
}

void Signature::add_target(const at::Tensor& tensor) {
  if (tensor.device() != torch_device(device_)) refuse_device(tensor);
  if (tensor.is_conj() || tensor.is_neg()) obstacle_ = "it writes to a lazy conjugate or negation";
  Tensor input = for_writing(tensor, dtype_for(tensor.scalar_type()));
  if (!form_.is_idempotent) at::assert_no_internal_overlap(tensor);
  for (size_t d = 0; form_.is_idempotent && d < input.sizes().size(); ++d) {
    if (input.strides()[d] == 0) input.layout.sizes[d] = std::min<int64_t>(input.sizes()[d], 1);
  }
  add_input(tensor, std::move(input));
  targets_.push_back(&tensor);
}

void Signature::add_operand(const at::Tensor& tensor, bool is_index) {
  if (tensor.is_cpu() && tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    const c10::Scalar given = at::native::_local_scalar_dense_cpu(tensor);
    if (given.isComplex()) return add_number(given, {kAbsent, Role::Number});
    const Scalar number = scalar_for(given);
    put(Token::Wrapped);
    put(number.dtype());
    inputs_.emplace_back(number);
    return;
  }
  if (tensor.is_cpu() && (is_index || tensor.dim() == 0)) {
    return add_operand(uploaded_.emplace_back(tensor.to(torch_device(device_))), is_index);
  }
  if (tensor.device() != torch_device(device_)) refuse_device(tensor);
  for (size_t i = 0; i < targets_.size(); ++i) {
    if (!is_same_view(*targets_[i], tensor)) continue;
    put(Token::Target);
    words_.push_back(static_cast<int64_t>(i));
    return;
  }
  if (tensor.is_conj()) put(Token::Conjugate);
  if (tensor.is_neg()) put(Token::Negation);
  add_input(tensor, for_reading(tensor, dtype_for(tensor.scalar_type())));
}

void Signature::add_input(const at::Tensor& tensor, Tensor input) {
  for (const at::Tensor* target : targets_) {
    if (!may_overlap(*target, tensor)) continue;
    // A value to fill with may be one of the target's elements.
    const bool is_fill_value = form_.is_idempotent || (form_.choice != Choice::None && tensor.numel() == 1);
    if (!is_fill_value) at::assert_no_partial_overlap(*target, tensor);
    shares_memory_ = true;
  }
  put(Token::Tensor);
  put(input.dtype);
  words_.push_back(std::ssize(input.sizes()));
  words_.append(input.sizes().begin(), input.sizes().end());
  words_.append(input.strides().begin(), input.strides().end());
  inputs_.emplace_back(std::move(input));
}

void Signature::refuse_device(const at::Tensor& tensor) const {
  TORCH_CHECK(false, form_.name, ": Expected all tensors to be on the same device, but found at least two devices, ",
              torch_device(device_), " and ", tensor.device(), "!");
}

}  // namespace weft::shim
