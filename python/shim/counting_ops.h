#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace weft::shim {

// Replaces each mask in a list of indices into `table` by the positions that it selects. False if there is none.
bool masks_to_positions(const at::Tensor& table, c10::IValue& indices);

// For an op without a kernel. The table may have it if it is not ATen's, as torchvision's are not. Else it falls back.
void run_foreign_op(const c10::OperatorHandle& op, c10::Stack* stack);

}  // namespace weft::shim
