// Decides whether Winograd's algorithm beats the direct convolution, and with which blocking.
#include "devices/cpu/kernels/winograd.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/machine.h"

namespace weft::cpu::HWY_NAMESPACE {
namespace winograd {
namespace {

// Costs are counted in scalar multiply-adds at the peak rate.
constexpr double kPatchCost = 260;    // for expanding one channel of a patch
constexpr double kTileCost = 200;     // for one channel of a tile, to or from the points
constexpr double kFilterCost = 170;   // for one 3x3 filter, to or from the points
constexpr double kMoveCost = 60;      // for reordering one 3x3 filter
constexpr double kPartialCost = 100;  // for writing one 3x3 filter to memory and adding it up
constexpr double kSumCost = 3;        // for loading and storing a sum, once for each slice of the depth
constexpr double kFetchCost = 14;     // for an element that comes from memory
constexpr double kWakeCost = 100000;  // for starting the threads and waiting for them
// Winograd has the larger rounding error, so it must be clearly faster.
constexpr double kLeastGain = 1.15;
// With fewer the transforms are all the work, and the direct kernel is near the speed of memory.
constexpr int64_t kLeastChannels = 8;

constexpr int64_t kPointBytes = kPoints * sizeof(float);

bool is_enabled() {
  const char* const setting = std::getenv("WEFT_WINOGRAD");
  const std::string_view value = setting != nullptr ? setting : "1";
  check(value == "0" || value == "1", "WEFT_WINOGRAD: got '", value, "', expected 0 or 1");
  return value == "1";
}

struct Problem {
  TileGrid grid;
  int64_t channels;
  int64_t columns;
  bool is_weight_gradient;
  bool weight_is_constant;
  int threads;
};

int64_t even_size(int64_t total, int64_t most, int64_t quantum) {
  return round_up(ceil_div(total, ceil_div(total, std::max(most, quantum))), quantum);
}

Blocking blocking_for(const Problem& problem, int tile_parts, int column_parts, bool keeps_points) {
  const CacheSizes& caches = cache_sizes();
  const int64_t tiles = ceil_div(problem.grid.count(), tile_parts);
  const int64_t slice = even_size(problem.channels, keeps_points ? 64 : 32, kLanes<float>);
  const int64_t tile_bytes = (problem.channels + std::min(problem.columns, kBlockColumns)) * kPointBytes;
  // Kept points stream past tiles that stay in L2. Otherwise a block must be long enough to pay for the filters.
  const int64_t most = keeps_points
                           ? std::max<int64_t>(caches.l2 / 2 / tile_bytes, problem.is_weight_gradient ? 48 : 24)
                           : std::clamp<int64_t>(6 * caches.l2 / tile_bytes, 24, 132);
  return {tile_parts, column_parts, std::min(tiles, even_size(tiles, most, kTileRows)), slice, keeps_points};
}

// The time that the slowest thread takes.
double cost_of(const Problem& problem, const Blocking& blocking) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double tiles = real(blocking.tiles_of(0, problem.grid.count()).size());
  const double columns = real(round_up(blocking.columns_of(0, problem.columns).size(), kLanes<float>));
  const double blocks = std::ceil(tiles / real(blocking.block_tiles));
  const double filters = real(problem.channels) * columns;
  const double depth = real(problem.is_weight_gradient ? blocking.block_tiles : blocking.slice);
  double total = filters * kPoints * tiles * (1 + kSumCost / depth) +
                 tiles * (real(round_up(problem.channels, kLanes<float>)) * kPatchCost + columns * kTileCost);
  if (blocking.parts() > 1) total += kWakeCost;

  const double kept_bytes =
      real(problem.channels * problem.columns * kPointBytes) * (problem.is_weight_gradient ? blocking.tile_parts : 1);
  if (blocking.keeps_points && kept_bytes > real(cache_sizes().l3) / 3) return HUGE_VAL;
  if (problem.is_weight_gradient) {
    const double interpolations = blocking.keeps_points ? 1 : blocks;
    const double partials = interpolations - (blocking.tile_parts > 1 ? 0 : 1);
    return total + filters * (interpolations * kFilterCost + partials * kPartialCost + kMoveCost) +
           (blocking.tile_parts > 1 ? kWakeCost : 0);
  }
  if (!blocking.keeps_points) {
    return total + filters * blocks * (kFilterCost + (problem.weight_is_constant ? 0 : kMoveCost));
  }
  total += filters * kPoints * std::max(0.0, kFetchCost - real(blocking.block_tiles));
  if (problem.weight_is_constant) return total;
  return total + kWakeCost + real(problem.channels * problem.columns) * (2 * kFilterCost + kMoveCost) / problem.threads;
}

double direct_cost(const Problem& problem) {
  const TileGrid& grid = problem.grid;
  const auto pixels = static_cast<double>(grid.images * grid.height * grid.width);
  const auto filters = static_cast<double>(problem.channels * round_up(problem.columns, kLanes<float>));
  const double total = filters * (pixels * kTaps + (problem.weight_is_constant ? 0 : kMoveCost));
  return std::min(total, total / problem.threads + kWakeCost);
}

const prim::ConvGeometry& geometry_of(const Primitive& primitive) {
  if (const auto* const conv = std::get_if<prim::Conv>(&primitive)) return conv->geometry;
  if (const auto* const gradient = std::get_if<prim::ConvInputGrad>(&primitive)) return gradient->geometry;
  return std::get<prim::ConvWeightGrad>(primitive).geometry;
}

}  // namespace
}  // namespace winograd

std::unique_ptr<Kernel> make_winograd(const KernelRequest& request) {
  using namespace winograd;
  if (!is_enabled()) return nullptr;
  const bool is_weight_gradient = std::holds_alternative<prim::ConvWeightGrad>(request.primitive);
  const prim::ConvGeometry& geometry = geometry_of(request.primitive);
  const Image source(request.inputs[0]);
  const Image tiled(is_weight_gradient ? request.inputs[1] : request.outputs[0]);
  const Filter filter(is_weight_gradient ? request.outputs[0] : request.inputs[1]);
  const bool is_flat = source.sizes[1] == 1 && tiled.sizes[1] == 1 && geometry.padding[0] == 0;
  const bool is_plain = geometry.groups == 1 && geometry.stride[1] == 1 && geometry.stride[2] == 1 &&
                        geometry.dilation[1] == 1 && geometry.dilation[2] == 1;
  if (!is_float(source.dtype) || source.dtype == DType::F64 || !is_flat || !is_plain ||
      filter.taps != Position{1, 1, kFilterSide, kFilterSide} || volume(tiled.sizes) == 0 ||
      std::min(source.channels, tiled.channels) < kLeastChannels) {
    return nullptr;
  }

  const Problem problem{
      {tiled.sizes[0], tiled.sizes[2], tiled.sizes[3]},  source.channels, tiled.channels, is_weight_gradient,
      request.weight_is_constant && !is_weight_gradient, request.threads};
  Blocking best{};
  double least = HUGE_VAL;
  for (int columns = 1; columns <= request.threads && columns <= ceil_div(problem.columns, kBlockColumns); ++columns) {
    for (int tiles = 1; tiles * columns <= request.threads && tiles <= problem.grid.count(); ++tiles) {
      for (const bool keeps_points : {false, true}) {
        const Blocking blocking = blocking_for(problem, tiles, columns, keeps_points);
        if (const double cost = cost_of(problem, blocking); cost < least) {
          least = cost;
          best = blocking;
        }
      }
    }
  }
  if (least * kLeastGain > direct_cost(problem)) return nullptr;
  return is_weight_gradient ? make_weight_gradient(request, best) : make_convolution(request, best);
}

}  // namespace weft::cpu::HWY_NAMESPACE
