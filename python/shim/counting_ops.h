#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace weft::shim {

// Replaces each mask in a list of indices into `table` by the positions that it selects. False if there is none.
bool masks_to_positions(const at::Tensor& table, c10::IValue& indices);

}  // namespace weft::shim
