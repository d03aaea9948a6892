#include "unboxed_kernels.h"

#include <array>

#include "fallback.h"
#include "run_form.h"

namespace weft::shim {
namespace {

using In = const at::Tensor&;
using Out = at::Tensor&;
using Factor = const c10::Scalar&;

// Arguments as values that do not own their tensors.
template <size_t kCount>
struct Borrowed {
  ~Borrowed() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }

  std::array<c10::IValue, kCount> values;
};

c10::IValue borrow(In tensor) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(tensor.unsafeGetTensorImpl()));
}
c10::IValue borrow(Factor number) { return number; }

at::Tensor run_or_fall_back(const c10::OperatorHandle& op, const Form& form, std::span<const c10::IValue> arguments) {
  FreshResults results;
  const Refusal refusal = run_form(form, arguments, results);
  if (!refusal) return std::move(results[0]);
  c10::Stack stack(arguments.begin(), arguments.end());
  fall_back(op, stack, *refusal);
  return std::move(stack[0]).toTensor();
}

template <class... Parameters>
class UnboxedKernel {
 public:
  UnboxedKernel(c10::OperatorHandle op, Form form) : op_(std::move(op)), form_(std::move(form)) {}

  std::conditional_t<(std::is_same_v<Parameters, Out> || ...), Out, at::Tensor> operator()(Parameters... given) const {
    const Borrowed<sizeof...(Parameters)> arguments{{borrow(given)...}};
    at::Tensor fresh = run_or_fall_back(op_, form_, arguments.values);
    if constexpr ((std::is_same_v<Parameters, Out> || ...)) {
      return std::get<Out>(std::tuple<Parameters...>(given...));
    } else {
      return fresh;
    }
  }

 private:
  c10::OperatorHandle op_;
  Form form_;
};

template <class Parameter>
bool is_passed_as(const c10::Argument& argument) {
  const auto kind = std::is_same_v<Parameter, Factor> ? c10::TypeKind::NumberType : c10::TypeKind::TensorType;
  return argument.real_type()->kind() == kind && is_written(argument) == std::is_same_v<Parameter, Out>;
}

template <class... Parameters>
void offer(const c10::OperatorHandle& op, const Form& form, std::optional<torch::CppFunction>& kernel) {
  auto argument = op.schema().arguments().begin();
  if (form.argument_count != sizeof...(Parameters) || !(is_passed_as<Parameters>(*argument++) && ...)) return;
  kernel.emplace(UnboxedKernel<Parameters...>(op, form));
}

}  // namespace

std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorHandle& op, const Form& form) {
  std::optional<torch::CppFunction> kernel;
  if (!is_elementwise(form.stride_rule) || form.targets.size() != 1 || form.returned.size() != 1) return kernel;
  offer<In>(op, form, kernel);
  offer<In, In>(op, form, kernel);
  offer<In, Factor>(op, form, kernel);
  offer<In, In, Factor>(op, form, kernel);
  offer<Out>(op, form, kernel);
  offer<Out, In>(op, form, kernel);
  offer<Out, In, Factor>(op, form, kernel);
  offer<Out, In, In, Factor>(op, form, kernel);
  return kernel;
}

}  // namespace weft::shim
