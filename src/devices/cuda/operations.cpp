#include "devices/cuda/operations.h"

#include <algorithm>

#include "core/error.h"

namespace weft::cuda::dnn {

int Operations::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<int>(values.size()) - 1;
}

int Operations::add(const Operand& operand, const Dims& order) {
  Layout layout = operand.access.layout();
  if (may_overlap_itself(layout) || std::ranges::any_of(layout.strides, [](int64_t stride) { return stride < 0; })) {
    fail(ErrorKind::Unsupported, "a tensor of sizes ", layout.sizes, " has the strides ", layout.strides);
  }
  int64_t next = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    if (layout.sizes[*d] == 1) layout.strides[*d] = next;
    next = layout.strides[*d] * layout.sizes[*d];
  }
  operands.push_back(operand);
  return add({tensor_type(operand.dtype), std::move(layout), static_cast<int>(operands.size()) - 1});
}

int tensor_type(DType dtype) {
  if (dtype == DType::F16) return kFloat16;
  if (dtype == DType::BF16) return kBFloat16;
  return dtype == DType::F32 ? kFloat32 : kFloat64;
}

bool is_acceptable(std::span<const int> notes, bool may_use_tensor_cores) {
  return std::ranges::none_of(notes, [&](int note) {
    return note == kIsNondeterministic || note == kNarrowsInputs || note == kNarrowsSums || note == kUsesFft ||
           note == kUsesWinograd || (note == kUsesTensorCores && !may_use_tensor_cores);
  });
}

}  // namespace weft::cuda::dnn
