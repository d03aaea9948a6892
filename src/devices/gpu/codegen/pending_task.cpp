#include "devices/gpu/codegen/pending_task.h"

#include <algorithm>
#include <utility>

namespace weft::gpu {

void PendingTask::take(StepCode& code) {
  std::ranges::move(code.launches, std::back_inserter(launches));
  std::ranges::move(code.kernel_names, std::back_inserter(kernel_names));
  for (const BufferId buffer : code.scratch_buffers) task.use.write(buffer);
  if (!code.last_reduction) return;
  rows.emplace(std::move(code.last_reduction->loop));
  sums = code.last_reduction->result;
}

void PendingTask::absorb(const Task& other) {
  for (const BufferId buffer : other.use.reads) {
    if (std::ranges::count(task.use.writes, buffer) == 0) task.use.read(buffer);
  }
  for (const BufferId buffer : other.use.writes) task.use.write(buffer);
  task.flops += other.flops;
  task.bytes_moved += other.bytes_moved;
  task.layout_copies += other.layout_copies;
  std::vector<int> nodes;
  std::ranges::set_union(task.graph_nodes, other.graph_nodes, std::back_inserter(nodes));
  task.graph_nodes = std::move(nodes);
}

int64_t TaskOrder::append(PendingTask pending) {
  places_.emplace_back(std::move(pending));
  note_use(end() - 1);
  return end() - 1;
}

int64_t TaskOrder::last_before(const BufferUse& use) const {
  int64_t place = -1;
  for (const BufferId buffer : use.reads) place = std::max(place, find(buffer).written);
  for (const BufferId buffer : use.writes) place = std::max({place, find(buffer).written, find(buffer).read});
  return place;
}

int64_t TaskOrder::move_to_end(int64_t place) { return append(std::exchange(places_[place], std::nullopt).value()); }

void TaskOrder::note_use(int64_t place) {
  const auto note = [&](const std::vector<BufferId>& buffers, int64_t Last::*which) {
    for (const BufferId buffer : buffers) {
      if (buffer >= std::ssize(last_)) last_.resize(buffer + 1);
      last_[buffer].*which = std::max(last_[buffer].*which, place);
    }
  };
  note((*this)[place].task.use.reads, &Last::read);
  note((*this)[place].task.use.writes, &Last::written);
}

std::vector<PendingTask> TaskOrder::finish() && {
  std::vector<PendingTask> tasks;
  for (int64_t place = 0; place < end(); ++place) {
    std::optional<PendingTask>& pending = places_[place];
    if (!pending) continue;
    std::optional<Donation>& donation = pending->task.donation;
    if (donation && (find(donation->from).read > place || find(donation->from).written >= place)) donation.reset();
    tasks.push_back(std::move(*pending));
  }
  return tasks;
}

}  // namespace weft::gpu
