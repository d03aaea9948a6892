#include "devices/cpu/verify_regions.h"

#include <algorithm>
#include <map>

#include "passes/verify/accesses.h"
#include "passes/verify/invalid_plan.h"

namespace weft::cpu {
namespace {

class RegionVerifier {
 public:
  explicit RegionVerifier(const Schedule& schedule)
      : schedule_(schedule), steps_(schedule.steps), users_(schedule.buffers.count()), is_claimed_(steps_.size()) {
    for (size_t i = 0; i < steps_.size(); ++i) {
      const BufferUse& use = uses_.emplace_back(steps_[i].use());
      for (const auto* list : {&use.reads, &use.writes}) {
        for (const BufferId buffer : *list) users_[buffer].push_back(i);
      }
    }
  }

  // A turn runs a range of each loop's positions, and expects the same range of its buffers.
  void verify_pipeline(const Pipeline& pipeline) {
    for (size_t i = pipeline.first_step; i < pipeline.first_step + pipeline.steps; ++i) {
      claim(i);
      if (steps_[i].call) continue;
      const Loop loop = LoopSpace::for_loop(steps_[i].loop.value()).loop;
      for (const BufferAccess& access : accesses_of(loop)) {
        verify(
            access.kind == BufferAccess::Kind::Read || access.footprint.keeps_to_shares(element_count(loop.sizes), 1),
            "does not write buffer ", access.buffer, " in order");
      }
    }
  }

  void verify_bands(const BandChain& chain) {
    for (size_t stage = 0; stage < chain.steps.size(); ++stage) {
      const size_t member = chain.steps[stage];
      claim(member);
      if (member == chain.steps.back()) break;
      const size_t next = chain.steps[stage + 1];
      const BufferId carried = steps_[next].call.value().inputs[0].buffer;
      verify(uses_[member].writes == std::vector{carried}, "has a stage that writes more than the next one's input");
      expect_private(carried, [&](size_t user) { return user == member || user == next; });
      // The member runs in the place of the last.
      for (size_t later = member + 1; later <= chain.steps.back(); ++later) {
        const std::optional<Donation>& donation = steps_[later].donation;
        for (const BufferId buffer : uses_[member].reads) {
          verify(std::ranges::count(uses_[later].writes, buffer) == 0 && !(donation && donation->from == buffer),
                 "reads buffer ", buffer, ", which step ", later, " overwrites");
        }
      }
    }
  }

  void verify_sweep(const RowSweep& sweep) {
    const auto is_member = [&](size_t step) { return step - sweep.first_step < sweep.steps; };
    std::map<BufferId, int> loops_using;
    std::vector<BufferId> written;
    for (size_t i = sweep.first_step; is_member(i); ++i) {
      claim(i);
      BufferUse use = uses_[i];
      written.insert(written.end(), use.writes.begin(), use.writes.end());
      for (const BufferId buffer : use.writes) use.read(buffer);
      for (const BufferId buffer : use.reads) ++loops_using[buffer];
    }
    for (size_t i = sweep.first_step; is_member(i); ++i) {
      const Loop loop = LoopSpace::for_loop(steps_[i].loop.value()).loop;
      verify(element_count(loop.sizes) % sweep.rows == 0, "has a loop that does not split into ", sweep.rows, " rows");
      const bool totals_by_row = sweep.totals_by_row.at(i - sweep.first_step);
      for (const BufferAccess& access : accesses_of(loop)) {
        const BufferId buffer = access.buffer;
        const bool reduces = access.kind == BufferAccess::Kind::Reduce;
        const bool is_passed_on = loops_using[buffer] > 1 && std::ranges::count(written, buffer) > 0;
        const bool is_donated = sweep.donation && (buffer == sweep.donation->from || buffer == sweep.donation->to);
        if (!is_passed_on && !is_donated && !(reduces && totals_by_row)) continue;
        const int64_t row = schedule_.buffers[buffer].bytes / size_of(access.dtype) / sweep.rows;
        verify(access.footprint.keeps_to_shares(sweep.rows, row) && (!reduces || totals_by_row), "uses buffer ", buffer,
               " outside the rows that are running");
      }
    }
    for (const auto& [buffer, row_bytes] : sweep.carried) {
      expect_private(buffer, is_member);
      verify(row_bytes * sweep.rows == schedule_.buffers[buffer].bytes, "has rows of the wrong size in buffer ",
             buffer);
    }
  }

 private:
  void claim(size_t step) {
    verify(step < steps_.size() && !is_claimed_[step] && !steps_[step].constant, "cannot take step ", step);
    is_claimed_[step] = true;
  }

  // Each thread has a part of its own, and the whole never exists.
  template <class IsMember>
  void expect_private(BufferId buffer, const IsMember& is_member) const {
    verify(schedule_.buffers[buffer].role == BufferRole::Temporary && std::ranges::all_of(users_[buffer], is_member),
           "keeps buffer ", buffer, " to itself, but it is needed outside");
  }

  const Schedule& schedule_;
  const std::vector<Step>& steps_;
  std::vector<BufferUse> uses_;
  std::vector<std::vector<size_t>> users_;
  std::vector<bool> is_claimed_;
};

}  // namespace

void verify_regions(const Schedule& schedule, std::span<const BandChain> chains, std::span<const RowSweep> sweeps) {
  if (schedule.pipelines.empty() && chains.empty() && sweeps.empty()) return;
  RegionVerifier verifier(schedule);
  const auto from = [](const char* region, size_t step) { return [=] { return text(region, " from step ", step); }; };
  for (const Pipeline& pipeline : schedule.pipelines) {
    verify_at(from("the pipeline", pipeline.first_step), [&] { verifier.verify_pipeline(pipeline); });
  }
  for (const BandChain& chain : chains)
    verify_at(from("the bands", chain.steps[0]), [&] { verifier.verify_bands(chain); });
  for (const RowSweep& sweep : sweeps)
    verify_at(from("the sweep", sweep.first_step), [&] { verifier.verify_sweep(sweep); });
}

}  // namespace weft::cpu
