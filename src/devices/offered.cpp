#include "devices/offered.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"
#include "devices/cuda/cuda.h"
#include "devices/devices.h"
#include "devices/gpu/gpu_device.h"
#include "devices/opencl/opencl.h"
#include "runtime/engine.h"
#include "runtime/settings.h"

namespace weft {
namespace {

constexpr std::string_view kDeviceKinds[] = {"cpu", "cuda", "opencl"};

struct OpenedGpus {
  std::mutex mutex;
  std::map<std::string, std::vector<const Device*>> by_request;
};

OpenedGpus& opened_gpus() {
  static auto* const opened = new OpenedGpus;  // never destroyed: plans point at the devices
  return *opened;
}

// Raises with the reason if there are none.
std::vector<const Device*> devices_of(std::string_view kind, const gpu::DiskCache& disk) {
  if (kind == "cpu") return {&cpu_device()};
  const std::lock_guard lock(opened_gpus().mutex);
  std::vector<const Device*>& devices = opened_gpus().by_request[std::string(kind)];
  if (devices.empty()) {
    for (auto& driver : kind == "cuda" ? cuda::open_drivers() : opencl::open_drivers()) {
      devices.push_back(new gpu::GpuDevice(std::move(driver), disk));
    }
  }
  return devices;
}

std::vector<std::string_view> parse_kinds(std::string_view names) {
  std::vector<std::string_view> kinds;
  for (const std::string& name : listed_names(names)) {
    const auto* const kind = std::ranges::find(kDeviceKinds, name);
    check(kind != std::end(kDeviceKinds), "got WEFT_DEVICES='", names,
          "', expected cpu, cuda or opencl, or several with commas between");
    if (std::ranges::count(kinds, *kind) == 0) kinds.push_back(*kind);
  }
  return kinds;
}

}  // namespace

DeviceChoice choose_devices(std::string_view names) {
  // OpenCL and CUDA have run on only one model of GPU, so neither is used unless it is named.
  std::vector<std::string_view> kinds = parse_kinds(names);
  if (kinds.empty()) kinds.emplace_back("cpu");
  const gpu::DiskCache disk = gpu::DiskCache::from_settings();
  DeviceChoice choice;
  std::string reasons;
  for (const std::string_view kind : kinds) {
    try {
      for (const Device* device : devices_of(kind, disk)) choice.devices.push_back(device);
    } catch (const Error& error) {
      if (kind == "cpu") throw;
      reasons += text("; ", choice.missing.emplace_back(text(kind, ": ", error.what())));
    }
  }
  check(!choice.devices.empty(), "got WEFT_DEVICES='", names, "', but no such device is here", reasons);
  for (const std::string_view kind : kDeviceKinds) {
    if (std::ranges::count(kinds, kind) > 0) continue;
    if (kind == "cpu") {
      choice.devices.push_back(&cpu_device());
    } else {
      choice.missing.push_back(text(kind, ": WEFT_DEVICES does not name it"));
    }
  }
  return choice;
}

const DeviceChoice& device_choice() {
  static const auto* const choice = new DeviceChoice(choose_devices(setting("WEFT_DEVICES")));
  return *choice;
}

bool is_cuda_named() {
  static const bool is_named = std::ranges::count(parse_kinds(setting("WEFT_DEVICES")), "cuda") > 0;
  return is_named;
}

const Device& borrowed_cuda_device(int gpu, CudaOwner owner) {
  const std::lock_guard lock(opened_gpus().mutex);
  std::vector<const Device*>& devices = opened_gpus().by_request[text("borrowed cuda ", gpu)];
  try {
    if (devices.empty()) {
      devices.push_back(new gpu::GpuDevice(cuda::open_driver(gpu, [=] { return owner.current_stream(gpu); }),
                                           gpu::DiskCache::from_settings(),
                                           [=](int64_t bytes) { return owner.allocate(gpu, bytes); }));
    }
  } catch (const Error& error) {
    fail(ErrorKind::Value, "WEFT_DEVICES names cuda, but GPU ", gpu, " cannot be used: ", error.what());
  }
  return *devices[0];
}

void raise_reported_fault(const Device& borrowed) {
  dynamic_cast<const gpu::GpuDevice&>(borrowed).raise_reported_fault();
}

const Device& with_tf32(const Device& device, Tf32 tf32) {
  const auto* gpu = dynamic_cast<const gpu::GpuDevice*>(&device);
  return gpu != nullptr ? gpu->with_tf32(tf32) : device;
}

void empty_all_caches() {
  empty_cache();
  const std::lock_guard lock(opened_gpus().mutex);
  for (const auto& [request, devices] : opened_gpus().by_request) {
    for (const Device* device : devices) device->release_free_memory();
  }
}

const std::vector<const Device*>& offered_devices() { return device_choice().devices; }

}  // namespace weft
