// What the tests of the GPU code share.
#pragma once

#include <gtest/gtest.h>

#include "devices/cuda/cuda.h"
#include "devices/gpu/gpu_device.h"
#include "emulator/emulator.h"
#include "support/graph_case.h"

namespace weft::test {

bool is_full_run();
// How many rounds a test of compiled kernels takes. WEFT_TEST_GPU_ROUNDS multiplies them.
uint64_t gpu_rounds(uint64_t usual, uint64_t full);

// Passes everything on to the tested device's driver, but describes it as `edit` says.
class EditedDriver : public gpu::Driver {
 public:
  explicit EditedDriver(const std::function<void(gpu::DriverInfo&)>& edit);

  const gpu::DriverInfo& info() const override { return info_; }
  std::unique_ptr<gpu::Kernel> compile(const std::string& source) override;
  std::unique_ptr<gpu::Kernel> load(const std::string& binary) override { return real_.load(binary); }
  int64_t most_threads(const gpu::Kernel& kernel) const override { return real_.most_threads(kernel); }
  void launch(const gpu::Kernel& kernel, int64_t groups, int64_t group_size, std::span<const gpu::Block> blocks,
              std::span<const int64_t> arguments) override {
    real_.launch(kernel, groups, group_size, blocks, arguments);
  }
  gpu::Block allocate(int64_t bytes) override { return real_.allocate(bytes); }
  void release(gpu::Block block) override { real_.release(block); }
  void write(gpu::Block to, int64_t offset, const void* from, int64_t bytes) override {
    real_.write(to, offset, from, bytes);
  }
  void read(void* to, gpu::Block from, int64_t offset, int64_t bytes) override { real_.read(to, from, offset, bytes); }
  void wait() override { real_.wait(); }

 private:
  gpu::Driver& real_;
  gpu::DriverInfo info_;
};

// Tests the first OpenCL device, and skips where there is none. WEFT_TEST_GPU chooses another, such as opencl:1 or
// cuda:0, and WEFT_TEST_GPU_NAME gives part of its name. With either, a missing device is a failure.
class OpenCl : public testing::Test {
 public:
  // As WEFT_DEVICES spells it.
  static std::string kind();
  static bool has_float64();
  static const gpu::GpuDevice& device();
  static const gpu::GpuDevice& device_without_float64();
  // The same device, taken for a GPU with small groups, many compute units, no float64 and 64-bit indices.
  static const gpu::GpuDevice& lesser_device();
  // It lives for ever, as plans point at it.
  static const gpu::GpuDevice& make_device(std::unique_ptr<gpu::Driver> driver, gpu::DiskCache disk = {});

 protected:
  void SetUp() override;
};

// Skips its tests where the emulator cannot run.
class Emulator : public testing::Test {
 public:
  // The emulator's driver and NVRTC, under the libraries that `parts` names.
  static std::unique_ptr<gpu::Driver> make_driver(cuda::Parts parts, std::function<cuda::Handle()> stream = {});
  // With `stream`, it borrows that and its memory. It lives for ever.
  static const gpu::GpuDevice& make_device(cuda::Parts parts = {.cublas = emulator::cublas, .cudnn = emulator::cudnn},
                                           std::function<cuda::Handle()> stream = {});

 protected:
  void SetUp() override;
};

// The kernels that the case needs on a large NVIDIA GPU.
std::vector<std::string> cuda_sources(const GraphCase& call);

// Skips its tests where there is no NVRTC.
class Nvrtc : public testing::Test {
 public:
  static void compile_all(const GraphCase& call);
  // On every core. Each text is compiled once in a process.
  static void compile_all(const std::vector<std::string>& sources);

 protected:
  void SetUp() override;
};

}  // namespace weft::test
