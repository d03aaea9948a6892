#include "gpu/mock_cuda.h"

#include <cstring>

#include "devices/cuda/context.h"

namespace weft::test::mock {
namespace {

using Works = std::vector<std::function<void()>>;

struct Machine {
  std::map<const char*, int64_t> allocations;
  std::map<const void*, Storage> owned;
  int contexts_pushed = 0;
  Handle capturing = nullptr;
  Works captured;
  int64_t graphs = 0;
  // cuLaunchKernel learns these from the kernel's binary.
  size_t block_count = 0;
  size_t argument_count = 0;
};

Machine& machine() {
  static auto* const only = new Machine;
  return *only;
}

gpu::Driver& opencl() {
  static auto* const driver = new EditedDriver([](gpu::DriverInfo&) {});
  return *driver;
}

int64_t bytes_from(const void* address) {
  const auto* wanted = static_cast<const char*>(address);
  auto found = machine().allocations.upper_bound(wanted);
  if (found == machine().allocations.begin()) return 0;
  --found;
  return found->first + found->second - wanted;
}

void run_through_opencl(const gpu::Kernel& kernel, int64_t groups, int64_t group_size,
                        const std::vector<void*>& addresses, const Dims& arguments) {
  std::map<void*, gpu::Block> copies;
  std::vector<gpu::Block> blocks;
  for (void* address : addresses) {
    ASSERT_GT(bytes_from(address), 0) << "a kernel was given memory that is not allocated";
    gpu::Block& copy = copies[address];
    if (copy == 0) opencl().write(copy = opencl().allocate(bytes_from(address)), 0, address, bytes_from(address));
    blocks.push_back(copy);
  }
  opencl().launch(kernel, groups, group_size, blocks, arguments);
  for (const auto& [address, copy] : copies) {
    opencl().read(address, copy, 0, bytes_from(address));
    opencl().release(copy);
  }
}

template <class T>
Status give(T* to, T value) {
  *to = value;
  return 0;
}

void* keep_allocation(size_t bytes) {
  const Storage storage = allocate(static_cast<int64_t>(bytes));
  machine().owned[storage.get()] = storage;
  return storage.get();
}

void add_graphs(cuda::DriverApi& api) {
  api.cuStreamIsCapturing = [](Handle, int* is) { return give(is, state().owner_is_capturing ? 1 : 0); };
  api.cuStreamBeginCapture_v2 = [](Handle stream, int) {
    EXPECT_EQ(machine().capturing, nullptr);
    EXPECT_EQ(state().queued[stream], 0) << "a stream that others use was captured";
    return give(&machine().capturing, stream);
  };
  api.cuStreamEndCapture = [](Handle stream, Handle* graph) {
    EXPECT_EQ(std::exchange(machine().capturing, nullptr), stream);
    Works works = std::exchange(machine().captured, {});
    return state().capture_fails ? 1 : give<Handle>(graph, new Works(std::move(works)));
  };
  api.cuGraphInstantiateWithFlags = [](Handle* executable, Handle graph, unsigned long long) {
    ++machine().graphs;
    return give<Handle>(executable, new Works(*static_cast<Works*>(graph)));
  };
  api.cuGraphDestroy = [](Handle graph) {
    delete static_cast<Works*>(graph);
    return 0;
  };
  api.cuGraphExecDestroy = [](Handle executable) {
    --machine().graphs;
    delete static_cast<Works*>(executable);
    return 0;
  };
  api.cuGraphLaunch = [](Handle executable, Handle stream) {
    return queue(stream, [executable] {
      for (const auto& work : *static_cast<Works*>(executable)) work();
    });
  };
}

void add_kernels(cuda::DriverApi& api) {
  api.cuModuleLoadData = [](Handle* module, const void* source) {
    return give<Handle>(module, opencl().compile(static_cast<const char*>(source)).release());
  };
  api.cuModuleGetFunction = [](Handle* function, Handle module, const char*) { return give(function, module); };
  api.cuModuleUnload = [](Handle module) {
    delete static_cast<gpu::Kernel*>(module);
    return 0;
  };
  api.cuLaunchKernel = [](Handle function, unsigned groups, unsigned, unsigned, unsigned group_size, unsigned, unsigned,
                          unsigned, Handle stream, const void** parameters, void**) {
    std::vector<void*> addresses(machine().block_count);
    for (size_t i = 0; i < addresses.size(); ++i) std::memcpy(&addresses[i], parameters[i], sizeof(void*));
    const auto* first = static_cast<const int64_t*>(parameters[addresses.size()]);
    return queue(stream, [=, arguments = Dims(first, first + machine().argument_count)] {
      run_through_opencl(*static_cast<gpu::Kernel*>(function), groups, group_size, addresses, arguments);
    });
  };
}

const cuda::DriverApi& driver() {
  static const cuda::DriverApi filled = [] {
    cuda::DriverApi api;
    api.cuInit = [](unsigned) { return 0; };
    api.cuGetErrorString = [](Status, const char** reason) { return give(reason, "mock"); };
    api.cuDriverGetVersion = [](int* version) { return give(version, 13000); };
    api.cuDeviceGet = [](int* device, int gpu) { return give(device, gpu); };
    api.cuDeviceGetName = [](char* name, int, int) { return give(name, 'M'); };
    api.cuDeviceGetAttribute = [](int* value, int, int) { return give(value, 9); };
    api.cuDeviceTotalMem_v2 = [](size_t* bytes, int) { return give(bytes, size_t{1} << 30); };
    api.cuDevicePrimaryCtxRetain = [](Handle* context, int) { return give<Handle>(context, &machine()); };
    api.cuCtxPushCurrent_v2 = [](Handle) { return give(&machine().contexts_pushed, machine().contexts_pushed + 1); };
    api.cuCtxPopCurrent_v2 = [](Handle*) { return give(&machine().contexts_pushed, machine().contexts_pushed - 1); };
    api.cuCtxSynchronize = [] { return 0; };
    api.cuStreamCreate = [](Handle* stream, unsigned) { return give(stream, keep_allocation(1)); };
    api.cuStreamSynchronize = [](Handle stream) { return stream == machine().capturing && stream != nullptr ? 1 : 0; };
    api.cuMemAlloc_v2 = [](uint64_t* block, size_t bytes) {
      return give<uint64_t>(block, reinterpret_cast<uintptr_t>(keep_allocation(bytes)));
    };
    api.cuMemAllocHost_v2 = [](void** memory, size_t bytes) { return give(memory, keep_allocation(bytes)); };
    api.cuMemFree_v2 = [](uint64_t block) { return machine().owned.erase(cuda::as_pointer(block)) == 1 ? 0 : 1; };
    api.cuMemcpyHtoDAsync_v2 = [](uint64_t to, const void* from, size_t bytes, Handle stream) {
      return queue(stream, [=] { std::memcpy(cuda::as_pointer(to), from, bytes); });
    };
    api.cuMemcpyDtoHAsync_v2 = [](void* to, uint64_t from, size_t bytes, Handle stream) {
      return queue(stream, [=] { std::memcpy(to, cuda::as_pointer(from), bytes); });
    };
    add_kernels(api);
    add_graphs(api);
    return api;
  }();
  return filled;
}

// The CUDA driver, but with OpenCL's dialect, whose text stands for the binary.
class InOpenClDialect final : public gpu::Driver {
 public:
  explicit InOpenClDialect(std::unique_ptr<gpu::Driver> cuda) : cuda_(std::move(cuda)), info_(cuda_->info()) {
    info_.target = opencl().info().target;
  }

  const gpu::DriverInfo& info() const override { return info_; }
  std::unique_ptr<gpu::Kernel> compile(const std::string& source) override { return cuda_->load(source); }
  std::unique_ptr<gpu::Kernel> load(const std::string&) override { return nullptr; }
  void launch(const gpu::Kernel& kernel, int64_t groups, int64_t group_size, std::span<const gpu::Block> blocks,
              std::span<const int64_t> arguments) override {
    machine().block_count = blocks.size();
    machine().argument_count = arguments.size();
    cuda_->launch(kernel, groups, group_size, blocks, arguments);
  }
  gpu::Block allocate(int64_t bytes) override { return cuda_->allocate(bytes); }
  void release(gpu::Block block) override { cuda_->release(block); }
  void write(gpu::Block to, int64_t offset, const void* from, int64_t bytes) override {
    cuda_->write(to, offset, from, bytes);
  }
  void read(void* to, gpu::Block from, int64_t offset, int64_t bytes) override { cuda_->read(to, from, offset, bytes); }
  void wait() override { cuda_->wait(); }
  void* allocate_shared(int64_t bytes) override { return cuda_->allocate_shared(bytes); }
  const gpu::Libraries* libraries() const override { return cuda_->libraries(); }
  std::unique_ptr<gpu::CapturedWork> record(const std::function<void()>& work) override { return cuda_->record(work); }

 private:
  std::unique_ptr<gpu::Driver> cuda_;
  gpu::DriverInfo info_;
};

}  // namespace

State& state() {
  static auto* const only = new State;
  return *only;
}

int64_t live_graphs() { return machine().graphs; }

Status queue(Handle stream, std::function<void()> work) {
  EXPECT_GT(machine().contexts_pushed, 0) << "no context is current";
  if (machine().capturing != nullptr) {
    EXPECT_EQ(stream, machine().capturing) << "work escaped a capture";
    machine().captured.push_back(std::move(work));
  } else {
    ++state().queued[stream];
    work();
  }
  return 0;
}

Storage allocate(int64_t bytes) {
  bytes = round_up(bytes + 1, 256);
  char* const memory = static_cast<char*>(std::aligned_alloc(256, bytes));
  std::memset(memory, kPoison, bytes);
  machine().allocations[memory] = bytes;
  return {memory, [](char* freed) {
            machine().allocations.erase(freed);
            std::free(freed);
          }};
}

bool is_allocated(const void* first, int64_t bytes) { return bytes_from(first) >= bytes; }

std::unique_ptr<gpu::Driver> make_driver(cuda::Parts parts, std::function<Handle()> stream) {
  parts.driver = driver;
  return std::make_unique<InOpenClDialect>(cuda::open_driver(0, std::move(stream), parts));
}

const gpu::GpuDevice& make_device(cuda::Parts parts, std::function<Handle()> stream) {
  const gpu::GpuDevice::Lender lender = stream ? allocate : gpu::GpuDevice::Lender{};
  return *new gpu::GpuDevice(make_driver(parts, std::move(stream)), {}, lender);
}

}  // namespace weft::test::mock
