// The parts of weft_device_register().
#pragma once

#include <torch/library.h>

namespace weft::shim {

// The allocator, the device guard and the accelerator hooks.
void register_hooks();
void register_autocast();
void register_sparse();

// `aten` takes kernels for the device's dispatch key.
void register_storage_ops(torch::Library& aten);
void register_copies(torch::Library& aten);
void register_counting_ops(torch::Library& aten);
void register_attention(torch::Library& aten);
void register_call_groups(torch::Library& aten);
// Last, since it leaves out the ops that already have a kernel.
void register_table_ops(torch::Library& aten);

// Never destroyed, so that kernels stay until the process ends. The namespace "_" takes fall-backs.
inline torch::Library& kernel_library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

}  // namespace weft::shim
