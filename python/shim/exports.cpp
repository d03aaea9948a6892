#include "exports.h"

#include <string>

#include "allocators.h"
#include "counting_ops.h"
#include "generator.h"
#include "prepared_calls.h"
#include "registration.h"
#include "session.h"

namespace weft::shim {
namespace {

template <class Work>
const char* error_of(const Work& work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

void register_all() {
  // Whatever can fail does so before PyTorch is changed.
  default_generator(0);
  table_mutex();
  register_hooks();
  kernel_library("_", c10::DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_foreign_op>());
  torch::Library& aten = kernel_library("aten", c10::DispatchKey::PrivateUse1);
  register_storage_ops(aten);
  register_copies(aten);
  register_counting_ops(aten);
  register_attention(aten);
  register_call_groups(aten);
  register_table_ops(aten);
  register_sparse();
  register_autocast();
}

}  // namespace
}  // namespace weft::shim

using namespace weft::shim;

extern "C" {

const char* weft_device_register() {
  return error_of([] { [[maybe_unused]] static const bool registered = (register_all(), true); });
}

const char* weft_device_count(int* count) {
  return error_of([&] { *count = device_count(); });
}

const char* weft_device_describe(int device, const char** name, const char** description) {
  return error_of([&] {
    thread_local std::pair<std::string, std::string> texts;
    texts = {use_device(device).name(), use_device(device).description()};
    *name = texts.first.c_str();
    *description = texts.second.c_str();
  });
}

const char* weft_device_current(int* device) {
  return error_of([&] { *device = current_device(); });
}

const char* weft_device_set_current(int device) {
  return error_of([&] { set_current_device(device); });
}

const char* weft_device_synchronize(int device) {
  return error_of([&] { use_device(device).synchronize(); });
}

const char* weft_device_empty_cache() { return error_of(empty_all_caches); }

const char* weft_device_memory(int device, int64_t* in_use, int64_t* peak, int64_t* reserved) {
  return error_of([&] {
    const weft::MemoryUse use = use_device(device).memory_use();
    *in_use = use.in_use;
    *peak = use.peak;
    *reserved = use.reserved;
  });
}

const char* weft_device_reset_peak_memory(int device) {
  return error_of([&] { use_device(device).reset_peak_memory(); });
}

const char* weft_device_get_random_state(int device, uint64_t* seed, uint64_t* offset) {
  return error_of([&] {
    *seed = default_generator(device).current_seed();
    *offset = default_generator(device).get_offset();
  });
}

const char* weft_device_set_random_state(int device, uint64_t seed, uint64_t offset) {
  return error_of([&] {
    at::Generator generator = default_generator(device);
    generator.set_current_seed(seed);
    generator.set_offset(offset);
  });
}

void weft_device_collide_hashes(bool collide) { collide_signature_hashes(collide); }
}
