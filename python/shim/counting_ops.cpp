// Ops whose results' sizes, or whose outcome, depend on their operands' values. A plan cannot hold those, so each
// counts with one op of the table, reads the count, and passes it to another.
#include "counting_ops.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/tensor.h>

#include <mutex>

#include "core/error.h"
#include "fallback.h"
#include "registration.h"
#include "run_form.h"

namespace weft::shim {
namespace {

using Values = std::span<const c10::IValue>;

c10::Stack run_table_op(const Form& form, c10::Stack arguments) {
  if (const Refusal refusal = run_form(form, arguments)) fail(ErrorKind::Unsupported, *refusal);
  return arguments;
}

// Runs an op that is SizedByData. Its two parts take their arguments from it by name.
class CountThenFill {
 public:
  CountThenFill(const ops::Op& op, size_t results)
      : op_(&op),
        count_(new Form(plain_form(*op.related("count"), 1))),
        fill_(new Form(plain_form(*op.related("fill"), results, op.traits.strides))) {}

  c10::Stack operator()(Values given) const {
    c10::Stack arguments = arguments_for(*fill_, given);
    c10::IValue& size = arguments[fill_->op->place_of("size")];
    if (size.isNone()) size = run_table_op(*count_, arguments_for(*count_, given))[0].toTensor().item();
    c10::Stack results = run_table_op(*fill_, std::move(arguments));
    if (const c10::IValue dim = named("dim", given); op_->traits.strides == StrideRule::DimOutermost && dim.isInt()) {
      results[0] = results[0].toTensor().movedim(dim.toInt(), 0).contiguous().movedim(0, dim.toInt());
    }
    return results;
  }

 private:
  c10::IValue named(std::string_view name, Values given) const {
    if (const size_t place = op_->place_of(name); place < op_->arguments.size()) return given[place];
    return op_->attributes.contains(name) ? c10::IValue(true) : c10::IValue();
  }

  c10::Stack arguments_for(const Form& part, Values given) const {
    c10::Stack arguments;
    for (const std::string& name : part.op->arguments) arguments.push_back(named(name, given));
    return arguments;
  }

  const ops::Op* op_;
  const Form* count_;
  const Form* fill_;
};

c10::Stack are_equal(Values x) {
  static const Form* const equal = new Form(plain_form(*ops::find_op("weft.equal"), 1));
  TORCH_CHECK(x[0].toTensor().device() == x[1].toTensor().device(),
              "equal: Expected all tensors to be on the same device, but got ", x[0].toTensor().device(), " and ",
              x[1].toTensor().device());
  return {run_table_op(*equal, {x[0], x[1]})[0].toTensor().item()};
}

c10::Stack assert_nonzero(Values x) {
  TORCH_CHECK(x[0].toTensor().is_nonzero(), x.size() > 1 ? x[1].toStringRef() : "got zero, expected another value");
  return {};
}

// Lists would be constants of the plan, and each batch has other lengths.
c10::Stack with_lengths_as_tensors(Values given) {
  c10::Stack arguments(given.begin(), given.end());
  for (c10::IValue& value : arguments) {
    if (value.isList()) value = at::tensor(value.toIntVector(), c10::kLong).to(given[0].toTensor().device());
  }
  return arguments;
}

c10::Stack ctc_loss(Values given) {
  static const auto* const loss = new CountThenFill(ops::definitions().at("_ctc_loss.Tensor"), 2);
  return (*loss)(with_lengths_as_tensors(given));
}

c10::Stack ctc_loss_backward(Values given) {
  static const Form* const form = new Form(plain_form(*ops::find_op("_ctc_loss_backward.Tensor"), 1));
  return run_table_op(*form, with_lengths_as_tensors(given));
}

// PyTorch words the error.
c10::Stack check_factorisation(Values x) {
  at::_linalg_check_errors(x[0].toTensor().cpu(), x[1].toStringRef(), x[2].toBool());
  return {};
}

class CountingKernel final : public c10::OperatorKernel {
 public:
  using Compute = std::function<c10::Stack(Values arguments)>;

  explicit CountingKernel(Compute compute) : compute_(std::move(compute)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    const Values arguments = std::span(*stack).last(schema.arguments().size());
    for (size_t i = 0; schema.arguments().back().is_out() && i + 1 < arguments.size(); ++i) {
      if (arguments[i].isTensor()) at::assert_no_overlap(arguments.back().toTensor(), arguments[i].toTensor());
    }
    c10::Stack results;
    try {
      results = compute_(arguments);
    } catch (const Error& unsupported) {
      return fall_back(op, *stack, unsupported.what());
    }
    if (schema.arguments().back().is_out()) results[0] = written_to(arguments.back().toTensor(), results[0].toTensor());
    stack->resize(stack->size() - arguments.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  static at::Tensor written_to(const at::Tensor& out, const at::Tensor& result) {
    TORCH_CHECK(out.dtype() == result.dtype() && out.device() == result.device(), "got an out= tensor of ", out.dtype(),
                " on ", out.device(), ", expected ", result.dtype(), " on ", result.device());
    at::native::resize_output(out, result.sizes());
    return out.copy_(result);
  }

  Compute compute_;
};

bool is_mask(const at::Tensor& index) { return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte; }

}  // namespace

bool masks_to_positions(const at::Tensor& table, c10::IValue& indices) {
  c10::List<std::optional<at::Tensor>> positions;
  bool found = false;
  for (const c10::IValue& item : indices.toListRef()) {
    const auto index = item.toOptional<at::Tensor>();
    if (!index || !index->defined() || !is_mask(*index)) {
      positions.push_back(index);
      continue;
    }
    const size_t axis = positions.size();
    TORCH_CHECK_INDEX(
        axis + index->dim() <= table.sizes().size() && table.sizes().slice(axis, index->dim()) == index->sizes(),
        "The shape of the mask ", index->sizes(), " does not match the shape of the indexed tensor ", table.sizes(),
        " from index ", axis, " on");
    for (const at::Tensor& column : index->nonzero().unbind(1)) positions.push_back(column);
    found = true;
  }
  if (found) indices = positions;
  return found;
}

void run_foreign_op(const c10::OperatorHandle& op, c10::Stack* stack) {
  // Forms live as long as the prepared calls that name them.
  static auto* const kernels = new std::map<std::string, CountingKernel>;
  static std::mutex mutex;
  std::string name = op.schema().name();
  name.replace(name.find("::"), 2, ".");
  const auto definition = ops::definitions().find(name);
  if (definition == ops::definitions().end() || !op.schema().overload_name().empty())
    return fall_back(op, *stack, "Weft has no such op");
  const CountingKernel* kernel = nullptr;
  {
    const std::scoped_lock lock(mutex);
    const size_t results = op.schema().returns().size();
    if (!kernels->contains(name) && definition->second.traits.has(Trait::SizedByData)) {
      kernels->try_emplace(name, CountThenFill(definition->second, results));
    }
    const auto run = [form = plain_form(definition->second, results)](Values x) {
      return run_table_op(form, {x.begin(), x.end()});
    };
    kernel = &kernels->try_emplace(name, run).first->second;
  }
  (*kernel)(op, {}, stack);
}

void register_counting_ops(torch::Library& aten) {
  const auto add = [&](const std::string& name, const CountingKernel::Compute& compute) {
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CountingKernel>(compute)));
  };
  for (const auto& [name, op] : ops::definitions()) {
    const std::optional<c10::OperatorHandle> handle = op.traits.has(Trait::SizedByData) ? aten_op(op) : std::nullopt;
    if (!handle) continue;
    const CountThenFill compute(op, handle->schema().returns().size());
    add(name, compute);
    const std::string overload = handle->schema().overload_name();
    const c10::OperatorName out{handle->schema().name(), overload.empty() ? "out" : overload + "_out"};
    const bool has_one_out = handle->schema().returns().size() == 1 && c10::Dispatcher::singleton().findSchema(out);
    if (has_one_out) add(c10::toString(out), compute);
  }
  add("equal", are_equal);
  add("_ctc_loss", ctc_loss);
  add("_ctc_loss_backward", ctc_loss_backward);
  add("_linalg_check_errors", check_factorisation);
  add("_assert_async", assert_nonzero);
  add("_assert_async.msg", assert_nonzero);
}

}  // namespace weft::shim
