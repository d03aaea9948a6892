#include "openmp.h"

#include <array>
#include <optional>

#include "core/error.h"
#include "core/platform.h"

namespace weft::python {
namespace {

// The name that it is already loaded under.
#ifdef __APPLE__
constexpr const char* kTorchLibrary = "@rpath/libtorch_cpu.dylib";
#else
constexpr const char* kTorchLibrary = "libtorch_cpu.so";
#endif

const int64_t kForksAtLoad = platform::fork_count();

// GNU's entry points, which LLVM's and Intel's runtimes also export.
struct OpenMp {
  void (*parallel_start)(void (*body)(void*), void* argument, unsigned threads) = nullptr;
  void (*parallel_end)() = nullptr;
  int (*thread_index)() = nullptr;
};

// Through PyTorch's own library, since other packages may have loaded other runtimes.
const std::optional<OpenMp>& openmp() {
  static const std::optional<OpenMp> runtime = []() -> std::optional<OpenMp> {
    try {
      const platform::Library torch(std::array{kTorchLibrary});
      OpenMp found;
      torch.bind(found.parallel_start, "GOMP_parallel_start");
      torch.bind(found.parallel_end, "GOMP_parallel_end");
      torch.bind(found.thread_index, "omp_get_thread_num");
      return found;
    } catch (const Error&) {
      return std::nullopt;
    }
  }();
  return runtime;
}

class OpenMpPool final : public ThreadPool {
 public:
  OpenMpPool(const OpenMp& runtime, int count, int pytorch_count)
      : runtime_(runtime), count_(count), pytorch_count_(pytorch_count) {}

  int count() const override { return count_; }

  bool fork(Helper helper, void* team) const override {
    thread_local Start start;  // each calling thread has an OpenMP team of its own
    start = {this, helper, team};
    // Always PyTorch's whole team: GNU's runtime ends and restarts threads when a team's size changes.
    runtime_.parallel_start(serve, &start, pytorch_count_);
    return true;
  }

  void join() const override { runtime_.parallel_end(); }

 private:
  struct Start {
    const OpenMpPool* pool;
    Helper helper;
    void* team;
  };

  static void serve(void* opaque) {
    const auto [pool, helper, team] = *static_cast<const Start*>(opaque);
    if (const int index = pool->runtime_.thread_index(); index < pool->count_) helper(team, index);
  }

  OpenMp runtime_;
  int count_;
  int pytorch_count_;
};

}  // namespace

bool uses_openmp() { return openmp().has_value(); }

bool is_forked() { return platform::fork_count() != kForksAtLoad; }

std::shared_ptr<const Threads> pytorch_threads(int count) {
  static std::shared_ptr<const Threads> threads;
  static int made_for = 0;
  if (made_for == count) return threads;
  // PyTorch's default count follows the affinity, but not the quota.
  const int usable = std::min(count, platform::cpu_quota().value_or(count));
  const std::optional<OpenMp>& runtime = openmp();
  threads = runtime ? std::make_unique<OpenMpPool>(*runtime, usable, count) : make_thread_pool(usable);
  made_for = count;
  return threads;
}

}  // namespace weft::python
