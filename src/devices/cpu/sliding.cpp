#include "devices/cpu/sliding.h"

#include <algorithm>
#include <numeric>

#include "devices/cpu/machine.h"

namespace weft::cpu {
namespace {

// Register blocks are this many pixels wide, or a divisor of it.
constexpr int64_t kWidthQuantum = 16;
// A staged tile repeats its neighbours' edge rows, so it trades channels for height.
constexpr int64_t kStagedChannelBytes = 128;
constexpr int64_t kDirectChannelBytes = 8192;

}  // namespace

Range steps_inside(int64_t first, int64_t step, int64_t size) {
  const auto steps_to = [&](int64_t edge) {
    const int64_t distance = std::max<int64_t>(edge - first, 0);
    return step == 1 ? distance : ceil_div(distance, step);
  };
  return {steps_to(0), steps_to(size)};
}

Taps SlidingAxis::all_taps(int64_t target) const {
  if (adaptive) {  // the rule is its own inverse
    const int64_t first = target * sources / targets;
    return {ceil_div((target + 1) * sources, targets) - first, first, 1, 0, 1};
  }
  if (!backward) return {kernel, target * stride - padding, dilation, 0, 1};
  if (stride == 1) return {kernel, target + padding - (kernel - 1) * dilation, dilation, kernel - 1, -1};
  const int64_t common = dilation == 1 ? 1 : std::gcd(stride, dilation);
  const int64_t period = stride / common;
  for (int64_t tap = kernel - 1; tap >= std::max<int64_t>(kernel - period, 0); --tap) {
    const int64_t position = target + padding - tap * dilation;
    if (position % stride == 0) return {tap / period + 1, position / stride, dilation / common, tap, -period};
  }
  return {0, 0, 1, 0, 1};
}

Taps SlidingAxis::taps(int64_t target) const {
  const Taps all = all_taps(target);
  const Range inside = steps_inside(all.source, all.source_step, sources);
  return {std::max<int64_t>(std::min(inside.end, all.count) - inside.begin, 0),
          all.source + inside.begin * all.source_step, all.source_step, all.tap + inside.begin * all.tap_step,
          all.tap_step};
}

Range SlidingAxis::reach(Range range) const {
  const int64_t span = (kernel - 1) * dilation;
  Range reached{};
  if (adaptive) {
    reached = {range.begin * sources / targets, ceil_div(range.end * sources, targets)};
  } else if (backward) {
    reached = {ceil_div(range.begin + padding - span, stride), (range.end - 1 + padding) / stride + 1};
  } else {
    reached = {range.begin * stride - padding, (range.end - 1) * stride - padding + span + 1};
  }
  const int64_t begin = std::clamp<int64_t>(reached.begin, 0, sources);
  return {begin, std::clamp(reached.end, begin, sources)};
}

bool is_ordinary(const prim::PoolWindow& window, const KernelRequest& request) {
  constexpr int64_t kLargest = int64_t{1} << 20;
  for (const Spatial& values : {window.kernel, window.stride, window.padding, window.dilation}) {
    if (std::ranges::any_of(values, [](int64_t value) { return std::abs(value) > kLargest; })) return false;
  }
  const auto is_empty = [](const OperandSpec& operand) { return element_count(operand.access.sizes()) == 0; };
  return std::ranges::none_of(request.inputs, is_empty) && std::ranges::none_of(request.outputs, is_empty);
}

SlidingPlan::SlidingPlan(const prim::PoolWindow& window, bool backward, const Dims& source, const Dims& target,
                         Vectors vectors, int threads)
    : images_(target[0]), channels_(target[1]), lanes_(vectors.lanes) {
  double operations = static_cast<double>(images_ * std::max(channels_, lanes_) * vectors.group_width);
  for (size_t a = 0; a < 3; ++a) {
    axes_[a] = {source[a + 2],     target[a + 2],      window.kernel[a], window.stride[a],
                window.padding[a], window.dilation[a], window.adaptive,  backward};
    const int64_t windows = backward ? source[a + 2] : target[a + 2];
    const int64_t reads = window.adaptive ? source[a + 2] : windows * std::min(window.kernel[a], source[a + 2]);
    operations *= static_cast<double>(std::max(reads, target[a + 2]));
  }
  parts_ = parts_for(operations, threads, kMostPartsPerThread);

  const int64_t channel_vectors = std::max<int64_t>(channels_ / lanes_, 1);
  const int64_t channel_bytes = vectors.staged ? kStagedChannelBytes : kDirectChannelBytes;
  channel_blocks_ = std::min(ceil_div(channels_ * vectors.element_bytes, channel_bytes), channel_vectors);
  int64_t pixel_bytes = std::max(ceil_div(channels_, channel_blocks_), lanes_) * vectors.element_bytes;
  if (vectors.staged) {
    for (const SlidingAxis& axis : axes_) pixel_bytes *= std::max<int64_t>(axis.sources / axis.targets, 1);
  }
  const int64_t tile_bytes = vectors.staged ? cache_sizes().l2 / 4 : cache_sizes().l1;
  const int64_t tile_pixels = std::max<int64_t>(tile_bytes / pixel_bytes, 1);
  const int64_t width = axes_[2].targets;
  const int64_t most_column_blocks = ceil_div(width, kWidthQuantum);
  column_blocks_ = std::clamp<int64_t>(width / tile_pixels, 1, most_column_blocks);
  tile_rows_ = std::max<int64_t>(tile_pixels / width, 1);

  // Too few lines to share evenly: cut finer, channels last, as whole pixels are faster.
  const auto is_uneven = [&] { return lines() % parts_ != 0 && lines() < 3 * int64_t{parts_}; };
  while (is_uneven() && 4 * column_blocks_ <= most_column_blocks) column_blocks_ *= 2;
  while (is_uneven() && 4 * channel_blocks_ <= channel_vectors) channel_blocks_ *= 2;
  if (column_blocks_ > 1) tile_rows_ = 1;
  parts_ = static_cast<int>(std::min<int64_t>(parts_, lines()));
}

ImageTile SlidingPlan::source_of(const ImageTile& tile) const {
  return {tile.image,
          tile.channels,
          {axes_[0].reach(tile.box[0]), axes_[1].reach(tile.box[1]), axes_[2].reach(tile.box[2])}};
}

ImageTile SlidingPlan::fresh_source_of(const ImageTile& tile) const {
  ImageTile fresh = source_of(tile);
  Range& rows = fresh.box[1];
  const int64_t row = tile.box[1].begin;
  if (row > 0) rows.begin = std::clamp(axes_[1].reach({row - 1, row}).end, rows.begin, rows.end);
  return fresh;
}

int64_t SlidingPlan::lines() const {
  return images_ * channel_blocks_ * axes_[0].targets * column_blocks_ * axes_[1].targets;
}

ImageTile SlidingPlan::first_tile(Range lines) const {
  int64_t rest = lines.begin;
  const auto next_digit = [&rest](int64_t base) {
    const int64_t digit = rest % base;
    rest /= base;
    return digit;
  };
  const Range columns = share(axes_[2].targets, column_blocks_, next_digit(column_blocks_), kWidthQuantum);
  const int64_t row = next_digit(axes_[1].targets);
  const int64_t depth = next_digit(axes_[0].targets);
  const int64_t block = next_digit(channel_blocks_);
  Range channels = share(channels_ / lanes_ * lanes_, channel_blocks_, block, lanes_);
  if (block == channel_blocks_ - 1) channels.end = channels_;
  const int64_t rows = std::min({tile_rows_, lines.size(), axes_[1].targets - row});
  return {rest, channels, {Range{depth, depth + 1}, Range{row, row + rows}, columns}};
}

}  // namespace weft::cpu
