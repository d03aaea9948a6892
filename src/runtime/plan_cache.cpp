#include "runtime/plan_cache.h"

#include <algorithm>

#include "core/platform.h"
#include "runtime/build_plan.h"
#include "runtime/device.h"
#include "runtime/settings.h"

namespace weft {
namespace {

// A plan's many small blocks would settle between the caller's tensors from malloc. If those grow from call to call, as
// a key-value cache does, none would fit in the room that an earlier one left. A thread is too dear for a single op.
bool is_built_apart(const PlanKey& key) {
  constexpr size_t kFewNodes = 32;
  const Graph& graph = *key.graph();
  return key.device().is_host() &&
         (graph.nodes().size() > kFewNodes || std::ranges::any_of(graph.outputs(), &GraphOutput::caller_allocates));
}

}  // namespace

PlanCache& PlanCache::shared() {
  static PlanCache* const cache = [] {
    const int64_t capacity = megabytes_setting("WEFT_PLAN_CACHE_MB", 256);
    auto* made = new PlanCache(capacity);  // never destroyed: other threads may outlive main
    platform::lock_across_forks([] { shared().mutex_.lock(); }, [] { shared().mutex_.unlock(); });
    return made;
  }();
  return *cache;
}

std::shared_ptr<const Plan> PlanCache::find_or_build(PlanKey key) {  // NOLINT(performance-unnecessary-value-param)
  std::unique_lock lock(mutex_);
  if (std::shared_ptr<const Plan> plan = find(key)) {
    ++counts_.hits;
    return plan;
  }
  lock.unlock();  // planning takes milliseconds, and should not hold up hits
  const auto build_and_keep = [&]() -> std::shared_ptr<const Plan> {
    std::shared_ptr<const Plan> plan = build_plan(key);
    const std::scoped_lock relocked(mutex_);
    ++counts_.built;
    if (std::shared_ptr<const Plan> rival = find(key)) return rival;
    Entry entry{key, plan};  // a copy, so that the key lies where the plan does
    if (entry.bytes() > capacity_) return plan;
    evict_down_to(capacity_ - entry.bytes());
    counts_.bytes += entry.bytes();
    entries_.push_front(std::move(entry));
    by_hash_.emplace(entries_.front().key.hash() & hash_mask_, entries_.begin());
    return plan;
  };
  if (!is_built_apart(key)) return build_and_keep();
  std::shared_ptr<const Plan> plan;
  platform::run_in_another_arena([&] { plan = build_and_keep(); });
  return plan;
}

std::shared_ptr<const Plan> PlanCache::find(const PlanKey& key) {
  for (auto [slot, end] = by_hash_.equal_range(key.hash() & hash_mask_); slot != end; ++slot) {
    if (slot->second->key == key) {
      entries_.splice(entries_.begin(), entries_, slot->second);
      return slot->second->plan;
    }
  }
  return nullptr;
}

void PlanCache::evict_down_to(int64_t bytes) {
  while (counts_.bytes > bytes) {
    const auto oldest = std::prev(entries_.end());
    auto slot = by_hash_.equal_range(oldest->key.hash() & hash_mask_).first;
    while (slot->second != oldest) ++slot;
    by_hash_.erase(slot);
    counts_.bytes -= oldest->bytes();
    ++counts_.evicted;
    entries_.erase(oldest);
  }
}

void PlanCache::clear() {
  const std::scoped_lock lock(mutex_);
  evict_down_to(0);
}

void PlanCache::set_hash_mask(uint64_t mask) {
  const std::scoped_lock lock(mutex_);
  evict_down_to(0);
  hash_mask_ = mask;
}

PlanCache::Counts PlanCache::counts() const {
  const std::scoped_lock lock(mutex_);
  return counts_;
}

void PlanCache::reset_counts() {
  const std::scoped_lock lock(mutex_);
  counts_ = {.bytes = counts_.bytes};
}

}  // namespace weft
