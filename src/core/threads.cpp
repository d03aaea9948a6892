#include "core/threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/platform.h"

namespace weft {
namespace {

void pause_core() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");  // `yield` does nothing on most cores
#endif
}

// Steps follow each other within microseconds, far sooner than a sleeping thread wakes. So a thread spins, then offers
// its core in case the one that it waits for needs it, and only then sleeps.
template <class T>
T wait_for_change(const std::atomic<T>& value, T old) {
  constexpr int kSpinsPerYield = 256;
  constexpr auto kLongestSpin = std::chrono::milliseconds(2);
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point deadline{};; std::this_thread::yield()) {
    for (int spin = 0; spin < kSpinsPerYield; ++spin, pause_core()) {
      if (const T now = value.load(std::memory_order_acquire); now != old) return now;
    }
    if (deadline == Clock::time_point{}) deadline = Clock::now() + kLongestSpin;
    if (Clock::now() > deadline) value.wait(old);
  }
}

// One parallel region. Each member has a mailbox, so a step with few parts disturbs few threads. A member starts on its
// own run of parts, whose data it probably touched in the last step, and then steals from its neighbours. The leader
// takes over from any that is late, so a helper that sleeps, or never came, holds nothing up.
class Team final : public Threads {
 public:
  explicit Team(const ThreadPool& pool) : pool_(pool) {}
  Team(const Team&) = delete;
  ~Team() override { disband(); }

  int count() const override { return pool_.count(); }

  void disband() const override {
    if (!is_forked_) return;
    for (Member& member : members_) member.set(Mail::Leave);
    pool_.join();
    for (Member& member : members_) member.mail = Mail::None;
    is_forked_ = false;
  }

  void dispatch(int parts, Task task, const void* context) const override {
    if (members_.empty()) members_ = std::vector<Member>(count());
    if (!is_forked_ && count() > 1) is_forked_ = pool_.fork(help, const_cast<Team*>(this));
    const int size = std::min(parts, count());
    job_ = {task, context, size, parts > size ? std::min(size - 1, kMostVictims) : 0};
    for (int i = 0; i < size; ++i) {
      const Range own = share(parts, size, i);
      members_[i].next.store(static_cast<int>(own.begin), std::memory_order_relaxed);
      members_[i].end = static_cast<int>(own.end);
    }
    for (int i = 1; i < size; ++i) members_[i].set(Mail::Posted);
    work(0);
    for (int i = 1; i < size; ++i) {
      if (members_[i].replace(Mail::Posted, Mail::None)) drain(members_[i]);
    }
    for (int i = 1; i < size; ++i) wait_for_change(members_[i].mail, Mail::Taken);
  }

 private:
  // Looking at every other member's parts would cost each step a cache miss for each pair of threads.
  static constexpr int kMostVictims = 8;
  static constexpr size_t kApart = 128;  // processors fetch cache lines in pairs

  enum class Mail : uint32_t { None, Posted, Taken, Leave };  // NOLINT(performance-enum-size): a futex's size

  struct Member {
    alignas(kApart) std::atomic<Mail> mail = Mail::None;
    alignas(kApart) std::atomic<int> next = 0;
    int end = 0;

    void set(Mail value) {
      mail.store(value);
      mail.notify_all();
    }
    bool replace(Mail old, Mail value) { return mail.load() == old && mail.compare_exchange_strong(old, value); }
  };

  struct Job {
    Task task;
    const void* context;
    int size;
    int victims;
  };

  static void help(void* opaque, int index) {
    const Team& team = *static_cast<const Team*>(opaque);
    Member& self = team.members_[index];
    while (wait_for_change(self.mail, Mail::None) != Mail::Leave) {
      if (!self.replace(Mail::Posted, Mail::Taken)) continue;
      team.work(index);
      self.set(Mail::None);
    }
  }

  void work(int index) const {
    for (int i = 0; i <= job_.victims; ++i) drain(members_[(index + i) % job_.size]);
  }

  void drain(Member& owner) const {
    while (owner.next.load(std::memory_order_relaxed) < owner.end) {
      if (const int part = owner.next.fetch_add(1); part < owner.end) job_.task(job_.context, part);
    }
  }

  const ThreadPool& pool_;
  mutable std::vector<Member> members_;
  mutable Job job_{};
  mutable bool is_forked_ = false;
};

class OwnPool final : public ThreadPool {
 public:
  explicit OwnPool(int count) : count_(count) {
    workers_->reserve(count - 1);
    try {
      for (int index = 1; index < count; ++index) workers_->emplace_back([this, index] { serve(index); });
    } catch (const std::system_error& error) {
      stop();
      fail(ErrorKind::Memory, "cannot start ", count, " threads: ", error.what());
    }
  }

  ~OwnPool() override {
    if (is_inherited()) {
      // Threads that are not here can be neither joined nor detached.
      [[maybe_unused]] const auto* const abandoned = workers_.release();
    } else {
      stop();
    }
  }

  int count() const override { return count_; }

  // A second caller works alone until the pool comes free.
  bool fork(Helper helper, void* team) const override {
    if (count_ == 1 || is_inherited() || is_lent_.test_and_set()) return false;
    busy_ = count_ - 1;
    start(helper, team);
    return true;
  }

  void join() const override {
    for (uint32_t busy = busy_; busy != 0;) busy = wait_for_change(busy_, busy);
    is_lent_.clear();
  }

 private:
  bool is_inherited() const { return generation_ != platform::fork_count(); }

  void start(Helper helper, void* team) const {
    helper_ = helper;
    team_ = team;
    round_.fetch_add(1);
    round_.notify_all();
  }

  void stop() {
    start(nullptr, nullptr);
    for (std::thread& worker : *workers_) worker.join();
  }

  void serve(int index) const {
    for (uint32_t seen = 0;; ++seen) {
      wait_for_change(round_, seen);
      if (helper_ == nullptr) return;
      helper_(team_, index);
      if (busy_.fetch_sub(1) == 1) busy_.notify_one();
    }
  }

  int count_;
  int64_t generation_ = platform::fork_count();
  mutable std::atomic_flag is_lent_;
  mutable Helper helper_ = nullptr;
  mutable void* team_ = nullptr;
  mutable std::atomic<uint32_t> round_{0};
  mutable std::atomic<uint32_t> busy_{0};
  std::unique_ptr<std::vector<std::thread>> workers_ = std::make_unique<std::vector<std::thread>>();
};

}  // namespace

void Threads::run_catching(int parts, Task task, const void* context) const {
  struct Guarded {
    Task task;
    const void* context;
    mutable std::atomic_flag failed;
    mutable std::exception_ptr error;
  };
  const Guarded guarded{task, context, {}, {}};
  const Task catching = [](const void* opaque, int part) {
    const auto& self = *static_cast<const Guarded*>(opaque);
    try {
      self.task(self.context, part);
    } catch (...) {
      if (!self.failed.test_and_set()) self.error = std::current_exception();
    }
  };
  dispatch(parts, catching, &guarded);
  if (guarded.error) std::rethrow_exception(guarded.error);
}

void ThreadPool::as_team(const std::function<void(const Threads&)>& body) const { body(Team(*this)); }

void ThreadPool::dispatch(int parts, Task task, const void* context) const {
  Team(*this).dispatch(parts, task, context);
}

std::unique_ptr<Threads> make_thread_pool(int count) {
  check(count >= 1, "got ", count, " threads, expected at least 1");
  return std::make_unique<OwnPool>(count);
}

const Threads& calling_thread() {
  static const Threads* const threads = make_thread_pool(1).release();
  return *threads;
}

int parts_for(double operations, int threads, int most_each) {
  constexpr double kLeastForAThread = 49152;  // a few microseconds, which is what a barrier costs
  constexpr double kLeastToSteal = 32 * kLeastForAThread;
  const double each = threads > 1 ? std::clamp<double>(operations / threads / kLeastToSteal, 1, most_each) : 1;
  return static_cast<int>(std::clamp<double>(operations / kLeastForAThread, 1, threads)) * static_cast<int>(each);
}

}  // namespace weft
