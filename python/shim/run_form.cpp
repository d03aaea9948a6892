#include "run_form.h"

#include <ATen/native/Resize.h>

#include "call_groups.h"
#include "conversions.h"
#include "generator.h"
#include "prepared_calls.h"
#include "session.h"

namespace weft::shim {
namespace {

void resize_targets(const Form& form, const PreparedCall& call, std::span<const c10::IValue> arguments) {
  for (size_t i = 0; i < form.targets.size(); ++i) {
    const std::optional<Layout>& layout = call.results[i];
    if (form.targets[i] < form.first_out || !layout) continue;
    const at::Tensor& target = arguments[form.targets[i]].toTensor();
    if (at::native::resize_output(target, layout->sizes)) target.as_strided_(layout->sizes, layout->strides);
  }
}

uint64_t seed_for(const Form& form, std::span<const c10::IValue> arguments, int device) {
  if (!form.op->traits.has(Trait::Random)) return 0;
  const bool is_given = form.generator_at != kAbsent && arguments[form.generator_at].isGenerator();
  return draw_seed(is_given ? std::optional(arguments[form.generator_at].toGenerator()) : std::nullopt, device);
}

void run_prepared(const PreparedCall& call, Signature& signature, uint64_t seed, FreshResults& results) {
  const int device = signature.device();
  std::vector<RunValue> outputs;
  try {
    outputs = run(device_for_op(device), call.graph, std::move(signature.inputs()),
                  {.threads = engine_threads(), .seed = seed});
  } catch (const Error& error) {
    TORCH_CHECK(error.kind() != ErrorKind::Index || !signature.form().op->traits.has(Trait::LacksIndexError),
                error.what());
    throw;
  }
  auto output = outputs.begin();
  for (size_t i = 0; i < call.results.size(); ++i) {
    const std::optional<Layout>& layout = call.results[i];
    const bool is_fresh = layout && signature.form().targets[i] == kAbsent;
    results.push_back(is_fresh ? adopt(std::get<Tensor>(std::move(*output)), *layout, device) : at::Tensor());
    if (layout) ++output;
  }
}

// An `out=` tensor is resized at most once. If it is also another argument, that may change the result's sizes again.
Refusal run_call(const Form& form, std::span<const c10::IValue> arguments, FreshResults& results, Numbers numbers,
                 bool was_resized) {
  Signature signature(form, arguments, numbers);
  if (signature.obstacle() != nullptr) return signature.obstacle();
  const std::shared_ptr<const PreparedCall> call = prepare(signature);
  switch (call->status) {
    case PreparedCall::Status::Ready:
      if (join_group(*call, signature, arguments)) {
        results.resize(call->results.size());
      } else {
        run_prepared(*call, signature, seed_for(form, arguments, signature.device()), results);
      }
      return std::nullopt;
    case PreparedCall::Status::NeedsResize:
      TORCH_CHECK(!was_resized, form.name,
                  ": got an out= tensor that is also another argument and has to be resized, expected one of its own");
      resize_targets(form, *call, arguments);
      return run_call(form, arguments, results, numbers, true);
    case PreparedCall::Status::NeedsConstants:
      return run_call(form, arguments, results, Numbers::AsConstants, was_resized);
    default:
      return call->reason;
  }
}

}  // namespace

Refusal run_form(const Form& form, std::span<const c10::IValue> arguments, FreshResults& results) {
  try {
    return run_call(form, arguments, results, Numbers::AtRunTime, false);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) raise_in_pytorch(error);
    return error.what();
  }
}

Refusal run_form(const Form& form, c10::Stack& stack) {
  const std::span<c10::IValue> arguments = arguments_of(form, stack);
  FreshResults results;
  if (Refusal refusal = run_form(form, arguments, results)) return refusal;
  for (const int i : form.returned) {
    if (form.targets[i] != kAbsent) results[i] = std::move(arguments[form.targets[i]]).toTensor();
  }
  stack.resize(stack.size() - arguments.size());
  for (const int i : form.returned) stack.emplace_back(std::move(results[i]));
  return std::nullopt;
}

}  // namespace weft::shim
