#include "session.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/util/Exception.h>

#include "call_groups.h"
#include "core/platform.h"
#include "devices/devices.h"
#include "devices/tf32.h"
#include "openmp.h"

namespace weft::shim {
namespace {

thread_local int current_index = 0;

}  // namespace

int device_count() { return static_cast<int>(offered_devices().size()); }

int current_device() { return current_index; }

void set_current_device(int index) { current_index = checked_index(index); }

int checked_index(int index) {
  if (index == -1) return current_index;
  TORCH_CHECK(index >= 0 && index < device_count(), "got the device weft:", index, ", expected an index below ",
              device_count(), "; WEFT_DEVICES lists the devices on offer");
  return index;
}

const Device& use_device(int index) {
  run_grouped_calls();
  const Device& device = *offered_devices()[checked_index(index)];
  // Autograd would run this device's backward passes on a thread of its own, where OpenMP would start a second team
  // that spins against the first.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  return device;
}

const Device& device_for_op(int index) {
  const Device& device = use_device(index);
  if (device.is_host()) return device;
  const auto allows = [](at::Float32Op op) {
    return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  return with_tf32(device, {allows(at::Float32Op::MATMUL), allows(at::Float32Op::CONV)});
}

const Threads* engine_threads() {
  const int count = python::is_forked() ? 1 : at::get_num_threads();
  if (count <= 1) return nullptr;
  thread_local std::shared_ptr<const Threads> threads;
  thread_local int made_for = 0;
  if (std::exchange(made_for, count) != count) {
    const std::scoped_lock lock(table_mutex());
    threads = python::pytorch_threads(count);
  }
  return threads.get();
}

std::mutex& table_mutex() {
  static std::mutex* const mutex = [] {
    platform::lock_across_forks([] { table_mutex().lock(); }, [] { table_mutex().unlock(); });
    return new std::mutex;  // never destroyed, like all the shim's state: tensors may outlive static destructors
  }();
  return *mutex;
}

void raise_in_pytorch(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::Index:
      C10_THROW_ERROR(IndexError, error.what());
    case ErrorKind::Memory:
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    case ErrorKind::Unsupported:
      C10_THROW_ERROR(NotImplementedError, error.what());
    case ErrorKind::Singular:
      C10_THROW_ERROR(LinAlgError, error.what());
    default:
      C10_THROW_ERROR(Error, error.what());
  }
}

}  // namespace weft::shim
