#include "runtime/plan_cache.h"

#include <pthread.h>

#include "runtime/build_plan.h"
#include "runtime/settings.h"

namespace weft {

PlanCache& PlanCache::shared() {
  static PlanCache* const cache = [] {
    const int64_t capacity = megabytes_setting("WEFT_PLAN_CACHE_MB", 256);
    auto* made = new PlanCache(capacity);  // never destroyed: other threads may outlive main
    // A child forked while another thread looks up a plan must not inherit a held lock.
    const auto unlock = [] { shared().mutex_.unlock(); };
    pthread_atfork([] { shared().mutex_.lock(); }, unlock, unlock);
    return made;
  }();
  return *cache;
}

std::shared_ptr<const Plan> PlanCache::find_or_build(PlanKey key) {
  std::unique_lock lock(mutex_);
  if (std::shared_ptr<const Plan> plan = find(key)) {
    ++counts_.hits;
    return plan;
  }
  lock.unlock();  // planning takes milliseconds, and should not hold up hits
  std::shared_ptr<const Plan> plan = build_plan(key);
  lock.lock();
  ++counts_.built;
  if (std::shared_ptr<const Plan> rival = find(key)) return rival;
  Entry entry{std::move(key), plan};
  if (entry.bytes() > capacity_) return plan;
  evict_down_to(capacity_ - entry.bytes());
  counts_.bytes += entry.bytes();
  entries_.push_front(std::move(entry));
  by_hash_.emplace(entries_.front().key.hash() & hash_mask_, entries_.begin());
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
