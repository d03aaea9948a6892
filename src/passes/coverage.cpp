#include "passes/coverage.h"

#include <atomic>
#include <mutex>

#include "core/error.h"

namespace weft {
namespace {

struct Coverage {
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
};

std::atomic<Coverage*> started_coverage = nullptr;

}  // namespace

void cover(std::string_view kind, std::string_view name) {
  Coverage* const all = started_coverage.load(std::memory_order_acquire);
  if (all == nullptr) return;
  const std::scoped_lock lock(all->mutex);
  ++all->counts[text(kind, ": ", name)];
}

void start_coverage() {
  static auto* const all = new Coverage;  // never destroyed: other threads may outlive main
  const std::scoped_lock lock(all->mutex);
  all->counts.clear();
  started_coverage = all;
}

std::map<std::string, int64_t> coverage() {
  Coverage* const all = started_coverage;
  if (all == nullptr) return {};
  const std::scoped_lock lock(all->mutex);
  return all->counts;
}

}  // namespace weft
