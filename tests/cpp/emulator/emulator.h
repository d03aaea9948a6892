// NVIDIA's driver, NVRTC, cuBLASLt and cuDNN, played on the host. docs/cuda.md says what it proves.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"
#include "devices/cuda/cublas_api.h"
#include "devices/cuda/cudnn_api.h"

namespace weft::emulator {

using cuda::Handle;
using cuda::Status;

// What a test may set and look at.
struct State {
  bool owner_is_capturing = false;
  bool capture_fails = false;
  bool refuses_epilogues = false;
  Status execution_status = 0;
  // The numerical notes of cuDNN's engines, best first.
  std::vector<std::vector<int>> engines{{cuda::dnn::kIsNondeterministic}, {cuda::dnn::kUsesTensorCores}, {}};

  int64_t library_calls = 0;
  int last_compute_type = -1;
  int64_t last_engine = -1;
  std::map<Handle, int64_t> queued;  // by stream, with a graph as one
};
State& state();
int64_t live_graphs();

const cuda::DriverApi& driver();
const cuda::NvrtcApi& nvrtc();
const cuda::lt::Api& cublas();
const cuda::dnn::Api& cudnn();

// Does the work now, or when the graph that the stream is making is launched. An Error in it is a launch failure.
Status queue(Handle stream, std::function<void()> work);
// Poisoned, and aligned as CUDA's is.
Storage allocate(int64_t bytes);
// Whether these bytes lie in one allocation.
bool is_allocated(const void* first, int64_t bytes);
// Whether anything has been written just before or after the allocation that holds this address.
bool is_overrun(const void* address);

[[noreturn]] void abort_for_misuse(const std::string& broken_rule);

// For the rules of an API. It ends the process, since Weft may take a status for a refusal and go on another way.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) abort_for_misuse(text(parts...));
}

// Sets an API's output.
template <class T>
Status give(T* to, std::type_identity_t<T> value) {
  *to = value;
  return 0;
}

}  // namespace weft::emulator
