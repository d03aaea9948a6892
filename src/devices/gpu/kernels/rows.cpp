#include "devices/gpu/kernels/rows.h"

#include <algorithm>

#include "devices/gpu/kernels/loop_body.h"
#include "devices/gpu/kernels/vector_loop.h"

namespace weft::gpu {
namespace {

// More would take long to compile, and hold too many registers.
constexpr size_t kMostStages = 12;
constexpr int64_t kMostInstructions = 256;

// A load or store, by line and position. Two that are equal touch each element from the same thread.
struct Touch {
  BufferId buffer;
  DType dtype;
  int64_t offset;
  Axis by_line;
  Axis by_position;

  bool is_line_value() const { return by_position.empty(); }
  bool operator==(const Touch&) const = default;
};

bool repeats(const Run& run) { return run.stride == 0; }

Touch touch_of(const Rows::Stage& stage, const Place& place, DType dtype) {
  Touch touch{place.buffer, dtype, place.offset};
  for (int64_t d = 0; d < std::ssize(place.strides); ++d) {
    append_run(d < stage.kept_rank ? touch.by_line : touch.by_position, {stage.loop.sizes[d], place.strides[d]});
  }
  if (std::ranges::all_of(touch.by_position, repeats)) touch.by_position.clear();
  return touch;
}

struct Touches {
  explicit Touches(std::span<const Rows::Stage> stages) {
    for (const Rows::Stage& stage : stages) {
      for (const Instruction& load : stage.loop.body) {
        if (load.kind == Instruction::Kind::Load) loads.push_back(touch_of(stage, load.place, load.dtype));
      }
      for (const Store& store : stage.loop.stores) {
        stores.push_back(touch_of(stage, store.place, stage.loop.body[store.value].dtype));
      }
    }
  }

  std::vector<Touch> loads;
  std::vector<Touch> stores;
};

bool has_buffer(const std::vector<Touch>& touches, BufferId buffer) {
  return std::ranges::count(touches, buffer, &Touch::buffer) > 0;
}

// Whether those in the same buffer are all equal to it.
bool agrees(const Touch& touch, const std::vector<Touch>& others) {
  return std::ranges::all_of(others,
                             [&](const Touch& other) { return other.buffer != touch.buffer || other == touch; });
}

bool updates_in_place(const Rows::Stage& stage) {
  const Touches own({&stage, 1});
  return std::ranges::any_of(own.stores, [&](const Touch& store) { return has_buffer(own.loads, store.buffer); });
}

// The axes along which `place` moves, in the order in which `axis` goes through the same memory.
Dims axes_in_order_of(const Axis& axis, const Place& place) {
  Dims order = axes_by_stride(place.strides);
  std::erase_if(order, [&](int64_t d) { return place.strides[d] == 0; });
  std::ranges::stable_sort(order, {}, [&](int64_t d) {
    const int64_t stride = std::abs(place.strides[d]);
    return std::ranges::find_if(axis, [&](const Run& run) {
      return stride >= std::abs(run.stride) && stride < run.size * std::abs(run.stride);
    });
  });
  return order;
}

}  // namespace

Rows::Rows(Loop first) {
  const Dims order = memory_order(first);
  const Dims output_strides = find_reduction(first)->place.strides;
  std::vector<Dims> groups(2);
  for (const int64_t d : order) groups[output_strides[d] == 0 ? 1 : 0].push_back(d);
  runs_inward_ = order.empty() || output_strides[order.back()] == 0;
  const int64_t kept_rank = std::ssize(regroup(first, groups)[0]);
  stages_.push_back({std::move(first), kept_rank});
}

std::optional<Rows::Stage> Rows::lined_up(Loop loop) const {
  for (const Touch& store : Touches(stages_).stores) {
    const auto load = std::ranges::find(loop.body, store.buffer, [](const Instruction& i) { return i.place.buffer; });
    if (!store.is_line_value() || load == loop.body.end()) continue;
    const Dims order = memory_order(loop);
    std::vector<Dims> groups{axes_in_order_of(store.by_line, load->place), order};
    std::erase_if(groups[1], [&](int64_t d) { return load->place.strides[d] != 0; });
    // Neighbouring threads must still be neighbours in memory.
    if (!groups[1].empty() && (groups[1].back() == order.back()) != runs_inward_) return std::nullopt;
    const int64_t kept_rank = std::ssize(regroup(loop, groups)[0]);
    // A copy would move bits, where registers hold values.
    if (loop.is_copy()) {
      loop.body.push_back({.kind = Instruction::Kind::Cast, .dtype = loop.body[0].dtype, .args = {0}});
      loop.stores[0].value = 1;
    }
    return Stage{std::move(loop), kept_rank};
  }
  return std::nullopt;
}

bool Rows::fits_after_the_others(const Stage& next) const {
  if (element_count(next.kept()) != lines()) return false;
  // Before a stage over positions, all of a line's threads compute its values, while only one stores them.
  const auto bars_positions = [](const Stage& stage) { return stage.is_per_line() && updates_in_place(stage); };
  if (!next.is_per_line() &&
      (element_count(next.reduced()) != length() || std::ranges::any_of(stages_, bars_positions))) {
    return false;
  }
  const Touches before(stages_);
  const Touches own({&next, 1});
  for (size_t s = 0; s < own.stores.size(); ++s) {
    const Touch& store = own.stores[s];
    if (next.loop.stores[s].reduction && (!store.is_line_value() || std::ranges::any_of(store.by_line, repeats)))
      return false;
    if (has_buffer(before.stores, store.buffer) || !agrees(store, before.loads)) return false;
    if (store.is_line_value() && has_buffer(before.loads, store.buffer)) return false;
  }
  return std::ranges::all_of(own.loads, [&](const Touch& load) { return agrees(load, before.stores); });
}

// An operand takes a buffer and its start, and any other instruction may be a number from the host.
bool Rows::fits_arguments(const Target& target) const {
  const Touches all(stages_);
  const int64_t operands = std::ssize(all.loads) + std::ssize(all.stores);
  int64_t instructions = 0;
  for (const Stage& stage : stages_) instructions += std::ssize(stage.loop.body);
  // There may also be partial totals, a product's sums and the record of faults.
  const int64_t buffers = operands + std::ssize(stages_[0].loop.stores) + 2;
  return instructions <= kMostInstructions && buffers < target.dialect->most_buffers &&
         8 * (2 * buffers + instructions - std::ssize(all.loads)) <= target.argument_bytes;
}

bool Rows::add(const StepCode& step, Loop next) {
  if (stages_.size() == kMostStages || length() == 1) return false;
  std::optional<Stage> stage = lined_up(std::move(next));
  if (!stage || !fits_after_the_others(*stage)) return false;
  stages_.push_back(std::move(*stage));
  // If a line is split between groups, its values exist only in the second kernel, which sees no positions.
  if (fits_arguments(step.target) && (stages_.back().is_per_line() || share(step).split.parts == 1)) return true;
  stages_.pop_back();
  return false;
}

bool Rows::can_donate(const Donation& donation) const {
  const Touches all(stages_);
  const auto store = std::ranges::find(all.stores, donation.to, &Touch::buffer);
  if (store == all.stores.end() || store->is_line_value()) return false;
  Touch taken = *store;
  taken.buffer = donation.from;
  return agrees(taken, all.loads) && agrees(taken, all.stores);
}

Rows::Sharing Rows::share(const StepCode& step) const {
  Dims widths;
  for (const Stage& stage : stages_) {
    if (stage.is_per_line()) continue;
    const int64_t axis = (runs_inward_ ? std::ssize(stage.loop.sizes) : stage.kept_rank) - 1;
    const bool is_cheap = positions_per_thread(step.target, stage.loop) > 1;
    const int64_t width = is_cheap ? vector_width(step, stage.loop, axis) : 1;
    widths.push_back(width > 1 && stage.loop.sizes[axis] % width == 0 ? width : 1);
  }
  const int64_t along = runs_inward_ ? std::ranges::min(widths) : 1;
  const int64_t across = !runs_inward_ && widths.size() == 1 ? widths[0] : 1;
  return {LineSplit(step.target, lines() / across, length() / along, runs_inward_, true, along * across), along,
          across};
}

}  // namespace weft::gpu
