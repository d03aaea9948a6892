// What the engine takes from PyTorch to work on its CUDA tensors. Both need the GIL.
#pragma once

#include "devices/tf32.h"

namespace weft::python {

// It queues its work on PyTorch's current stream, and takes its memory from PyTorch's allocator.
const Device& pytorch_cuda_device(int gpu);

Tf32 pytorch_tf32();

}  // namespace weft::python
