#include "devices/opencl/driver.h"

#include <cstdlib>
#include <deque>
#include <mutex>
#include <set>

#include "core/error.h"
#include "core/platform.h"

namespace weft::opencl {
namespace {

// Writes are copied aside, so that they need not wait for the queue, until this much is on its way.
constexpr int64_t kMostStagedBytes = int64_t{64} << 20;
// Some drivers start no work until they are told to.
constexpr int64_t kLaunchesPerFlush = 8;
constexpr size_t kMostLogBytes = 2000;

using Owned = std::unique_ptr<void, Status (*)(Handle)>;

// `create` takes where to write its status.
template <class Create>
Owned create_owned(const Create& create, Status (*release)(Handle), const char* call) {
  Status status = 0;
  Owned made(create(&status), release);
  expect_success(status, call);
  return made;
}

Handle handle_of(gpu::Block block) { return reinterpret_cast<Handle>(block); }  // NOLINT(performance-no-int-to-ptr)

// A driver's threads may crash if the process is torn down around their work, so it waits for them first.
class OpenQueues {
 public:
  static void add(Handle queue) {
    const std::lock_guard lock(all().mutex_);
    all().queues_.insert(queue);
  }

  static void remove(Handle queue) {
    const std::lock_guard lock(all().mutex_);
    all().queues_.erase(queue);
  }

  // Handlers run in reverse order, so this must follow the compiler's first use, which sets up its own.
  static void finish_at_exit() {
    [[maybe_unused]] static const int registered = std::atexit([] {
      if (platform::process_id() != all().process_) return;  // a forked child has none of those threads
      const std::lock_guard lock(all().mutex_);
      for (const Handle queue : all().queues_) api().clFinish(queue);
    });
  }

 private:
  static OpenQueues& all() {
    static auto* const queues = new OpenQueues;
    return *queues;
  }

  std::mutex mutex_;
  std::set<Handle> queues_;
  int64_t process_ = platform::process_id();
};

class OpenClKernel final : public gpu::Kernel {
 public:
  explicit OpenClKernel(Owned program)
      : program_(std::move(program)),
        kernel_(
            create_owned([&](Status* status) { return api().clCreateKernel(program_.get(), gpu::kKernelName, status); },
                         api().clReleaseKernel, "clCreateKernel")) {}

  std::string binary() const override {
    size_t bytes = 0;
    if (api().clGetProgramInfo(program_.get(), kBinarySizes, sizeof bytes, &bytes, nullptr) != 0) return {};
    std::string binary(bytes, '\0');
    char* start = binary.data();
    if (api().clGetProgramInfo(program_.get(), kBinaries, sizeof start, &start, nullptr) != 0) return {};
    return binary;
  }

  Handle handle() const { return kernel_.get(); }

 private:
  Owned program_;
  Owned kernel_;
};

class OpenClDriver final : public gpu::Driver {
 public:
  explicit OpenClDriver(FoundDevice found)
      : found_(std::move(found)),
        context_(create_owned(
            [&](Status* status) {
              const intptr_t properties[] = {kContextPlatform, reinterpret_cast<intptr_t>(found_.platform), 0};
              return cl_.clCreateContext(properties, 1, &found_.device, nullptr, nullptr, status);
            },
            cl_.clReleaseContext, "clCreateContext")),
        queue_(create_owned(
            [&](Status* status) { return cl_.clCreateCommandQueue(context_.get(), found_.device, 0, status); },
            cl_.clReleaseCommandQueue, "clCreateCommandQueue")) {
    OpenQueues::add(queue_.get());
  }

  ~OpenClDriver() override {
    cl_.clFinish(queue_.get());
    OpenQueues::remove(queue_.get());
  }

  const gpu::DriverInfo& info() const override { return found_.info; }

  std::unique_ptr<gpu::Kernel> compile(const std::string& source) override {
    const char* start = source.c_str();
    Owned program = create_owned(
        [&](Status* status) { return cl_.clCreateProgramWithSource(context_.get(), 1, &start, nullptr, status); },
        cl_.clReleaseProgram, "clCreateProgramWithSource");
    if (const Status status = build(program); status != 0) {
      const auto query = [&](size_t capacity, void* to, size_t* size) {
        return cl_.clGetProgramBuildInfo(program.get(), found_.device, kBuildLog, capacity, to, size);
      };
      fail(ErrorKind::Unsupported, info().description, " could not compile a kernel (error ", status,
           "): ", query_text(query, "clGetProgramBuildInfo").substr(0, kMostLogBytes));
    }
    return std::make_unique<OpenClKernel>(std::move(program));
  }

  std::unique_ptr<gpu::Kernel> load(const std::string& binary) override {
    const char* start = binary.data();
    const size_t bytes = binary.size();
    try {
      Owned program = create_owned(
          [&](Status* status) {
            return cl_.clCreateProgramWithBinary(context_.get(), 1, &found_.device, &bytes, &start, nullptr, status);
          },
          cl_.clReleaseProgram, "clCreateProgramWithBinary");
      return build(program) == 0 ? std::make_unique<OpenClKernel>(std::move(program)) : nullptr;
    } catch (const Error&) {
      return nullptr;
    }
  }

  int64_t most_threads(const gpu::Kernel& kernel) const override {
    size_t threads = 0;
    expect_success(cl_.clGetKernelWorkGroupInfo(static_cast<const OpenClKernel&>(kernel).handle(), found_.device,
                                                kKernelGroupThreads, sizeof threads, &threads, nullptr),
                   "clGetKernelWorkGroupInfo");
    return static_cast<int64_t>(threads);
  }

  void launch(const gpu::Kernel& kernel, int64_t groups, int64_t group_size, std::span<const gpu::Block> blocks,
              std::span<const int64_t> arguments) override {
    const Handle handle = static_cast<const OpenClKernel&>(kernel).handle();
    const auto threads = static_cast<size_t>(groups * group_size);
    const auto threads_in_group = static_cast<size_t>(group_size);
    const std::lock_guard lock(mutex_);  // a kernel's arguments are shared
    uint32_t index = 0;
    for (const gpu::Block block : blocks) {
      const Handle buffer = handle_of(block);
      expect_success(cl_.clSetKernelArg(handle, index++, sizeof buffer, &buffer), "clSetKernelArg");
    }
    expect_success(cl_.clSetKernelArg(handle, index, arguments.size_bytes(), arguments.data()), "clSetKernelArg");
    expect_success(
        cl_.clEnqueueNDRangeKernel(queue_.get(), handle, 1, nullptr, &threads, &threads_in_group, 0, nullptr, nullptr),
        "clEnqueueNDRangeKernel");
    if (launches_++ % kLaunchesPerFlush == 0) expect_success(cl_.clFlush(queue_.get()), "clFlush");
    OpenQueues::finish_at_exit();
  }

  gpu::Block allocate(int64_t bytes) override {
    Status status = 0;
    const Handle buffer = cl_.clCreateBuffer(context_.get(), kReadWrite, bytes, nullptr, &status);
    expect_success(status, "clCreateBuffer");
    return reinterpret_cast<gpu::Block>(buffer);
  }

  void release(gpu::Block block) override { cl_.clReleaseMemObject(handle_of(block)); }

  void write(gpu::Block to, int64_t offset, const void* from, int64_t bytes) override {
    const auto enqueue = [&](const void* source, Handle* event) {
      expect_success(cl_.clEnqueueWriteBuffer(queue_.get(), handle_of(to), event == nullptr ? 1 : 0, offset, bytes,
                                              source, 0, nullptr, event),
                     "clEnqueueWriteBuffer");
    };
    std::unique_lock lock(mutex_);
    drop_finished_writes();
    if (staged_bytes_ + bytes > kMostStagedBytes) {
      lock.unlock();
      return enqueue(from, nullptr);
    }
    const auto* first = static_cast<const char*>(from);
    std::vector<char> copy(first, first + bytes);
    Handle event = nullptr;
    enqueue(copy.data(), &event);
    staged_.push_back({std::move(copy), Owned(event, cl_.clReleaseEvent)});
    staged_bytes_ += bytes;
  }

  void read(void* to, gpu::Block from, int64_t offset, int64_t bytes) override {
    expect_success(cl_.clEnqueueReadBuffer(queue_.get(), handle_of(from), 1, offset, bytes, to, 0, nullptr, nullptr),
                   "clEnqueueReadBuffer");
    const std::lock_guard lock(mutex_);
    drop_finished_writes();
  }

  void wait() override {
    expect_success(cl_.clFinish(queue_.get()), "clFinish");
    const std::lock_guard lock(mutex_);
    drop_finished_writes();
  }

 private:
  struct StagedWrite {
    std::vector<char> bytes;
    Owned event;
  };

  Status build(const Owned& program) const {
    return cl_.clBuildProgram(program.get(), 1, &found_.device, found_.build_options.c_str(), nullptr, nullptr);
  }

  void drop_finished_writes() {
    for (; !staged_.empty(); staged_.pop_front()) {
      Status state = 0;
      expect_success(cl_.clGetEventInfo(staged_.front().event.get(), kEventStatus, sizeof state, &state, nullptr),
                     "clGetEventInfo");
      if (state > kComplete) return;
      staged_bytes_ -= std::ssize(staged_.front().bytes);
      if (state == kComplete) continue;
      staged_.pop_front();
      expect_success(state, "a write to the device");
    }
  }

  const Api& cl_ = api();
  FoundDevice found_;
  Owned context_;
  Owned queue_;
  std::mutex mutex_;
  std::deque<StagedWrite> staged_;
  int64_t staged_bytes_ = 0;
  int64_t launches_ = 0;
};

}  // namespace

std::unique_ptr<gpu::Driver> make_driver(FoundDevice found) { return std::make_unique<OpenClDriver>(std::move(found)); }

}  // namespace weft::opencl
