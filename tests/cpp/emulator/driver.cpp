// The driver API, for one GPU with an H100's limits. Work runs when it is queued, one piece at a time.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <iostream>
#include <mutex>
#include <optional>
#include <utility>

#include "devices/cuda/context.h"
#include "emulator/emulator.h"
#include "emulator/multiprocessor.h"
#include "emulator/temporary_file.h"

namespace weft::emulator {
namespace {

constexpr Status kInvalidValue = 1;
constexpr Status kInvalidDevice = 101;
constexpr Status kInvalidImage = 200;
constexpr Status kLaunchFailed = 719;
constexpr Status kCaptureUnsupported = 900;
constexpr Status kCaptureInvalidated = 901;

constexpr int kMostSharedBytes = 49152;
constexpr int kMostParameterBytes = 4096;
constexpr size_t kMemoryBytes = size_t{16} << 30;

using Works = std::vector<std::function<void()>>;

struct Gpu {
  std::recursive_mutex mutex;
  std::map<const void*, Storage> owned;
  std::atomic<int64_t> graphs = 0;
};

Gpu& the_gpu() {
  static auto* const only = new Gpu;
  return *only;
}

struct Capture {
  Handle stream;
  Works works;
};

thread_local int contexts_pushed = 0;
thread_local std::optional<Capture> capture;
thread_local std::string last_failure;

Status failure(Status status, std::string reason) {
  last_failure = std::move(reason);
  return status;
}

void require_context() { require(contexts_pushed > 0, "no context is current"); }

template <class Address>
Status give_memory(Address* to, size_t bytes) {
  require_context();
  if (bytes == 0) return failure(kInvalidValue, "an allocation has no bytes");
  if (bytes > kMemoryBytes) return failure(cuda::kOutOfMemory, "out of memory");
  const Storage storage = allocate(static_cast<int64_t>(bytes));
  const std::lock_guard lock(the_gpu().mutex);
  the_gpu().owned[storage.get()] = storage;
  return give(to, reinterpret_cast<Address>(storage.get()));
}

Status queue_copy(void* to, const void* from, const void* on_gpu, size_t bytes, Handle stream) {
  require(is_allocated(on_gpu, static_cast<int64_t>(bytes)), "a copy leaves its allocation");
  return queue(stream, [=] { std::memcpy(to, from, bytes); });
}

void add_memory(cuda::DriverApi& api) {
  api.cuMemAlloc_v2 = give_memory;
  api.cuMemAllocHost_v2 = give_memory;
  api.cuMemFree_v2 = [](uint64_t block) {
    const std::lock_guard lock(the_gpu().mutex);
    require(the_gpu().owned.erase(cuda::as_pointer(block)) == 1, "cuMemFree got what is not an allocation");
    return 0;
  };
  api.cuMemcpyHtoDAsync_v2 = [](uint64_t to, const void* from, size_t bytes, Handle stream) {
    return queue_copy(cuda::as_pointer(to), from, cuda::as_pointer(to), bytes, stream);
  };
  api.cuMemcpyDtoHAsync_v2 = [](void* to, uint64_t from, size_t bytes, Handle stream) {
    return queue_copy(to, cuda::as_pointer(from), cuda::as_pointer(from), bytes, stream);
  };
}

void add_graphs(cuda::DriverApi& api) {
  api.cuStreamIsCapturing = [](Handle, int* is) { return give(is, state().owner_is_capturing ? 1 : 0); };
  api.cuStreamBeginCapture_v2 = [](Handle stream, int) {
    const std::lock_guard lock(the_gpu().mutex);
    require(!capture && !state().queued.contains(stream), "a stream that is in use was captured");
    capture = {stream};
    return 0;
  };
  api.cuStreamEndCapture = [](Handle stream, Handle* graph) {
    Capture ended = std::exchange(capture, {}).value();
    require(ended.stream == stream, "another stream was being captured");
    if (state().capture_fails) return failure(kCaptureInvalidated, "the capture failed");
    return give(graph, new Works(std::move(ended.works)));
  };
  api.cuGraphInstantiateWithFlags = [](Handle* executable, Handle graph, unsigned long long) {
    ++the_gpu().graphs;
    return give(executable, new Works(*static_cast<Works*>(graph)));
  };
  api.cuGraphDestroy = [](Handle graph) {
    delete static_cast<Works*>(graph);
    return 0;
  };
  api.cuGraphExecDestroy = [](Handle executable) {
    --the_gpu().graphs;
    delete static_cast<Works*>(executable);
    return 0;
  };
  api.cuGraphLaunch = [](Handle executable, Handle stream) {
    return queue(stream, [executable] {
      for (const auto& work : *static_cast<Works*>(executable)) work();
    });
  };
}

struct Module {
  std::shared_ptr<void> library;
  Entry entry;
};

Status load_module(Handle* made, const void* cubin) {
  require_context();
  uint64_t bytes = 0;
  std::memcpy(&bytes, cubin, sizeof bytes);
  const TemporaryFile file({static_cast<const char*>(cubin) + sizeof bytes, bytes});
  void* const library = dlopen(file.path(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return failure(kInvalidImage, dlerror());
  Module module{{library, dlclose}, reinterpret_cast<Connect*>(dlsym(library, kConnectName))(&hardware())};
  const Entry& entry = module.entry;
  if (entry.shared_end - entry.shared_begin > kMostSharedBytes) return failure(kInvalidImage, "too much shared memory");
  if (8 * entry.pointers + entry.structure_bytes > kMostParameterBytes)
    return failure(kInvalidImage, "too many parameters");
  return give(made, new Module(std::move(module)));
}

// It copies the parameters, as the driver does.
std::function<void()> kernel_launch(const Module& module, unsigned blocks, unsigned threads, const void** parameters) {
  const Entry& entry = module.entry;
  std::vector<void*> pointers(entry.pointers);
  for (int i = 0; i < entry.pointers; ++i) std::memcpy(&pointers[i], parameters[i], sizeof(void*));
  Dims structure(ceil_div(entry.structure_bytes, 8));
  std::memcpy(structure.data(), parameters[entry.pointers], entry.structure_bytes);
  return [=, library = std::weak_ptr(module.library)] {
    require(!library.expired(), "a graph holds a kernel that has been unloaded");
    std::vector<const void*> places;
    for (void* const& pointer : pointers) {
      check(is_allocated(pointer, 0), "a kernel was given memory that is not allocated");
      places.push_back(&pointer);
    }
    places.push_back(structure.data());
    run_grid(entry, blocks, threads, places.data());
    check(std::ranges::none_of(pointers, is_overrun), "a kernel wrote outside an allocation");
  };
}

void add_kernels(cuda::DriverApi& api) {
  api.cuModuleLoadData = load_module;
  api.cuModuleGetFunction = [](Handle* function, Handle module, const char*) { return give(function, module); };
  api.cuModuleUnload = [](Handle module) {
    delete static_cast<Module*>(module);
    return 0;
  };
  api.cuLaunchKernel = [](Handle function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                          unsigned threads_y, unsigned threads_z, unsigned dynamic_shared_bytes, Handle stream,
                          const void** parameters, void**) {
    require(blocks_y * blocks_z * threads_y * threads_z == 1 && dynamic_shared_bytes == 0,
            "only launches of one dimension with static shared memory are emulated");
    if (blocks == 0 || blocks >> 31 != 0 || threads == 0 || threads > kMostThreads) {
      return failure(kInvalidValue, text("a launch has ", blocks, " blocks of ", threads, " threads"));
    }
    return queue(stream, kernel_launch(*static_cast<Module*>(function), blocks, threads, parameters));
  };
}

void add_device(cuda::DriverApi& api) {
  api.cuDriverGetVersion = [](int* version) { return give(version, 13000); };
  api.cuDeviceGetCount = [](int* count) { return give(count, 1); };
  api.cuDeviceGet = [](int* device, int gpu) {
    return gpu == 0 ? give(device, 0) : failure(kInvalidDevice, "invalid device ordinal");
  };
  api.cuDeviceGetName = [](char* name, int room, int) {
    std::strncpy(name, "Emulated H100", room);
    return 0;
  };
  api.cuDeviceGetAttribute = [](int* value, int which, int) {
    const std::map<int, int> attributes{{cuda::kMostBlockThreads, kMostThreads},
                                        {cuda::kSharedBytes, kMostSharedBytes},
                                        {cuda::kMultiprocessors, 132},
                                        {cuda::kCapabilityMajor, 9},
                                        {cuda::kCapabilityMinor, 0}};
    return give(value, attributes.at(which));
  };
  api.cuDeviceTotalMem_v2 = [](size_t* bytes, int) { return give(bytes, kMemoryBytes); };
}

void add_contexts(cuda::DriverApi& api) {
  api.cuInit = [](unsigned) { return 0; };
  api.cuGetErrorString = [](Status, const char** reason) { return give(reason, last_failure.c_str()); };
  api.cuDevicePrimaryCtxRetain = [](Handle* context, int) { return give(context, &the_gpu()); };
  api.cuCtxPushCurrent_v2 = [](Handle) { return give(&contexts_pushed, contexts_pushed + 1); };
  api.cuCtxPopCurrent_v2 = [](Handle*) { return give(&contexts_pushed, contexts_pushed - 1); };
  api.cuCtxSynchronize = [] { return 0; };
  api.cuStreamCreate = [](Handle* stream, unsigned) { return give_memory(stream, 1); };
  api.cuStreamSynchronize = [](Handle) {
    require_context();
    return capture ? failure(kCaptureUnsupported, "a thread that captures may not wait") : 0;
  };
}

}  // namespace

State& state() {
  static auto* const only = new State;
  return *only;
}

int64_t live_graphs() { return the_gpu().graphs; }

void abort_for_misuse(const std::string& broken_rule) {
  std::cerr << "CUDA emulator: " << broken_rule << '\n';
  std::abort();
}

Status queue(Handle stream, std::function<void()> work) {
  require_context();
  if (capture) {
    require(stream == capture->stream, "work escaped a capture");
    capture->works.push_back(std::move(work));
    return 0;
  }
  const std::lock_guard lock(the_gpu().mutex);
  ++state().queued[stream];
  try {
    work();
  } catch (const Error& error) {
    return failure(kLaunchFailed, error.what());
  }
  return 0;
}

const cuda::DriverApi& driver() {
  static const cuda::DriverApi filled = [] {
    cuda::DriverApi api;
    for (const auto add : {add_device, add_contexts, add_memory, add_kernels, add_graphs}) add(api);
    return api;
  }();
  return filled;
}

}  // namespace weft::emulator
