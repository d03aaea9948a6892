#include "passes/fuse.h"

#include <algorithm>
#include <memory>

#include "passes/coverage.h"

namespace weft {
namespace {

// How many steps back a loop looks for a partner. It keeps planning linear in the graph's size.
constexpr size_t kWindow = 96;
constexpr size_t kLongestBody = 96;
// In an epilogue each thread holds all of a reduction's outputs, so they must be few beside its inputs.
constexpr int64_t kLeastEpilogueReduction = 16;
// Merging smaller loops gains too little to be worth parting other steps from their neighbours.
constexpr int64_t kLeastToDelayFor = 16384;

bool overlap(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

bool fits_epilogue(const Loop& loop) {
  return std::ranges::all_of(loop.stores, [&](const Store& store) {
    int64_t reduced = 1;
    for (size_t d = 0; d < loop.sizes.size(); ++d) reduced *= store.place.strides[d] == 0 ? loop.sizes[d] : 1;
    return !store.reduction || reduced >= kLeastEpilogueReduction;
  });
}

class Fuser {
 public:
  Fuser(const std::vector<bool>& kept_apart, bool merges) : kept_apart_(kept_apart), merges_(merges) {}

  void add(Step step) {
    auto entry = std::make_unique<Entry>(Entry{step.use(), std::move(step)});
    if (merges_ && !entry->step.call) {
      for (const bool wants_producer : {true, false}) {
        for (size_t i = order_.size(); i-- > order_.size() - std::min(order_.size(), kWindow);) {
          const BufferUse& use = order_[i]->use;
          if (!overlap(wants_producer ? use.writes : use.reads, entry->use.reads)) continue;
          if (!wants_producer && (stays_apart(*entry) || stays_apart(*order_[i]))) continue;
          if (merge_into(i, *entry)) return;
        }
      }
    }
    order_.push_back(std::move(entry));
  }

  void move_to(std::vector<Step>& steps) {
    for (const auto& entry : order_) steps.push_back(std::move(entry->step));
  }

 private:
  struct Entry {
    BufferUse use;
    Step step;

    // No step writes a buffer after another has read it, so these are all the dependencies.
    bool follows(const std::vector<BufferId>& written) const {
      return overlap(use.reads, written) || overlap(use.writes, written);
    }
  };

  bool stays_apart(const Entry& entry) const {
    return !entry.step.call &&
           std::ranges::all_of(entry.use.writes, [&](BufferId buffer) { return kept_apart_[buffer]; });
  }

  bool merge_into(size_t index, const Entry& entry) {
    Entry& host = *order_[index];
    if (!host.step.loop || !entry.step.loop || overlap(host.use.writes, entry.use.writes) ||
        element_count(host.step.loop->sizes) != element_count(entry.step.loop->sizes)) {
      return false;
    }
    // The steps between them go before the merged step if they can, and the others after it.
    std::vector<BufferId> delayed_writes = host.use.writes;
    std::vector<const Entry*> delayed;
    size_t last_needed = index;
    for (size_t i = index + 1; i < order_.size(); ++i) {
      const Entry& between = *order_[i];
      const bool needed = entry.follows(between.use.writes);
      if (needed) last_needed = i;
      if (!between.follows(delayed_writes)) continue;
      if (needed || element_count(entry.step.loop->sizes) < kLeastToDelayFor) return false;
      delayed.push_back(&between);
      delayed_writes.insert(delayed_writes.end(), between.use.writes.begin(), between.use.writes.end());
    }
    std::optional<Loop> loop = merged(*host.step.loop, *entry.step.loop);
    if (!loop || loop->body.size() > kLongestBody || (host.step.call && !fits_epilogue(*loop))) return false;

    cover(Optimisation::Fuse);
    host.step.loop = std::move(loop);
    host.use = host.step.use();
    std::ranges::copy(entry.step.for_layout, std::back_inserter(host.step.for_layout));
    for (const int node : entry.step.graph_nodes) host.step.add_graph_node(node);
    if (entry.step.may_fail) host.step.add_failing_op(entry.step.origin);
    delayed.push_back(&host);
    const auto at = [&](size_t i) { return order_.begin() + static_cast<std::ptrdiff_t>(i); };
    std::stable_partition(at(index), at(last_needed + 1),
                          [&](const auto& other) { return std::ranges::count(delayed, other.get()) == 0; });
    return true;
  }

  const std::vector<bool>& kept_apart_;
  bool merges_;
  std::vector<std::unique_ptr<Entry>> order_;
};

void remove_unread_stores(std::vector<Step>& steps, const Buffers& buffers) {
  std::vector<bool> read(buffers.count());
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    if (std::optional<Loop>& loop = step->loop) {
      std::erase_if(loop->stores, [&](const Store& store) {
        return buffers[store.place.buffer].role == BufferRole::Temporary && !read[store.place.buffer];
      });
      simplify(*loop);
      if (loop->stores.empty()) continue;
    }
    for (const BufferId buffer : step->use().reads) read[buffer] = true;
  }
  std::erase_if(steps, [](const Step& step) { return step.loop && step.loop->stores.empty(); });
}

}  // namespace

std::vector<Step> fuse(std::vector<Step> steps, const Buffers& buffers, const std::vector<bool>& kept_apart,
                       bool merges) {
  Fuser constant(kept_apart, merges);
  Fuser varying(kept_apart, merges);
  for (Step& step : steps) (step.constant ? constant : varying).add(std::move(step));
  steps.clear();
  constant.move_to(steps);
  varying.move_to(steps);
  remove_unread_stores(steps, buffers);
  return steps;
}

}  // namespace weft
