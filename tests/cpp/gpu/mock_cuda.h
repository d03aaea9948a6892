// NVIDIA's driver and libraries, played on the host. Kernels run through OpenCL, and descriptors as their manuals say.
#pragma once

#include <map>

#include "devices/cuda/cuda.h"
#include "gpu/gpu_case.h"

namespace weft::test::mock {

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

// Does the work now, or when the graph that the stream is making is launched.
Status queue(Handle stream, std::function<void()> work);
// Poisoned, and aligned as CUDA's is.
Storage allocate(int64_t bytes);
// Whether these bytes lie in one allocation.
bool is_allocated(const void* first, int64_t bytes);

const cuda::lt::Api& cublas();
const cuda::dnn::Api& cudnn();

// These need OpenCL and NVRTC. With `stream`, a device borrows that and its memory. It lives for ever.
std::unique_ptr<gpu::Driver> make_driver(cuda::Parts parts, std::function<Handle()> stream = {});
const gpu::GpuDevice& make_device(cuda::Parts parts = {.cublas = cublas, .cudnn = cudnn},
                                  std::function<Handle()> stream = {});

}  // namespace weft::test::mock
