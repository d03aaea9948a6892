#include "devices/cpu/regions/legality.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "devices/cpu/loops/space.h"
#include "devices/cpu/regions/slicing.h"
#include "devices/cpu/regions/tiles.h"
#include "passes/verify/accesses.h"
#include "passes/verify/invalid_plan.h"

namespace weft::cpu {
namespace {

bool is_dense_channels_last(const Operand& image) {
  return image.access == Access::of(Layout::dense(image.access.sizes(), {0, 2, 3, 4, 1}));
}

bool have_in_common(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

}  // namespace

Legality::Legality(const Schedule& schedule)
    : schedule_(schedule), users_(schedule.buffers.count()), stages_(schedule.steps.size()) {
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    BufferUse all = uses_.emplace_back(schedule.steps[i].use());
    for (const BufferId buffer : all.writes) all.read(buffer);
    for (const BufferId buffer : all.reads) users_[buffer].push_back(i);
  }
}

const Legality::Stage& Legality::stage(size_t step) const {
  std::optional<Stage>& known = stages_[step];
  return known ? *known : known.emplace(examine(step));
}

Legality::Stage Legality::examine(size_t index) const {
  const Step& step = schedule_.steps[index];
  const Buffers& buffers = schedule_.buffers;
  // Another input may share the memory of one that is written.
  const auto is_input = [&](BufferId buffer) { return buffers[buffer].role == BufferRole::Input; };
  if (step.constant || step.may_fail || std::ranges::any_of(uses_[index].writes, is_input) ||
      (step.call && role_of(*step.call, 0) == Role::Weight)) {
    return {};
  }
  Stage found{step.call ? extent(step.call->inputs[0], 0) : element_count(step.loop.value().sizes)};
  const auto elements_in = [&](BufferId buffer) { return buffers[buffer].bytes / size_of(buffers[buffer].dtype); };
  for (size_t i = 0; step.call && i < step.call->inputs.size() + step.call->outputs.size(); ++i) {
    const bool writes = i >= step.call->inputs.size();
    const Operand& operand = writes ? step.call->outputs[i - step.call->inputs.size()] : step.call->inputs[i];
    if (operand.buffer == kNoBuffer) continue;
    const bool is_image = role_of(*step.call, i) != Role::Weight;
    const bool is_whole = bytes_of(operand) == buffers[operand.buffer].bytes;
    // The tasks' gradients of a weight are added up as plain memory.
    if (writes && !is_image && (!is_whole || operand.access.offset != 0)) return {};
    found.touches.push_back({operand.buffer, writes,
                             is_image ? Footprint(operand.access).slices_of(elements_in(operand.buffer)) : 1,
                             !writes && is_image && is_whole && is_dense_channels_last(operand)});
  }
  if (!step.loop) return found;
  // In the order in which it runs.
  const Loop loop = step.call ? LoopSpace::for_epilogue(*step.loop, result_shape(*step.call), false).loop
                              : LoopSpace::for_loop(*step.loop).loop;
  for (const BufferAccess& access : accesses_of(loop)) {
    const int64_t elements = elements_in(access.buffer);
    // An epilogue's reductions are stored only once the region has run.
    const bool is_late = step.call && access.kind == BufferAccess::Kind::Reduce;
    const int64_t slices = is_late ? 1 : access.footprint.slices_of(elements);
    const bool fills_in_order = access.kind == BufferAccess::Kind::Write && slices == elements;
    found.touches.push_back({access.buffer, access.kind != BufferAccess::Kind::Read, slices, fills_in_order});
  }
  return found;
}

bool Legality::can_run_last(std::span<const size_t> steps) const {
  BufferUse moved;
  auto member = steps.begin();
  for (size_t i = steps.front(); i < steps.back(); ++i) {
    const auto& [reads, writes] = uses_[i];
    if (i == *member) {
      for (const BufferId buffer : reads) moved.read(buffer);
      for (const BufferId buffer : writes) moved.write(buffer);
      ++member;
    } else if (have_in_common(reads, moved.writes) || have_in_common(writes, moved.writes) ||
               have_in_common(writes, moved.reads)) {
      return false;
    }
  }
  return true;
}

std::optional<Limits> Legality::limits(std::span<const size_t> steps) const {
  if (std::ranges::any_of(steps, [&](size_t step) { return stage(step).slices == 0; }) || !can_run_last(steps)) {
    return std::nullopt;
  }
  struct Sharing {
    size_t users = 0;
    size_t writers = 0;
  };
  std::map<BufferId, Sharing> sharing;
  for (const size_t step : steps) {
    const auto& [reads, writes] = uses_[step];
    for (const BufferId buffer : reads) sharing[buffer].users += std::ranges::count(writes, buffer) == 0 ? 1 : 0;
    for (const BufferId buffer : writes) sharing[buffer] = {sharing[buffer].users + 1, sharing[buffer].writers + 1};
  }
  const auto is_passed = [&](BufferId buffer) { return sharing[buffer].writers > 0 && sharing[buffer].users > 1; };

  Limits limits{0, true};
  for (const auto& [buffer, shared] : sharing) {
    if (!is_passed(buffer)) continue;
    const bool is_local =
        schedule_.buffers[buffer].role == BufferRole::Temporary && shared.users == users_[buffer].size();
    if (is_local) limits.local_buffers.push_back(buffer);
    limits.allows_halos &= is_local && shared.writers == 1;
  }
  for (const size_t step : steps) {
    limits.slices = std::gcd(limits.slices, stage(step).slices);
    for (const Touch& touch : stage(step).touches) {
      if (!is_passed(touch.buffer)) continue;
      limits.slices = std::gcd(limits.slices, touch.slices);
      limits.allows_halos &= touch.by_rows;
    }
  }
  for (const size_t step : steps) {
    const std::optional<KernelCall>& call = schedule_.steps[step].call;
    const auto passed = std::ranges::count_if(uses_[step].writes, is_passed);
    limits.allows_halos &= (passed == std::ssize(uses_[step].writes) || (passed == 0 && call)) &&
                           (!call || (is_flat_convolution(*call) && stage(step).slices == limits.slices));
  }
  return limits;
}

bool Legality::allows(const Region& region, const Donation& donation) const {
  const auto spoils = [&](const Touch& touch) {
    return (touch.buffer == donation.from && touch.writes) ||
           ((touch.buffer == donation.from || touch.buffer == donation.to) && touch.slices % region.tiling.slices != 0);
  };
  return !region.tiling.has_halos() && std::ranges::count(region.local_buffers, donation.to) == 0 &&
         std::ranges::none_of(region.steps,
                              [&](size_t step) { return std::ranges::any_of(stage(step).touches, spoils); });
}

void Legality::verify(const Region& region) const {
  const Tiling& tiling = region.tiling;
  const std::optional<Limits> found = limits(region.steps);
  weft::verify(found && region.steps.back() - region.steps.front() + 1 == region.steps.size(),
               "has steps that cannot run together");
  const Limits& most = found.value();
  weft::verify(most.slices % tiling.slices == 0 && tiling.slices * tiling.height > 1, "has ", tiling.slices,
               " slices, but its stages keep to only ", most.slices);
  weft::verify(region.local_buffers == most.local_buffers, "keeps a buffer to itself that is needed outside");
  const auto is_kernel = [&](size_t step) { return schedule_.steps[step].call.has_value(); };
  weft::verify(tiling.has_halos()
                   ? most.allows_halos && most.slices == tiling.slices && TileWalker(schedule_, region).can_launch()
                   : tiling.tile == 1 || std::ranges::none_of(region.steps, is_kernel),
               "has tiles that its kernels cannot take");
  for (const size_t step : region.steps) {
    const std::optional<Donation>& donation = schedule_.steps[step].donation;
    weft::verify(!donation || allows(region, *donation), "writes over memory that another tile uses");
  }
}

void settle_regions(Schedule& schedule, std::span<const Region> regions) {
  if (regions.empty()) return;
  const Legality legality(schedule);
  for (const Region& region : regions) {
    // A task takes over one buffer at most.
    bool has_one = false;
    for (auto step = region.steps.rbegin(); step != region.steps.rend(); ++step) {
      std::optional<Donation>& donation = schedule.steps[*step].donation;
      if (donation && (has_one || !legality.allows(region, *donation))) donation.reset();
      has_one = has_one || donation;
    }
    verify_at([&] { return to_text(region); }, [&] { legality.verify(region); });
  }
}

}  // namespace weft::cpu
