#include "devices/cpu/pipeline_cuts.h"

#include <algorithm>
#include <limits>

#include "devices/cpu/machine.h"

namespace weft::cpu {
namespace {

// Each cut reads the weights again, or adds up their gradient.
constexpr int64_t kFewestCutPixels = 192;
// For each row that a filter reaches beyond its first.
constexpr int64_t kCutRowsForEachEdgeRow = 4;
// Unless the loops move so many times the bytes of a result, the product is busy fetching for itself.
constexpr int64_t kLeastLoopsToResult = 4;

bool stores_to(const Step& step, BufferId buffer) {
  return std::ranges::any_of(step.loop->stores, [&](const Store& store) { return store.place.buffer == buffer; });
}

int64_t bytes_in(const Operand& operand) { return byte_count(operand.access.sizes(), operand.dtype); }

// Depthwise kernels have too little arithmetic to hide the fetching behind, and Winograd's would have their tiles cut.
bool is_direct_and_flat(const ConvOperands& conv) {
  return conv.geometry.groups == 1 && extent(conv.x, 2) == 1 && extent(conv.y, 2) == 1 && extent(conv.weight, 2) == 1 &&
         conv.geometry.padding[0] == 0 && conv.geometry.stride[1] <= extent(conv.x, kHeightAxis) &&
         (extent(conv.weight, kHeightAxis) == 1 || conv.geometry.stride[1] > 1);
}

int64_t most_cuts(KernelCall call, int64_t loop_bytes) {
  if (!is_any_of<prim::Conv, prim::ConvInputGrad, prim::ConvWeightGrad>(call.primitive)) return 1;
  const ConvOperands conv(call);
  if (!is_direct_and_flat(conv) || bytes_in(conv.weight) > cache_sizes().l2 / 8 ||
      loop_bytes < kLeastLoopsToResult * bytes_in(call.outputs[0]))
    return 1;
  const int64_t edge = (extent(conv.weight, kHeightAxis) - 1) * conv.geometry.dilation[1] + 1 - conv.geometry.stride[1];
  const int64_t rows = extent(conv.y, kHeightAxis);
  return std::min({rows, rows * extent(conv.y, kWidthAxis) / kFewestCutPixels,
                   extent(conv.x, kHeightAxis) / std::max<int64_t>(kCutRowsForEachEdgeRow * edge, 1)});
}

// False if some kernel cannot take its rows.
bool add_call(const KernelCall& whole, const ConvRows& rows, std::span<const Step> loops, ImageCut& cut) {
  if (rows.x.size() <= 0 || rows.y.size() <= 0 || rows.padding < 0) return false;
  cut.calls.push_back(rows);
  const KernelCall piece = call_for(whole, rows);
  for (size_t input = 0; input < piece.inputs.size(); ++input) {
    const Operand& image = piece.inputs[input];
    const auto maker = std::ranges::find_if(loops, [&](const Step& loop) { return stores_to(loop, image.buffer); });
    if (maker == loops.end()) continue;
    if (!is_dense_channels_last(whole.inputs[input])) return false;
    Range& made = cut.loops[maker - loops.begin()];
    made = {std::min(made.begin, image.access.offset),
            std::max(made.end, image.access.offset + element_count(image.access.sizes()))};
  }
  return true;
}

}  // namespace

std::vector<ImageCut> cut_images(std::span<const Step> steps) {
  const auto loops = steps.first(std::ranges::count_if(steps, [](const Step& step) { return !step.call; }));
  const auto calls = steps.subspan(loops.size());
  const int64_t images = extent(calls[0].call->inputs[0], 0);
  int64_t bytes = 0;
  for (const Step& step : loops) bytes += static_cast<int64_t>(step.bytes_moved());
  int64_t count = ceil_div(bytes / images, cache_sizes().l2 / 2);
  for (const Step& step : calls) {
    const KernelCall& call = step.call.value();
    const bool has_own_result = step.loop || is_any_of<prim::ConvWeightGrad>(call.primitive);
    count = std::min(count, has_own_result && extent(call.inputs[0], 0) == images ? most_cuts(call, bytes) : 1);
  }
  if (count <= 1) return {};

  std::vector<ImageCut> cuts(count, {std::vector(loops.size(), Range{std::numeric_limits<int64_t>::max(), 0}), {}});
  for (int64_t cut = 0; cut < count; ++cut) {
    for (const Step& step : calls) {
      if (!add_call(step.call.value(), ConvRows::of(step.call.value(), count, cut), loops, cuts[cut])) return {};
    }
  }
  return cuts;
}

}  // namespace weft::cpu
