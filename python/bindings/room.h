// Tensors with room to grow along one axis, so that joining a little to their end copies only that. The axis is
// outermost in memory, which makes the tensor a dense beginning of its buffer.
#pragma once

#include "tensors.h"

namespace weft::python {

// `tensor` at `capacity` along `axis`, for a caller that fills it up to `length`. It is the same memory if that has the
// room and no longer tensor has been made of it, and otherwise a copy.
Tensor with_room(const Device& device, const Tensor& tensor, int64_t axis, int64_t length, int64_t capacity);

bool has_room(const void* data);
// Whether a shorter tensor that it grew from is still in use.
bool shares_room(nb::handle tensor);

}  // namespace weft::python
