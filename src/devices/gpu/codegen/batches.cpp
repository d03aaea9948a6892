#include "devices/gpu/codegen/batches.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "devices/gpu/codegen/draft.h"
#include "passes/coverage.h"

namespace weft::gpu {
namespace {

// How much memory a batch may take early or keep late. It also leaves out the loops that are long beside a launch.
constexpr int64_t kMostBytesHeld = int64_t{64} << 20;

bool can_be_batched(const PendingTask& pending) {
  return !pending.route && !pending.may_fail && pending.refusal.empty() && pending.launches.size() == 1 &&
         !pending.launches[0].reports_faults;
}

class Batcher {
 public:
  Batcher(const Buffers& buffers, const Target& target) : buffers_(buffers), target_(target) {}

  void add(PendingTask next) {
    if (!can_be_batched(next)) {
      order_.append(std::move(next));
      return;
    }
    const auto [found, is_new] = open_.try_emplace({next.task.constant, next.launches[0].source});
    Batch& batch = found->second;
    if (!is_new && joins(batch, next)) return;
    if (!is_new) close(batch);
    const int64_t bytes = bytes_of(next.task.use.writes, BufferRole::Input);
    batch = {order_.append(std::move(next)), bytes};
  }

  std::vector<PendingTask> finish() && {
    for (const auto& [text, batch] : open_) close(batch);
    return std::move(order_).finish();
  }

 private:
  struct Batch {
    int64_t place;
    int64_t bytes_written;
  };

  // Memory in this role is held for the whole run anyway.
  int64_t bytes_of(const std::vector<BufferId>& ids, BufferRole left_out) const {
    return std::transform_reduce(ids.begin(), ids.end(), int64_t{0}, std::plus{},
                                 [&](BufferId id) { return buffers_[id].role == left_out ? 0 : buffers_[id].bytes; });
  }

  bool joins(Batch& batch, PendingTask& next) {
    const PendingTask& members = order_[batch.place];
    const Launch& launch = next.launches[0];
    const int64_t most =
        std::min(largest_batch(*launch.draft, target_), largest_batch(*members.launches[0].draft, target_));
    const int64_t written = batch.bytes_written + bytes_of(next.task.use.writes, BufferRole::Input);
    if (std::ssize(members.launches) >= most || written > kMostBytesHeld) return false;
    // It goes back to the batch if it can. Otherwise the batch waits for it, and keeps its inputs that long.
    if (order_.last_before(next.task.use) >= batch.place) {
      if (!order_.can_move_to_end(batch.place) || conflict(members.task.use, next.task.use) ||
          bytes_of(members.task.use.reads, BufferRole::Output) > kMostBytesHeld) {
        return false;
      }
      batch.place = order_.move_to_end(batch.place);
    }
    PendingTask& grown = order_[batch.place];
    grown.absorb(next.task);
    grown.task.donation.reset();
    grown.launches.push_back(std::move(next.launches[0]));
    order_.note_use(batch.place);
    batch.bytes_written = written;
    return true;
  }

  static bool conflict(const BufferUse& a, const BufferUse& b) {
    const auto meet = [](const auto& x, const auto& y) { return std::ranges::find_first_of(x, y) != x.end(); };
    return meet(a.writes, b.writes) || meet(a.writes, b.reads) || meet(a.reads, b.writes);
  }

  void close(const Batch& batch) {
    PendingTask& members = order_[batch.place];
    if (members.launches.size() == 1) return;
    std::vector<const Draft*> drafts;
    drafts.reserve(members.launches.size());
    for (const Launch& launch : members.launches) drafts.push_back(launch.draft.get());
    members.kernel_names.back() += fill(", for $0 steps", {std::ssize(drafts)});
    members.launches = {launch_of(drafts, target_)};
    cover(Optimisation::Batches);
  }

  const Buffers& buffers_;
  const Target& target_;
  TaskOrder order_;
  std::map<std::pair<bool, std::string>, Batch> open_;
};

}  // namespace

std::vector<PendingTask> batch_launches(std::vector<PendingTask> tasks, const Buffers& buffers, const Target& target) {
  Batcher batcher(buffers, target);
  for (PendingTask& pending : tasks) batcher.add(std::move(pending));
  return std::move(batcher).finish();
}

}  // namespace weft::gpu
