#include "devices/cpu/sweeps.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "devices/cpu/machine.h"

namespace weft::cpu {
namespace {

// It keeps planning linear in the graph's size.
constexpr size_t kLongestSweep = 12;

// The most equal shares of the loop, in the order that it runs, that each keep to that share of the buffer.
int64_t own_shares(const Loop& loop, const Place& place, int64_t buffer_elements) {
  Axis axis;
  for (size_t d = 0; d < loop.sizes.size(); ++d) append_run(axis, {loop.sizes[d], place.strides[d]});
  if (axis.empty() || axis[0].size * axis[0].stride != buffer_elements) return 1;
  int64_t last = place.offset;
  for (const Run& run : std::span(axis).subspan(1)) {
    if (run.stride < 0) return 1;
    last += (run.size - 1) * run.stride;
  }
  return last < axis[0].stride ? axis[0].size : 1;
}

// How the loops so far use one buffer.
struct Use {
  int64_t shares = 0;  // that all of them keep to
  int loops = 0;
  bool is_written = false;
};

class SweepFinder {
 public:
  SweepFinder(std::span<const Step> steps, const Buffers& buffers, std::span<const Pipeline> pipelines, int threads)
      : steps_(steps), buffers_(buffers), threads_(threads), users_(buffers.count()), can_join_(steps.size()) {
    for (size_t i = 0; i < steps.size(); ++i) {
      BufferUse use = steps[i].use();
      // Another input may share the memory of one that is written.
      const auto is_input = [&](BufferId buffer) { return buffers[buffer].role == BufferRole::Input; };
      can_join_[i] = !steps[i].call && !steps[i].constant && !steps[i].may_fail &&
                     std::ranges::none_of(use.writes, is_input) && !is_complex(steps[i].loop.value().body[0].dtype);
      for (const BufferId buffer : use.writes) use.read(buffer);
      for (const BufferId buffer : use.reads) ++users_[buffer];
    }
    for (const Pipeline& pipeline : pipelines) {
      std::fill_n(can_join_.begin() + static_cast<ptrdiff_t>(pipeline.first_step), pipeline.steps, false);
    }
  }

  std::vector<RowSweep> run() const {
    std::vector<RowSweep> sweeps;
    for (size_t first = 0; first < steps_.size();) {
      std::optional<RowSweep> sweep = can_join_[first] && is_large(steps_[first]) ? longest_from(first) : std::nullopt;
      first += sweep ? sweep->steps : 1;
      if (sweep) sweeps.push_back(std::move(*sweep));
    }
    return sweeps;
  }

 private:
  using Uses = std::map<BufferId, Use>;

  // A smaller loop leaves its tensors in the cache anyway.
  bool is_large(const Step& step) const {
    return 2 * element_count(step.loop.value().sizes) * int64_t{sizeof(float)} >= threads_ * cache_sizes().l2;
  }

  Uses uses_of(const Loop& loop) const {
    Uses uses;
    const auto add = [&](const Place& place, DType dtype, bool is_written) {
      Use& use = uses[place.buffer];
      const int64_t shares = own_shares(loop, place, buffers_[place.buffer].bytes / size_of(dtype));
      use = {std::gcd(use.shares, shares), 1, use.is_written || is_written};
    };
    for (const Instruction& load : loop.body) {
      if (load.kind == Instruction::Kind::Load) add(load.place, load.dtype, false);
    }
    for (const Store& store : loop.stores) add(store.place, loop.body[store.value].dtype, true);
    return uses;
  }

  // It ends with a large loop, and each loop after the first needs an earlier one.
  std::optional<RowSweep> longest_from(size_t first) const {
    std::optional<RowSweep> longest;
    Uses uses;
    std::vector<int64_t> totals_shares;
    int64_t rows = 0;
    for (size_t i = first; i < std::min(steps_.size(), first + kLongestSweep) && can_join_[i]; ++i) {
      const Loop loop = LoopSpace::for_loop(steps_[i].loop.value()).loop;
      const Uses own = uses_of(loop);
      const Store* const reduction = first_reduction(loop);
      totals_shares.push_back(reduction == nullptr ? 1 : own.at(reduction->place.buffer).shares);
      bool is_linked = false;
      for (const auto& [buffer, use] : own) {
        Use& all = uses[buffer];
        all = {std::gcd(all.shares, use.shares), all.loops + 1, all.is_written || use.is_written};
        if (!all.is_written || all.loops == 1) continue;
        is_linked = true;
        rows = std::gcd(rows, all.shares);
      }
      if (i == first) continue;
      if (!is_linked || rows == 1 || (rows % threads_ != 0 && rows < 8 * threads_)) break;
      if (!is_large(steps_[i])) continue;
      RowSweep sweep{first, i + 1 - first, rows};
      for (const int64_t shares : totals_shares) sweep.totals_by_row.push_back(shares % rows == 0);
      if (complete(sweep, uses)) longest = std::move(sweep);
    }
    return longest;
  }

  // False if a loop needs accumulators that are only written at the end.
  bool complete(RowSweep& sweep, const Uses& uses) const {
    const std::span<const Step> members = steps_.subspan(sweep.first_step, sweep.steps);
    std::vector<BufferId> late;
    for (size_t i = 0; i < members.size(); ++i) {
      for (const Store& store : members[i].loop.value().stores) {
        if (store.reduction && !sweep.totals_by_row[i]) late.push_back(store.place.buffer);
      }
    }
    if (std::ranges::any_of(late, [&](BufferId buffer) { return uses.at(buffer).loops > 1; })) return false;

    const auto is_by_row = [&](BufferId buffer) { return uses.at(buffer).shares % sweep.rows == 0; };
    const auto is_carried = [&](BufferId buffer) {
      const Use& use = uses.at(buffer);
      return use.is_written && use.loops > 1 && use.loops == users_[buffer] &&
             buffers_[buffer].role == BufferRole::Temporary;
    };
    int64_t row_bytes = 0;
    for (const auto& [buffer, use] : uses) {
      const int64_t bytes = buffers_[buffer].bytes / sweep.rows;
      if (is_by_row(buffer)) row_bytes += bytes;
      if (is_carried(buffer)) sweep.carried.push_back({buffer, bytes});
    }
    sweep.block_rows = std::clamp<int64_t>(cache_sizes().l2 / 4 / row_bytes, 1, sweep.rows);
    for (const Step& step : members) {
      if (!step.donation) continue;
      const auto [from, to] = *step.donation;
      if (!uses.at(from).is_written && is_by_row(from) && !is_carried(to)) sweep.donation = step.donation;
    }
    return true;
  }

  std::span<const Step> steps_;
  const Buffers& buffers_;
  int64_t threads_;
  std::vector<int> users_;  // how many steps touch each buffer
  std::vector<bool> can_join_;
};

}  // namespace

std::vector<RowSweep> find_sweeps(std::span<const Step> steps, const Buffers& buffers,
                                  std::span<const Pipeline> pipelines, int threads) {
  if (steps.size() < 2) return {};
  return SweepFinder(steps, buffers, pipelines, threads).run();
}

}  // namespace weft::cpu
