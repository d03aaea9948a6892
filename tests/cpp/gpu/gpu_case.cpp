#include "gpu/gpu_case.h"

#include <atomic>
#include <cstdlib>
#include <set>
#include <thread>

#include "devices/cuda/compiler.h"
#include "devices/cuda/cuda.h"
#include "devices/cuda/dialect.h"
#include "devices/gpu/codegen/generate.h"
#include "devices/opencl/opencl.h"
#include "ops/op_sample.h"
#include "runtime/plan.h"

namespace weft::test {
namespace {

#if defined(__has_feature)
constexpr bool kIsSanitized = __has_feature(address_sanitizer);
#elif defined(__SANITIZE_ADDRESS__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

constexpr int kCapability = 90;

std::string tested_device() {
  const char* const chosen = std::getenv("WEFT_TEST_GPU");
  return chosen != nullptr ? chosen : "opencl:0";
}

std::unique_ptr<gpu::Driver> open_tested_driver() {
  const std::string kind = OpenCl::kind();
  check(kind == "cuda" || kind == "opencl", "got WEFT_TEST_GPU=", tested_device(), ", expected opencl:N or cuda:N");
  auto drivers = kind == "cuda" ? cuda::open_drivers() : opencl::open_drivers();
  for (size_t i = 0; i < drivers.size(); ++i) {
    if (tested_device() == text(kind, ":", i)) return std::move(drivers[i]);
  }
  fail(ErrorKind::Value, "got WEFT_TEST_GPU=", tested_device(), ", expected ", kind, ":0 to ", kind, ":",
       drivers.size() - 1);
}

gpu::Driver& driver_to_edit() {
  static gpu::Driver* const driver = open_tested_driver().release();
  return *driver;
}

// Keeps the text of each plan's kernels, and cannot run them.
class SourceCollector final : public Device {
 public:
  std::string name() const override { return "cuda"; }
  std::string description() const override { return "the CUDA dialect"; }

  Lowering lower(Problem& problem, int /*threads*/) const override {
    gpu::Generated generated = gpu::generate(problem, {.dialect = &cuda::kDialect,
                                                       .most_threads = 1024,
                                                       .local_bytes = 49152,
                                                       .argument_bytes = 4096,
                                                       .compute_units = 132,
                                                       .has_float64 = true});
    for (const std::vector<gpu::Launch>& launches : generated.launches) {
      for (const gpu::Launch& launch : launches) sources.push_back(launch.source);
    }
    return std::move(generated.lowering);
  }

  mutable std::vector<std::string> sources;
};

}  // namespace

bool is_full_run() { return std::getenv("WEFT_TEST_FULL") != nullptr; }

uint64_t gpu_rounds(uint64_t usual, uint64_t full) {
  const char* const factor = std::getenv("WEFT_TEST_GPU_ROUNDS");
  return (is_full_run() ? full : usual) * (factor != nullptr ? std::stoul(factor) : 1);
}

EditedDriver::EditedDriver(const std::function<void(gpu::DriverInfo&)>& edit)
    : real_(driver_to_edit()), info_(real_.info()) {
  edit(info_);
}

std::unique_ptr<gpu::Kernel> EditedDriver::compile(const std::string& source) {
  return real_.compile(info_.target.has_float64 ? source : "#define double struct there_is_no_float64\n" + source);
}

const gpu::GpuDevice& OpenCl::make_device(std::unique_ptr<gpu::Driver> driver, gpu::DiskCache disk) {
  return *new gpu::GpuDevice(std::move(driver), std::move(disk));
}

std::string OpenCl::kind() { return tested_device().substr(0, tested_device().find(':')); }

bool OpenCl::has_float64() { return driver_to_edit().info().target.has_float64; }

const gpu::GpuDevice& OpenCl::device() {
  static const gpu::GpuDevice& plain = make_device(open_tested_driver());
  return plain;
}

const gpu::GpuDevice& OpenCl::device_without_float64() {
  static const gpu::GpuDevice& narrow =
      make_device(std::make_unique<EditedDriver>([](gpu::DriverInfo& info) { info.target.has_float64 = false; }));
  return narrow;
}

const gpu::GpuDevice& OpenCl::lesser_device() {
  static const gpu::GpuDevice& lesser = make_device(std::make_unique<EditedDriver>([](gpu::DriverInfo& info) {
    info.description += " with less";
    info.target.most_threads = std::min<int64_t>(info.target.most_threads, 100);
    info.target.local_bytes = std::min<int64_t>(info.target.local_bytes, 16384);
    info.target.compute_units = 16;
    info.target.has_float64 = false;
    info.target.is_cpu = false;
    info.target.largest_narrow_index = 0;
  }));
  return lesser;
}

void OpenCl::SetUp() {
  if (const char* const name = std::getenv("WEFT_TEST_GPU_NAME")) {
    ASSERT_NE(device().description().find(name), std::string::npos) << device().description();
  }
  if (kIsSanitized) GTEST_SKIP() << "OpenCL drivers leak under AddressSanitizer";
  if (const auto missing = error_of(device)) {
    ASSERT_EQ(std::getenv("WEFT_TEST_GPU"), nullptr) << missing->what();
    GTEST_SKIP() << "OpenCL: " << missing->what();
  }
}

std::unique_ptr<gpu::Driver> Emulator::make_driver(cuda::Parts parts, std::function<cuda::Handle()> stream) {
  parts.driver = emulator::driver;
  parts.nvrtc = emulator::nvrtc;
  return cuda::open_driver(0, std::move(stream), parts);
}

const gpu::GpuDevice& Emulator::make_device(cuda::Parts parts, std::function<cuda::Handle()> stream) {
  const gpu::GpuDevice::Lender lender = stream ? emulator::allocate : gpu::GpuDevice::Lender{};
  return *new gpu::GpuDevice(make_driver(parts, std::move(stream)), {}, lender);
}

void Emulator::SetUp() {
#ifdef WEFT_IS_CROSS_COMPILED
  GTEST_SKIP() << "the host compiler's kernels are for another architecture";
#endif
  if (kIsSanitized) GTEST_SKIP() << "AddressSanitizer cannot follow the emulator's fibers";
  emulator::state() = {};
}

std::vector<std::string> cuda_sources(const GraphCase& call) {
  const SourceCollector collector;
  const Plan plan(PlanKey(collector, call.graph, call.inputs, 1), PassControl{.verifies_each_pass = true});
  return collector.sources;
}

void Nvrtc::compile_all(const GraphCase& call) { compile_all(cuda_sources(call)); }

void Nvrtc::compile_all(const std::vector<std::string>& sources) {
  static std::set<std::string> compiled;
  std::vector<const std::string*> fresh;
  for (const std::string& source : sources) {
    if (compiled.insert(source).second) fresh.push_back(&source);
  }
  const cuda::Compiler compiler(kCapability);
  std::atomic<size_t> next = 0;
  const auto compile_the_next = [&] {
    for (size_t i = next++; i < fresh.size(); i = next++) {
      std::string cubin;
      const auto error = error_of([&] { cubin = compiler.compile(*fresh[i]); });
      ASSERT_FALSE(error) << error->what() << "\n" << *fresh[i];
      EXPECT_NE(cubin.find(gpu::kKernelName), std::string::npos);
    }
  };
  std::vector<std::thread> others;
  while (others.size() + 1 < std::min<size_t>(std::thread::hardware_concurrency(), fresh.size())) {
    others.emplace_back(compile_the_next);
  }
  compile_the_next();
  for (std::thread& other : others) other.join();
}

void Nvrtc::SetUp() {
  if (kIsSanitized) GTEST_SKIP() << "NVRTC is not built for AddressSanitizer";
  if (const auto missing = error_of([] { return cuda::Compiler(kCapability); })) {
    GTEST_SKIP() << "NVRTC: " << missing->what();
  }
}

}  // namespace weft::test
