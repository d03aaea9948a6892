// The process's devices, and how work is handed to them.
#pragma once

#include <c10/core/Device.h>

#include <mutex>

#include "core/error.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace weft::shim {

inline c10::Device torch_device(int index) { return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index)}; }
int device_count();
// This thread's.
int current_device();
void set_current_device(int index);
// -1 gives the current one. Raises if there is no such device.
int checked_index(int index);

// For work on a device.
const Device& use_device(int index);
// The same, for an op, with TF32 where PyTorch's flags allow it just now.
const Device& device_for_op(int index);
// PyTorch's own, as many as torch.get_num_threads(). Null stands for the calling thread.
const Threads* engine_threads();

// Guards the shim's small tables, and is never inherited locked. Nothing that takes a lock of the engine's runs under
// it.
std::mutex& table_mutex();

// Raises the PyTorch error of the same kind.
[[noreturn]] void raise_in_pytorch(const Error& error);

template <class Work>
decltype(auto) with_pytorch_errors(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    raise_in_pytorch(error);
  }
}

}  // namespace weft::shim
