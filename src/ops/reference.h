// Each primitive's plain kernel: the definition that every device is tested against.
#pragma once

#include <span>

#include "core/tensor.h"
#include "graph/primitives.h"

namespace weft {

// Runs any primitive but Input, Complex and Routine. Tensors may have any strides. An output whose `data` is null is
// not wanted; output 0 of a node with only one always is.
void run_reference(const Primitive& primitive, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                   uint64_t seed);

// Copies between tensors of the same sizes and dtype.
void copy_elements(const Tensor& from, const Tensor& to);

// The element-wise function of this name; raises if there is none.
const ElementOp& element_op(std::string_view name);

}  // namespace weft
