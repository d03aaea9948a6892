// The fortified longjmp refuses to go to another stack.
#undef _FORTIFY_SOURCE

#include "emulator/multiprocessor.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <span>

#include "core/element.h"
#include "emulator/emulator.h"
#include "support/random_tensor.h"

namespace weft::emulator {
namespace {

constexpr unsigned kWarpSize = 32;
// Not a power of two, or the tops of the stacks would compete for the same cache sets.
constexpr size_t kStackBytes = (256 << 10) + 320;

enum class Stop : uint8_t { End, Barrier, Shuffle, Trap };

// It starts through a ucontext, and then switches by _longjmp, which makes no system call.
struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf resume;
  Stop stop = Stop::End;
  int site = 0;
  int lanes = 0;
  unsigned long long offered = 0;
  unsigned long long received = 0;
};

class Multiprocessor {
 public:
  static Multiprocessor& only() {
    static auto* const made = new Multiprocessor;
    return *made;
  }

  void run_grid(const Entry& kernel, unsigned blocks, unsigned threads, const void* const* parameters) {
    kernel_ = &kernel;
    parameters_ = parameters;
    // After a trap, some are in the middle of a kernel.
    for (hardware.thread = 0; hardware.thread < threads; ++hardware.thread) {
      if (current().stack == nullptr || current().stop != Stop::End) start_fiber();
    }
    warps_ = in_order(static_cast<unsigned>(ceil_div(threads, kWarpSize)));
    std::vector<unsigned> order = in_order(blocks);
    std::ranges::shuffle(order, rng_);
    for (const unsigned block : order) run_block(block, std::span(fibers_).first(threads));
  }

  Hardware hardware{.barrier = [](int site) { only().stop(Stop::Barrier, site); },
                    .shuffle_xor = [](int site, unsigned mask, unsigned long long bits,
                                      int lanes) { return only().shuffle_xor(site, mask, bits, lanes); },
                    .trap = [](const char* reason) { only().trap(reason); },
                    .widen_half = [](unsigned short bits) { return Half{bits}.widen(); },
                    .narrow_half = [](float value) { return Half::from(value).bits; }};

 private:
  static std::vector<unsigned> in_order(unsigned count) {
    std::vector<unsigned> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  Fiber& current() { return fibers_[hardware.thread]; }

  // These run on a fiber.

  static void run_threads() {
    for (Multiprocessor& self = only();;) {
      self.stop(Stop::End, 0);
      self.kernel_->run_thread(self.parameters_);
    }
  }

  [[gnu::noinline]] void stop(Stop why, int site) {
    current().stop = why;
    current().site = site;
    if (_setjmp(current().resume) == 0) _longjmp(scheduler_, 1);
  }

  void trap(const char* reason) {
    trap_reason_ = reason;
    stop(Stop::Trap, 0);
  }

  unsigned long long shuffle_xor(int site, unsigned mask, unsigned long long bits, int lanes) {
    if (mask != ~0U || static_cast<unsigned>(lanes) >= kWarpSize) trap("a shuffle is not over one whole warp");
    current().offered = bits;
    current().lanes = lanes;
    stop(Stop::Shuffle, site);
    return current().received;
  }

  // The rest is the scheduler.

  [[gnu::noinline]] void start_fiber() {
    if (current().stack == nullptr) current().stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = current().stack.get(), .ss_size = kStackBytes};
    makecontext(&context, run_threads, 0);
    if (_setjmp(scheduler_) == 0) setcontext(&context);
  }

  [[gnu::noinline]] void resume(unsigned thread) {
    hardware.thread = thread;
    if (_setjmp(scheduler_) == 0) _longjmp(current().resume, 1);
    if (current().stop == Stop::Trap) fault(trap_reason_, " in thread ", hardware.thread);
  }

  template <class... Parts>
  [[noreturn]] void fault(const Parts&... parts) const {
    fail(ErrorKind::Value, parts..., " of block ", hardware.block);
  }

  // CUDA lets a thread leave while others wait at a barrier, but OpenCL, which gets the same text, does not.
  Stop common_stop(std::span<const Fiber> fibers) const {
    const auto is_elsewhere = [&](const Fiber& f) { return f.stop != fibers[0].stop || f.site != fibers[0].site; };
    const auto other = std::ranges::find_if(fibers, is_elsewhere);
    if (other != fibers.end()) {
      fault("divergent barrier or shuffle in threads ", fibers.data() - fibers_.data(), " and ",
            &*other - fibers_.data());
    }
    return fibers[0].stop;
  }

  // Up to a barrier or the end.
  void run_warp(unsigned first, std::span<Fiber> warp) {
    while (true) {
      // An odd step visits every lane.
      const unsigned draw = rng_();
      for (unsigned i = 0; i < kWarpSize; ++i) {
        const unsigned lane = (draw / kWarpSize + i * (draw | 1)) % kWarpSize;
        if (lane < warp.size()) resume(first + lane);
      }
      if (common_stop(warp) != Stop::Shuffle) return;
      if (warp.size() < kWarpSize) fault("a shuffle names lanes past the end");
      for (unsigned lane = 0; lane < kWarpSize; ++lane) warp[lane].received = warp[lane ^ warp[lane].lanes].offered;
    }
  }

  void run_block(unsigned block, std::span<Fiber> fibers) {
    hardware.block = block;
    std::fill(kernel_->shared_begin, kernel_->shared_end, test::kPoison);
    do {
      std::ranges::shuffle(warps_, rng_);
      for (const unsigned warp : warps_) {
        const unsigned first = warp * kWarpSize;
        run_warp(first, fibers.subspan(first, std::min<size_t>(kWarpSize, fibers.size() - first)));
      }
    } while (common_stop(fibers) == Stop::Barrier);
  }

  std::vector<Fiber> fibers_{kMostThreads};
  std::vector<unsigned> warps_;
  std::minstd_rand rng_;
  jmp_buf scheduler_;
  const Entry* kernel_ = nullptr;
  const void* const* parameters_ = nullptr;
  const char* trap_reason_ = "";
};

}  // namespace

const Hardware& hardware() { return Multiprocessor::only().hardware; }

void run_grid(const Entry& kernel, unsigned blocks, unsigned threads, const void* const* parameters) {
  Multiprocessor::only().run_grid(kernel, blocks, threads, parameters);
}

}  // namespace weft::emulator
