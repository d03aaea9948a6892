// A GPU's primary context, which is shared with any other library in the process, and the stream that work goes to.
#pragma once

#include <functional>
#include <mutex>

#include "core/error.h"
#include "devices/cuda/api.h"
#include "devices/gpu/driver.h"

namespace weft::cuda {

void expect_cuda(const DriverApi& cu, Status status, const char* call, ErrorKind kind = ErrorKind::Value);

inline void* as_pointer(uint64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Like the device that holds it, it is never destroyed, so it keeps its context and streams.
class Context {
 public:
  // Without `stream`, it makes one of its own.
  Context(const DriverApi& api, int device, std::function<Handle()> stream);

  // Makes the context the thread's for a while. If that fails, so does the call that follows.
  class Current {
   public:
    explicit Current(const Context& context);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const DriverApi& cu_;
    bool pushed_;
  };

  void expect(Status status, const char* call) const { expect_cuda(cu, status, call); }
  // For this thread, just now.
  Handle stream() const;
  // As Driver::record, into a CUDA graph.
  std::unique_ptr<gpu::CapturedWork> record(const std::function<void()>& work);
  // On this thread.
  bool is_recording() const;
  // Such as 90.
  int capability() const { return capability_; }

  const DriverApi& cu;

 private:
  Handle new_stream() const;

  Handle context_ = nullptr;
  int capability_ = 0;
  std::function<Handle()> stream_;
  // The default stream cannot be captured, and other threads may be using any other.
  Handle capture_stream_ = nullptr;
  std::mutex capture_mutex_;
};

}  // namespace weft::cuda
