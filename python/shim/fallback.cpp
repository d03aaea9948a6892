#include "fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "conversions.h"
#include "generator.h"
#include "ivalues.h"
#include "overlaps.h"
#include "runtime/fallbacks.h"
#include "session.h"

namespace weft::shim {
namespace {

// Contiguous only if the original is: `det` and its kin factorise a contiguous matrix's transpose, and their gradients
// ask the original which it was.
at::Tensor on_host(const at::Tensor& tensor) {
  at::Tensor host = tensor.cpu();
  if (tensor.layout() != c10::kStrided || tensor.is_contiguous() || !host.is_contiguous()) return host;
  Dims strides = host.strides().vec();
  for (int64_t& stride : strides) stride *= 2;
  return host.new_empty_strided(host.sizes(), strides).copy_(host);
}

// The CPU's copies of one call's tensors.
class HostCopies {
 public:
  at::Tensor add(const at::Tensor& tensor, bool written, bool is_out) {
    if (!is_on_weft(tensor)) return tensor;
    auto known = std::ranges::find_if(copies_, [&](const Copy& copy) { return copy.original.is_same(tensor); });
    if (known == copies_.end()) known = copies_.insert(known, {tensor, on_host(tensor), false});
    // Several of the CPU's kernels take it for granted that `out=` is contiguous.
    if (is_out && tensor.layout() == c10::kStrided) known->host = known->host.contiguous();
    known->written |= written;
    return known->host;
  }

  std::optional<c10::Device> device() const {
    return copies_.empty() ? std::nullopt : std::optional(copies_.front().original.device());
  }

  // The copies share no memory, so the CPU's kernel cannot refuse these itself.
  void refuse_overlaps() const {
    for (const Copy& target : copies_) {
      if (!target.written || target.original.layout() != c10::kStrided) continue;
      at::assert_no_internal_overlap(target.original);
      for (const Copy& other : copies_) {
        if (other.original.layout() == c10::kStrided) at::assert_no_partial_overlap(target.original, other.original);
      }
    }
  }

  void write_back() const {
    for (const auto& [original, host, written] : copies_) {
      if (!written) continue;
      if (original.layout() != c10::kStrided) {
        original.resize_as_sparse_(host);
      } else if (original.sizes() != host.sizes()) {
        original.resize_(host.sizes());
        // The result may be a part of a larger matrix, as that of lstsq is.
        if (!may_overlap_itself(host))
          original.set_(original.storage(), original.storage_offset(), host.sizes(), host.strides());
      }
      original.copy_(host);
    }
  }

  // What the op's caller gets for one of its results.
  at::Tensor result_for(const at::Tensor& result, c10::Device device) const {
    for (const Copy& copy : copies_) {
      if (copy.written && copy.host.is_same(result)) return copy.original;
    }
    return result.to(device);
  }

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor host;
    bool written;
  };

  std::vector<Copy> copies_;
};

}  // namespace

std::string display_name(const c10::OperatorHandle& op) {
  std::string name = op.operator_name().name;
  name.replace(name.find("::"), 2, ".");
  const std::string& overload = op.operator_name().overload_name;
  return text(name, ".", overload.empty() ? "default" : overload);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void announce_fallback(const std::string& op, const std::string& reason) {
  for (const std::string& warning : with_pytorch_errors([&] { return announce_fallbacks({{op, reason}}); })) {
    TORCH_WARN(warning);
  }
}

void fall_back(const c10::OperatorHandle& op, c10::Stack& stack, const std::string& reason) {
  const c10::FunctionSchema& schema = op.schema();
  for (const c10::Argument& result : schema.returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(!is_view_result(result), "Weft cannot run ", display_name(op), " (", reason,
                                "), and a view cannot be made on the CPU");
  }
  announce_fallback(display_name(op), reason);

  const size_t first = stack.size() - schema.arguments().size();
  HostCopies copies;
  std::optional<c10::Device> asked_for;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    c10::IValue& value = stack[first + i];
    // Batch norm's schemas do not say that it writes its running statistics. Its gradient, which takes the saved
    // ones, only reads them.
    const bool written =
        is_written(argument) || (argument.name().starts_with("running_") && !schema.argumentIndexWithName("save_mean"));
    value =
        map_tensors(value, [&](const at::Tensor& tensor) { return copies.add(tensor, written, argument.is_out()); });
    if (value.isDevice()) {
      asked_for = value.toDevice();
      if (asked_for->is_privateuseone()) value = c10::Device(c10::kCPU);
    }
  }
  const c10::Device device = asked_for.value_or(copies.device().value_or(torch_device(current_device())));
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    c10::IValue& value = stack[first + i];
    if (schema.arguments()[i].name() != "generator" || !(value.isNone() || value.isGenerator())) continue;
    const auto given = value.isNone() ? std::nullopt : std::optional(value.toGenerator());
    value = at::detail::createCPUGenerator(draw_seed(given, device.index()));
  }

  copies.refuse_overlaps();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
  copies.write_back();
  for (size_t i = first; i < stack.size(); ++i) {
    stack[i] = map_tensors(stack[i], [&](const at::Tensor& result) { return copies.result_for(result, device); });
  }
}

}  // namespace weft::shim
