// Finds the OpenCL devices, and asks each what it can do.
#include <algorithm>
#include <array>

#include "core/error.h"
#include "devices/opencl/dialect.h"
#include "devices/opencl/driver.h"
#include "devices/opencl/opencl.h"

namespace weft::opencl {
namespace {

template <class Value>
Value device_value(Handle device, uint32_t property) {
  Value value{};
  expect_success(api().clGetDeviceInfo(device, property, sizeof value, &value, nullptr), "clGetDeviceInfo");
  return value;
}

std::string device_text(Handle device, uint32_t property) {
  return query_text([&](size_t capacity, void* to,
                        size_t* size) { return api().clGetDeviceInfo(device, property, capacity, to, size); },
                    "clGetDeviceInfo");
}

std::string platform_text(Handle platform, uint32_t property) {
  return query_text([&](size_t capacity, void* to,
                        size_t* size) { return api().clGetPlatformInfo(platform, property, capacity, to, size); },
                    "clGetPlatformInfo");
}

// `list` takes (capacity, where to write them, where to write their count). It fails if there are none.
template <class List>
std::vector<Handle> list_handles(const List& list) {
  uint32_t count = 0;
  if (list(0, nullptr, &count) != 0 || count == 0) return {};
  std::vector<Handle> handles(count);
  if (list(count, handles.data(), nullptr) != 0) return {};
  return handles;
}

bool is_gpu(Handle device) { return (device_value<uint64_t>(device, kDeviceType) & kGpuType) != 0; }

FoundDevice examine(Handle platform, Handle device) {
  const std::string name = device_text(device, kDeviceName);
  const std::string version = device_text(device, kDeviceVersion);
  const std::string extensions = device_text(device, kExtensions);
  const auto has = [&](const char* extension) { return extensions.find(extension) != std::string::npos; };
  check(!version.starts_with("OpenCL 1.0") && !version.starts_with("OpenCL 1.1"), name, " has ", version,
        ", expected 1.2 or later");
  check(device_value<uint32_t>(device, kHasCompiler) != 0, name, " has no compiler");
  check(device_value<uint32_t>(device, kIsLittleEndian) != 0, name, " is big-endian");
  check(device_text(device, kProfile) == "FULL_PROFILE" || has("cles_khr_int64"), name, " has no 64-bit integers");

  FoundDevice found{platform, device, "-cl-std=CL1.2 -w"};
  if ((device_value<uint64_t>(device, kFloat32Features) & kRoundsDivision) != 0) {
    found.build_options += " -cl-fp32-correctly-rounded-divide-sqrt";
  }
  gpu::DriverInfo& info = found.info;
  info.kind = "opencl";
  info.description =
      text(name, is_gpu(device) ? " (OpenCL GPU, " : " (OpenCL, ", platform_text(platform, kPlatformName), ")");
  info.identity = text(info.description, "\n", platform_text(platform, kPlatformVersion), "\n", version, "\n",
                       device_text(device, kDriverVersion), "\n", found.build_options);
  info.largest_block = device_value<int64_t>(device, kLargestBuffer);
  info.memory_bytes = device_value<int64_t>(device, kMemoryBytes);
  const size_t most_threads = std::min(device_value<size_t>(device, kMostGroupThreads),
                                       device_value<std::array<size_t, 16>>(device, kMostAxisThreads)[0]);
  info.target = {.dialect = &kDialect,
                 .most_threads = static_cast<int64_t>(most_threads),
                 .local_bytes = device_value<int64_t>(device, kLocalBytes),
                 .argument_bytes = static_cast<int64_t>(device_value<size_t>(device, kArgumentBytes)),
                 .compute_units = device_value<uint32_t>(device, kComputeUnits),
                 .has_float64 = has("cl_khr_fp64"),
                 .is_cpu = (device_value<uint64_t>(device, kDeviceType) & kCpuType) != 0};
  return found;
}

}  // namespace

std::vector<std::unique_ptr<gpu::Driver>> open_drivers() {
  const std::vector<Handle> platforms = list_handles(api().clGetPlatformIDs);
  if (platforms.empty()) fail(ErrorKind::Unsupported, "no OpenCL platform is installed");
  std::vector<std::unique_ptr<gpu::Driver>> drivers;
  std::string reason = "no OpenCL platform has a device";
  int64_t gpus = 0;
  for (const Handle platform : platforms) {
    const auto list = [&](uint32_t capacity, Handle* to, uint32_t* count) {
      return api().clGetDeviceIDs(platform, kAllTypes, capacity, to, count);
    };
    for (const Handle device : list_handles(list)) {
      try {
        std::unique_ptr<gpu::Driver> driver = make_driver(examine(platform, device));
        const auto place = is_gpu(device) ? drivers.begin() + gpus++ : drivers.end();
        drivers.insert(place, std::move(driver));
      } catch (const Error& error) {
        reason = error.what();
      }
    }
  }
  if (drivers.empty()) fail(ErrorKind::Unsupported, reason);
  return drivers;
}

}  // namespace weft::opencl
