// Between PyTorch's tensors and the engine's.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/tensor.h"

namespace weft::shim {

inline bool is_on_weft(const at::Tensor& tensor) { return tensor.defined() && tensor.device().is_privateuseone(); }

// Nothing for a dtype that the engine lacks.
std::optional<DType> engine_dtype(c10::ScalarType dtype);
c10::ScalarType torch_dtype(DType dtype);

// Raises if its storage was shrunk under it.
void check_storage(const at::Tensor& tensor);
// These check that. They share the tensor's memory, and do not keep it alive.
Tensor for_reading(const at::Tensor& tensor, DType dtype);
Tensor for_writing(const at::Tensor& tensor, DType dtype);

// Takes over a dense result of the engine's. `layout` may differ from its own in strides that are never taken.
at::Tensor adopt(Tensor&& result, const Layout& layout, int device);

// Whether the spans of memory that two tensors lie in meet.
bool may_overlap(const at::Tensor& a, const at::Tensor& b);
// Whether they are the same elements in the same places.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

}  // namespace weft::shim
