// torch.autocast("weft"), with the policy that PyTorch has for CUDA.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <span>

#include "conversions.h"
#include "ivalues.h"
#include "ops/op.h"
#include "registration.h"
#include "result_strides.h"

// Declared here, since their header includes all of ATen.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace weft::shim {
namespace {

constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastPrivateUse1;

void call_in(c10::ScalarType dtype, const c10::OperatorHandle& op, c10::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  for (c10::IValue& value : std::span(stack).last(op.schema().arguments().size())) {
    value =
        map_tensors(value, [&](const at::Tensor& x) { return at::autocast::cached_cast(dtype, x, c10::kPrivateUse1); });
  }
  op.callBoxed(stack);
}

void call_in_low_precision(const c10::OperatorHandle& op, c10::Stack* stack) {
  call_in(at::autocast::get_autocast_dtype(c10::kPrivateUse1), op, *stack);
}

void call_in_float32(const c10::OperatorHandle& op, c10::Stack* stack) { call_in(c10::kFloat, op, *stack); }

void call_in_widest(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(c10::kPrivateUse1);
  for (const c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    map_tensors(value, [&](const at::Tensor& x) {
      if (is_on_weft(x) && x.is_floating_point() && x.scalar_type() != c10::kDouble && x.scalar_type() != widest) {
        widest = c10::kFloat;
      }
      return x;
    });
  }
  call_in(widest, op, *stack);
}

torch::CppFunction kernel_for(ops::Autocast policy) {
  using torch::CppFunction;
  if (policy == ops::Autocast::InLowPrecision) return CppFunction::makeFromBoxedFunction<&call_in_low_precision>();
  if (policy == ops::Autocast::InFloat32) return CppFunction::makeFromBoxedFunction<&call_in_float32>();
  return CppFunction::makeFromBoxedFunction<&call_in_widest>();
}

}  // namespace

void register_autocast() {
  kernel_library("_", kAutocast).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = kernel_library("aten", kAutocast);
  std::map<std::string, ops::Autocast> policies;
  for (const auto& [name, op] : ops::definitions()) {
    if (op.traits.autocast != ops::Autocast::AsGiven)
      policies[text("aten::", op.without_overload())] = op.traits.autocast;
  }
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || op->schema().is_mutable() || !policies.contains(name.name)) continue;
    aten.impl(c10::toString(name).c_str(), kernel_for(policies[name.name]));
  }
}

}  // namespace weft::shim
