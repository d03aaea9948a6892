// The one kernel behind every op of the engine's table, in all its forms.
#include "call_groups.h"
#include "counting_ops.h"
#include "fallback.h"
#include "overlaps.h"
#include "registration.h"
#include "run_form.h"
#include "unboxed_kernels.h"

namespace weft::shim {
namespace {

bool replace_masks(const Form& form, std::span<c10::IValue> arguments) {
  const auto indices = std::ranges::find(form.arguments, Role::Indices, &FormArgument::role);
  return indices != form.arguments.end() && masks_to_positions(arguments[0].toTensor(), arguments[indices->source]);
}

// A call's arguments, with each list of tensors cut down to one of them. An unused list is empty, and stays so.
c10::Stack one_item(const Form& form, std::span<const c10::IValue> arguments, size_t item) {
  const size_t count = arguments[0].toListRef().size();
  c10::Stack single(arguments.begin(), arguments.end());
  for (c10::IValue& value : single) {
    if (!value.isTensorList() || value.toListRef().empty()) continue;
    TORCH_CHECK(value.toListRef().size() == count, form.name, ": got a list of ", value.toListRef().size(),
                " tensors, expected ", count, " like the first");
    value = c10::List<at::Tensor>({value.toListRef()[item].toTensor()});
  }
  return single;
}

class TableKernel final : public c10::OperatorKernel {
 public:
  // The forms are tried in order.
  explicit TableKernel(std::vector<Form> forms) : forms_(std::move(forms)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) const {
    if (!forms_[0].writes_lists) return call(op, *stack);
    const std::span<const c10::IValue> arguments = arguments_of(forms_[0], *stack);
    with_calls_grouped([&] {
      for (size_t item = 0; item < arguments[0].toListRef().size(); ++item) {
        c10::Stack single = one_item(forms_[0], arguments, item);
        call(op, single);
      }
    });
    stack->resize(stack->size() - arguments.size());
  }

 private:
  void call(const c10::OperatorHandle& op, c10::Stack& stack) const {
    const std::span<const c10::IValue> arguments = arguments_of(forms_[0], stack);
    refuse_overlaps(forms_[0], arguments);
    if (forms_[0].choice != Choice::None && may_overlap_itself(arguments[0].toTensor())) {
      write_chosen_elements(forms_[0], arguments);
      stack.resize(stack.size() - arguments.size() + 1);  // it returns its first argument
      return;
    }
    Refusal refusal;
    for (const Form& form : forms_) {
      refusal = run_form(form, stack);
      if (refusal && replace_masks(form, arguments_of(form, stack))) refusal = run_form(form, stack);
      if (!refusal) return;
    }
    fall_back(op, stack, refusal.value_or(""));
  }

  std::vector<Form> forms_;
};

// native_batch_norm writes its running statistics without saying so. This twin of it says so.
std::optional<Form> writing_twin(const c10::OperatorHandle& op) {
  if (op.schema().name() != "aten::native_batch_norm") return std::nullopt;
  return find_form(c10::Dispatcher::singleton().findSchemaOrThrow("aten::_native_batch_norm_legit",
                                                                  op.schema().overload_name().c_str()));
}

}  // namespace

void register_table_ops(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    std::vector<Form> forms;
    for (const std::optional<Form>& form : {find_form(*op), writing_twin(*op)}) {
      if (form) forms.push_back(*form);
    }
    if (forms.empty()) continue;
    std::optional<torch::CppFunction> kernel = unboxed_kernel(*op, forms[0]);
    if (!kernel) kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<TableKernel>(std::move(forms)));
    aten.impl(c10::toString(name).c_str(), std::move(*kernel));
  }
}

}  // namespace weft::shim
