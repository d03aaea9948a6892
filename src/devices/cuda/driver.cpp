#include <array>

#include "devices/cuda/compiler.h"
#include "devices/cuda/cuda.h"
#include "devices/cuda/dialect.h"
#include "devices/cuda/libraries.h"
#include "runtime/settings.h"

namespace weft::cuda {
namespace {

constexpr int64_t kArgumentBytes = 4096;
constexpr int64_t kMostStagedBytes = 65536;

class CudaKernel final : public gpu::Kernel {
 public:
  CudaKernel(const Context& context, std::string cubin) : context_(context), cubin_(std::move(cubin)) {
    const Context::Current current(context);
    context.expect(context.cu.cuModuleLoadData(&module_, cubin_.data()), "cuModuleLoadData");
    const Status status = context.cu.cuModuleGetFunction(&function_, module_, gpu::kKernelName);
    if (status != 0) context.cu.cuModuleUnload(module_);
    context.expect(status, "cuModuleGetFunction");
  }

  ~CudaKernel() override {
    const Context::Current current(context_);
    context_.cu.cuCtxSynchronize();  // it may be queued on any of an owner's streams
    context_.cu.cuModuleUnload(module_);
  }

  std::string binary() const override { return cubin_; }
  Handle function() const { return function_; }

 private:
  const Context& context_;
  std::string cubin_;
  Handle module_ = nullptr;
  Handle function_ = nullptr;
};

class CudaDriver final : public gpu::Driver {
 public:
  CudaDriver(const Parts& parts, int device, std::function<Handle()> stream)
      : cu_(parts.driver()),
        device_(device),
        compiler_(10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor), parts.nvrtc()),
        context_(cu_, device, std::move(stream)) {
    std::array<char, 256> name{};
    size_t memory_bytes = 0;
    int version = 0;
    expect(cu_.cuDeviceGetName(name.data(), name.size() - 1, device), "cuDeviceGetName");
    expect(cu_.cuDeviceTotalMem_v2(&memory_bytes, device), "cuDeviceTotalMem");
    expect(cu_.cuDriverGetVersion(&version), "cuDriverGetVersion");
    info_.kind = "cuda";
    info_.description = text(name.data(), " (CUDA)");
    info_.identity = text(info_.description, "\ndriver ", version, "\n", compiler_.identity());
    info_.largest_block = info_.memory_bytes = static_cast<int64_t>(memory_bytes);
    info_.can_record = parts.graphs;
    info_.target = {.dialect = &kDialect,
                    .most_threads = attribute(kMostBlockThreads),
                    .local_bytes = attribute(kSharedBytes),
                    .argument_bytes = kArgumentBytes,
                    .compute_units = attribute(kMultiprocessors),
                    .has_float64 = true};
    libraries_ = make_libraries(context_, parts, info_.memory_bytes);
  }

  const gpu::DriverInfo& info() const override { return info_; }

  std::unique_ptr<gpu::Kernel> compile(const std::string& source) override {
    return std::make_unique<CudaKernel>(context_, compiler_.compile(source));
  }

  std::unique_ptr<gpu::Kernel> load(const std::string& binary) override {
    try {
      return std::make_unique<CudaKernel>(context_, binary);
    } catch (const Error&) {
      return nullptr;
    }
  }

  void launch(const gpu::Kernel& kernel, int64_t groups, int64_t group_size, std::span<const gpu::Block> blocks,
              std::span<const int64_t> arguments) override {
    std::vector<const void*> parameters;
    parameters.reserve(blocks.size() + 1);
    for (const gpu::Block& block : blocks) parameters.push_back(&block);
    parameters.push_back(arguments.data());
    const Context::Current current(context_);
    expect(cu_.cuLaunchKernel(static_cast<const CudaKernel&>(kernel).function(), groups, 1, 1, group_size, 1, 1, 0,
                              context_.stream(), parameters.data(), nullptr),
           "cuLaunchKernel");
  }

  gpu::Block allocate(int64_t bytes) override {
    const Context::Current current(context_);
    gpu::Block block = 0;
    expect(cu_.cuMemAlloc_v2(&block, bytes), "cuMemAlloc");
    return block;
  }

  void release(gpu::Block block) override {
    const Context::Current current(context_);
    cu_.cuStreamSynchronize(context_.stream());
    cu_.cuMemFree_v2(block);
  }

  // CUDA has read pageable memory when the call returns, but reads pinned memory only when the copy's turn comes. So a
  // few bytes go through a pageable copy, and for more it waits.
  void write(gpu::Block to, int64_t offset, const void* from, int64_t bytes) override {
    const Context::Current current(context_);
    const auto* first = static_cast<const char*>(from);
    const std::vector<char> staged(first, first + (bytes <= kMostStagedBytes ? bytes : 0));
    expect(cu_.cuMemcpyHtoDAsync_v2(to + offset, staged.empty() ? first : staged.data(), bytes, context_.stream()),
           "cuMemcpyHtoDAsync");
    if (staged.empty()) wait();
  }

  void read(void* to, gpu::Block from, int64_t offset, int64_t bytes) override {
    const Context::Current current(context_);
    expect(cu_.cuMemcpyDtoHAsync_v2(to, from + offset, bytes, context_.stream()), "cuMemcpyDtoHAsync");
    wait();
  }

  void wait() override {
    const Context::Current current(context_);
    expect(cu_.cuStreamSynchronize(context_.stream()), "cuStreamSynchronize");
  }

  void* allocate_shared(int64_t bytes) override {
    const Context::Current current(context_);
    void* memory = nullptr;
    expect(cu_.cuMemAllocHost_v2(&memory, bytes), "cuMemAllocHost");
    return memory;
  }

  const gpu::Libraries* libraries() const override { return libraries_.get(); }

  std::unique_ptr<gpu::CapturedWork> record(const std::function<void()>& work) override {
    return context_.record(work);
  }

 private:
  void expect(Status status, const char* call) const { expect_cuda(cu_, status, call); }

  int attribute(int which) const {
    int value = 0;
    expect(cu_.cuDeviceGetAttribute(&value, which, device_), "cuDeviceGetAttribute");
    return value;
  }

  const DriverApi& cu_;
  int device_;
  Compiler compiler_;
  Context context_;
  gpu::DriverInfo info_;
  std::unique_ptr<gpu::Libraries> libraries_;
};

}  // namespace

Parts parts_without(std::string_view names) {
  Parts parts;
  for (const std::string& name : listed_names(names)) {
    check(name == "cublas" || name == "cudnn" || name == "graphs", "got WEFT_CUDA_WITHOUT='", names,
          "', expected cublas, cudnn or graphs, or several with commas between");
    if (name == "cublas") parts.cublas = nullptr;
    if (name == "cudnn") parts.cudnn = nullptr;
    if (name == "graphs") parts.graphs = false;
  }
  return parts;
}

std::unique_ptr<gpu::Driver> open_driver(int gpu, std::function<Handle()> stream, const Parts& parts) {
  const DriverApi& cu = parts.driver();
  int device = 0;
  expect_cuda(cu, cu.cuInit(0), "cuInit", ErrorKind::Unsupported);
  expect_cuda(cu, cu.cuDeviceGet(&device, gpu), "cuDeviceGet", ErrorKind::Unsupported);
  return std::make_unique<CudaDriver>(parts, device, std::move(stream));
}

std::unique_ptr<gpu::Driver> open_driver(int gpu, std::function<Handle()> stream) {
  return open_driver(gpu, std::move(stream), parts_without(setting("WEFT_CUDA_WITHOUT")));
}

std::vector<std::unique_ptr<gpu::Driver>> open_drivers() {
  const DriverApi& cu = installed_driver();
  int count = 0;
  expect_cuda(cu, cu.cuInit(0), "cuInit", ErrorKind::Unsupported);
  expect_cuda(cu, cu.cuDeviceGetCount(&count), "cuDeviceGetCount", ErrorKind::Unsupported);
  if (count == 0) fail(ErrorKind::Unsupported, "the CUDA driver has no GPU");
  std::vector<std::unique_ptr<gpu::Driver>> drivers;
  drivers.reserve(count);
  for (int gpu = 0; gpu < count; ++gpu) drivers.push_back(open_driver(gpu, {}));
  return drivers;
}

}  // namespace weft::cuda
