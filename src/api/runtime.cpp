#include <mutex>

#include "api/trace.h"
#include "core/platform.h"
#include "core/random.h"
#include "devices/devices.h"
#include "devices/offered.h"

namespace weft::v1 {
namespace {

struct Process {
  std::mutex mutex;
  std::shared_ptr<const Threads> threads;
  uint64_t seed = 0;
  int64_t draws = 0;
};

// Never destroyed: other threads may outlive main.
Process& process() {
  static auto* const state = new Process;
  return *state;
}

}  // namespace

std::shared_ptr<const Threads> detail::current_threads() {
  const std::scoped_lock lock(process().mutex);
  if (process().threads == nullptr) process().threads = make_thread_pool(platform::usable_cores());
  return process().threads;
}

uint64_t detail::next_seed() {
  const std::scoped_lock lock(process().mutex);
  return stream_key(process().seed, process().draws++);
}

Device::Device() : engine_(&cpu_device()) {}

std::vector<Device> Device::offered() {
  std::vector<Device> devices;
  for (const weft::Device* device : offered_devices()) devices.push_back(Device(device));
  return devices;
}

std::string Device::name() const { return detail::Internals::engine(*this).name(); }

std::string Device::description() const { return detail::Internals::engine(*this).description(); }

void Device::synchronize() const { detail::Internals::engine(*this).synchronize(); }

int thread_count() { return detail::current_threads()->count(); }

void set_thread_count(int count) {
  constexpr int kMostThreads = 1024;
  check(count >= 1 && count <= kMostThreads, "set_thread_count: got ", count, ", expected 1 to ", kMostThreads);
  std::shared_ptr<const Threads> threads = make_thread_pool(count);
  const std::scoped_lock lock(process().mutex);
  process().threads.swap(threads);
}

void manual_seed(uint64_t seed) {
  check(detail::Trace::current() == nullptr, "manual_seed: called inside a traced function, expected it outside");
  const std::scoped_lock lock(process().mutex);
  process().seed = seed;
  process().draws = 0;
}

std::map<std::string, int64_t> stats() { return weft::stats(); }

void reset_stats() { weft::reset_stats(); }

void empty_cache() { empty_all_caches(); }

}  // namespace weft::v1
