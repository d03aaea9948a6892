#include "passes/plan_memory.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/memory.h"
#include "passes/coverage.h"

namespace weft {
namespace {

constexpr size_t kNever = -1;

struct Span {
  size_t first = kNever;
  size_t last = kNever;
};

std::vector<Span> spans_of(std::span<const BufferUse> steps, const Buffers& buffers) {
  std::vector<Span> spans(buffers.count());
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const BufferId buffer : steps[i].reads) spans[buffer].last = i;
    for (const BufferId buffer : steps[i].writes) spans[buffer] = {std::min(spans[buffer].first, i), i};
  }
  return spans;
}

// Whether the loop reads `buffer` only at the element that `store` writes.
bool reads_only_at(const Loop& loop, BufferId buffer, const Store& store) {
  return std::ranges::all_of(loop.body, [&](const Instruction& load) {
    return load.place.buffer != buffer ||
           (load.place.offset == store.place.offset && load.place.strides == store.place.strides &&
            load.dtype == loop.body[store.value].dtype);
  });
}

}  // namespace

void choose_donations(std::vector<Step>& steps, const Buffers& buffers) {
  std::vector<BufferUse> uses;
  uses.reserve(steps.size());
  for (const Step& step : steps) uses.push_back(step.use());
  const std::vector<Span> spans = spans_of(uses, buffers);
  for (size_t i = 0; i < steps.size(); ++i) {
    Step& step = steps[i];
    if (step.call || !step.loop || step.constant) continue;
    for (const Store& store : step.loop->stores) {
      const BufferId to = store.place.buffer;
      for (const BufferId from : uses[i].reads) {
        if (!store.reduction && spans[to].first == i && spans[from].last == i && !buffers[from].constant &&
            buffers[from].role == BufferRole::Temporary && buffers[from].bytes == buffers[to].bytes &&
            reads_only_at(*step.loop, from, store)) {
          step.donation = {from, to};
          cover(Optimisation::Donation);
        }
      }
    }
  }
}

std::vector<Lifetimes> plan_lifetimes(std::span<const BufferUse> steps, const Buffers& buffers) {
  std::vector<Lifetimes> lifetimes(steps.size());
  const std::vector<Span> spans = spans_of(steps, buffers);
  for (BufferId buffer = 0; buffer < buffers.count(); ++buffer) {
    const auto [first, last] = spans[buffer];
    if (first != kNever && buffers[buffer].role != BufferRole::Input) lifetimes[first].begin.push_back(buffer);
    if (last != kNever && buffers[buffer].role != BufferRole::Output) lifetimes[last].end.push_back(buffer);
  }
  return lifetimes;
}

Workspace plan_workspace(const std::vector<Lifetimes>& lifetimes, const Buffers& buffers, int64_t largest) {
  Workspace workspace;
  Dims offsets(buffers.count());
  std::map<int64_t, Dims> free_by_size;
  const auto is_inside = [&](BufferId id) {
    return buffers[id].role == BufferRole::Temporary && !buffers[id].constant && buffers[id].bytes <= largest;
  };
  const auto size_of = [&](BufferId id) { return round_up(std::max<int64_t>(buffers[id].bytes, 1), kAlignment); };
  for (const auto& [begin, end] : lifetimes) {
    Lifetimes& others = workspace.others.emplace_back();
    for (const BufferId id : begin) {
      if (!is_inside(id)) {
        others.begin.push_back(id);
        continue;
      }
      Dims& free = free_by_size[size_of(id)];
      if (free.empty()) free.push_back(std::exchange(workspace.bytes, workspace.bytes + size_of(id)));
      workspace.offsets.emplace_back(id, offsets[id] = free.back());
      free.pop_back();
    }
    for (const BufferId id : end)
      is_inside(id) ? free_by_size[size_of(id)].push_back(offsets[id]) : others.end.push_back(id);
  }
  return workspace;
}

}  // namespace weft
