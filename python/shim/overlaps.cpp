#include "overlaps.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>

#include <algorithm>

namespace weft::shim {
namespace {

using IndexList = c10::List<std::optional<at::Tensor>>;

// As far as PyTorch can tell, which is only for dense tensors. `value` may be a list.
bool is_known_to_overlap(const at::Tensor& target, const c10::IValue& value) {
  if (value.isList()) {
    return std::ranges::any_of(value.toListRef(), [&](const c10::IValue& x) { return is_known_to_overlap(target, x); });
  }
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const at::MemOverlapStatus status = at::get_overlap_status(target, value.toTensor());
  return status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
}

// x[mask] = value, which the CPU runs as masked_fill_, so that the mask may be x and the value one of its elements.
bool is_masked_fill(std::span<const c10::IValue> arguments) {
  const auto is_mask_or_none = [](const c10::IValue& index) {
    return index.isNone() || !index.toTensor().defined() || index.toTensor().element_size() == 1;
  };
  return arguments[2].toTensor().numel() == 1 && std::ranges::all_of(arguments[1].toListRef(), is_mask_or_none);
}

void fill_at(const at::Tensor& memory, const at::Tensor& places, const c10::IValue& value) {
  value.isTensor() ? memory.index_fill_(0, places, value.toTensor()) : memory.index_fill_(0, places, value.toScalar());
}

}  // namespace

void refuse_overlaps(const Form& form, std::span<const c10::IValue> arguments) {
  for (auto out = static_cast<size_t>(form.first_out) + 1; out < arguments.size(); ++out) {
    for (const c10::IValue& other : arguments.subspan(form.first_out, out - form.first_out)) {
      if (!arguments[out].isTensor() || !is_known_to_overlap(arguments[out].toTensor(), other)) continue;
      const std::string message =
          form.name + ": got one out= tensor, or two that overlap, for several results, expected a tensor for each";
      TORCH_CHECK_VALUE(form.op->name != "aminmax", message);  // the type of the CPU's error
      TORCH_CHECK(false, message);
    }
  }
  if (form.first_apart == kAbsent || (form.choice == Choice::Indices && is_masked_fill(arguments))) return;
  const int end = form.choice == Choice::Slices ? form.first_apart + 1 : form.first_out;
  for (int i = form.first_apart; i < end; ++i) {
    TORCH_CHECK(!is_known_to_overlap(arguments[form.targets[0]].toTensor(), arguments[i]), form.name,
                ": got an argument (number ", i,
                ") and a written-to tensor whose elements refer to a single memory location, expected a clone() of the "
                "argument");
  }
}

bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int64_t d = 0; d < tensor.dim(); ++d) axes.emplace_back(tensor.stride(d), tensor.size(d));
  std::sort(axes.begin(), axes.end());
  int64_t last = 0;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride <= last) return true;
    last += (size - 1) * stride;
  }
  return false;
}

void write_chosen_elements(const Form& form, std::span<const c10::IValue> arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  int64_t length = 1;
  for (int64_t d = 0; d < self.dim(); ++d) length += (self.size(d) - 1) * self.stride(d);
  const at::Tensor memory = self.as_strided({length}, {1});
  const at::Tensor places =
      at::arange(length, self.options().dtype(c10::kLong)).as_strided(self.sizes(), self.strides());
  if (form.choice == Choice::Mask) {
    const at::Tensor& mask = arguments[1].toTensor();
    TORCH_CHECK(at::is_expandable_to(mask.sizes(), self.sizes()), form.name, ": got a mask of sizes ", mask.sizes(),
                ", expected sizes that broadcast to ", self.sizes());
    fill_at(memory, places.masked_select(mask), arguments[2]);
  } else if (form.choice == Choice::Slices) {
    const at::Tensor& index = arguments[2].toTensor();
    TORCH_CHECK_INDEX(index.scalar_type() == c10::kLong && index.dim() <= 1, form.name, ": got an index of ",
                      index.dtype(), " with sizes ", index.sizes(), ", expected a vector of int64");
    fill_at(memory, places.movedim(arguments[1].toInt(), 0).index(IndexList({index})).flatten(), arguments[3]);
  } else if (form.choice != Choice::Indices) {
    const at::Tensor all = self.new_ones(self.sizes(), c10::kBool);
    const int64_t diagonal = arguments[1].toInt();
    const at::Tensor kept = form.choice == Choice::AboveDiagonal ? all.tril(diagonal) : all.triu(diagonal);
    fill_at(memory, places.masked_select(kept.logical_not()), 0);
  } else {
    const at::Tensor chosen = places.index(arguments[1].to<IndexList>());
    memory.index_put_(IndexList({chosen}), arguments[2].toTensor().clone(), arguments[3].toBool());
  }
}

}  // namespace weft::shim
