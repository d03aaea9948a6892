#include "devices/cuda/context.h"

namespace weft::cuda {
namespace {

thread_local const Context* capturing_context = nullptr;

// Whether the stream's owner is making a graph of its own, which then takes the launches one by one.
bool is_captured(const Context& context) {
  int state = kNotCapturing;
  return context.cu.cuStreamIsCapturing(context.stream(), &state) != 0 || state != kNotCapturing;
}

class CudaGraph final : public gpu::CapturedWork {
 public:
  CudaGraph(const Context& context, Handle executable) : context_(context), executable_(executable) {}
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  ~CudaGraph() override {
    const Context::Current current(context_);
    context_.cu.cuGraphExecDestroy(executable_);
  }

  bool replay() override {
    const Context::Current current(context_);
    if (is_captured(context_)) return false;
    context_.expect(context_.cu.cuGraphLaunch(executable_, context_.stream()), "cuGraphLaunch");
    return true;
  }

 private:
  const Context& context_;
  Handle executable_;
};

}  // namespace

void expect_cuda(const DriverApi& cu, Status status, const char* call, ErrorKind kind) {
  if (status == 0) return;
  const char* reason = nullptr;
  cu.cuGetErrorString(status, &reason);
  fail(status == kOutOfMemory ? ErrorKind::Memory : kind, call, " gave the CUDA error ", status, ": ",
       reason != nullptr ? reason : "unknown");
}

Context::Current::Current(const Context& context)
    : cu_(context.cu), pushed_(cu_.cuCtxPushCurrent_v2(context.context_) == 0) {}

Context::Current::~Current() {
  Handle popped = nullptr;
  if (pushed_) cu_.cuCtxPopCurrent_v2(&popped);
}

Context::Context(const DriverApi& api, int device, std::function<Handle()> stream)
    : cu(api), stream_(std::move(stream)) {
  expect(cu.cuDevicePrimaryCtxRetain(&context_, device), "cuDevicePrimaryCtxRetain");
  for (const int part : {kCapabilityMajor, kCapabilityMinor}) {
    int digits = 0;
    expect(cu.cuDeviceGetAttribute(&digits, part, device), "cuDeviceGetAttribute");
    capability_ = 10 * capability_ + digits;
  }
  if (!stream_) stream_ = [own = new_stream()] { return own; };
  capture_stream_ = new_stream();
}

Handle Context::new_stream() const {
  const Current current(*this);
  Handle made = nullptr;
  expect(cu.cuStreamCreate(&made, kNonBlockingStream), "cuStreamCreate");
  return made;
}

bool Context::is_recording() const { return capturing_context == this; }

Handle Context::stream() const { return is_recording() ? capture_stream_ : stream_(); }

std::unique_ptr<gpu::CapturedWork> Context::record(const std::function<void()>& work) {
  const std::lock_guard lock(capture_mutex_);
  const Current current(*this);
  if (is_captured(*this) || cu.cuStreamBeginCapture_v2(capture_stream_, kCaptureThisThread) != 0) return nullptr;
  bool is_whole = true;
  capturing_context = this;
  try {
    work();
  } catch (const std::exception&) {
    is_whole = false;  // nothing was queued, so a real error comes again when the caller does the work
  }
  capturing_context = nullptr;
  Handle graph = nullptr;
  Handle executable = nullptr;
  is_whole = cu.cuStreamEndCapture(capture_stream_, &graph) == 0 && is_whole &&
             cu.cuGraphInstantiateWithFlags(&executable, graph, 0) == 0;
  if (graph != nullptr) cu.cuGraphDestroy(graph);
  return is_whole ? std::make_unique<CudaGraph>(*this, executable) : nullptr;
}

}  // namespace weft::cuda
