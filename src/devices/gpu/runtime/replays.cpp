#include "devices/gpu/runtime/replays.h"

#include <algorithm>
#include <string_view>

namespace weft::gpu {
namespace {

// Layers that share a plan each bring their own addresses.
constexpr int64_t kMostRecordings = 32;
constexpr size_t kMissesKept = 128;
constexpr int64_t kMissesToRecord = 3;
// CapturedWork costs as much as many runs do, so after the first few each must be earned.
constexpr int64_t kHitsPerAttempt = 32;
constexpr int64_t kMostTasksHeld = 16384;

}  // namespace

bool Replays::replay(std::vector<uint64_t> key, const std::function<void()>& work) {
  const std::lock_guard lock(mutex_);
  if (const auto known = std::ranges::find(recordings_, key, &Recorded::key); known != recordings_.end()) {
    std::rotate(known, known + 1, recordings_.end());
    ++hits_;
  } else {
    if (!keeps_coming(key) || attempts_ >= kMostRecordings + hits_ / kHitsPerAttempt || !make_room()) return false;
    ++attempts_;
    std::unique_ptr<CapturedWork> recording = driver_.record(work);
    if (!recording) return false;
    recordings_.push_back({std::move(key), std::move(recording)});
    counts_.tasks_held += tasks_;
  }
  if (!recordings_.back().recording->replay()) return false;
  ++counts_.replays;
  return true;
}

bool Replays::keeps_coming(const std::vector<uint64_t>& key) {
  const std::string_view bytes(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(uint64_t));
  if (misses_.size() == kMissesKept) misses_.pop_front();
  misses_.push_back(std::hash<std::string_view>{}(bytes));
  return std::ranges::count(misses_, misses_.back()) >= kMissesToRecord;
}

bool Replays::make_room() {
  if (std::ssize(recordings_) < kMostRecordings && counts_.tasks_held + tasks_ <= kMostTasksHeld) return true;
  if (recordings_.empty()) return false;
  recordings_.erase(recordings_.begin());
  counts_.tasks_held -= tasks_;
  return true;
}

}  // namespace weft::gpu
