// Decides whether Winograd's algorithm beats the direct convolution, and with which blocking.
#include "devices/cpu/kernels/winograd/blocking.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/machine.h"
#include "passes/coverage.h"

namespace weft::cpu::HWY_NAMESPACE {
namespace winograd {
namespace {

// Costs are counted in scalar multiply-adds at the peak rate.
constexpr double kPatchCost = 300;       // for expanding one channel of a patch
constexpr double kTileCost = 200;        // for one channel of a tile, to or from the points
constexpr double kPixelsCost = 2500;     // for finding the pixels of a tile
constexpr double kFilterCost = 210;      // for one 3x3 filter, to or from the points
constexpr double kRegisterCost = 110;    // for the same within a product
constexpr double kMoveCost = 80;         // for reordering one 3x3 filter
constexpr double kPartialCost = 120;     // for writing one 3x3 filter to memory and adding it up
constexpr double kSumCost = 4;           // for loading and storing a sum, once for each slice of the depth
constexpr double kFetchCost = 22;        // for an element from memory, unless arithmetic hides it
constexpr double kSpillCost = 6;         // for writing an element beyond L2
constexpr double kBarrierCost = 100000;  // for starting the threads and waiting for them
constexpr double kDirectCost = 1.05;     // for a multiply-add of the direct kernel
// Winograd has the larger rounding error, so it must be clearly faster.
constexpr double kLeastGain = 1.25;
// With fewer the transforms are all the work, and the direct kernel is near the speed of memory.
constexpr int64_t kLeastChannels = 16;

constexpr int64_t kPointBytes = kPoints * sizeof(float);

struct Problem {
  TileGrid grid;
  int64_t channels;
  int64_t columns;
  bool is_weight_gradient;
  bool weight_is_constant;
  int threads;
  int64_t direct_k_step;  // the terms that the direct kernel takes at once
};

double real(int64_t count) { return static_cast<double>(count); }

// Constant weights are packed once for all threads. Of others, each thread holds its own columns.
int64_t whole_bytes(const Problem& problem, int column_parts) {
  return problem.channels * problem.columns * kPointBytes / (problem.weight_is_constant ? 1 : column_parts);
}

// Null where the weights cannot be held that way, or would take too much memory.
std::optional<Blocking> blocking_for(const Problem& problem, int tile_parts, int column_parts, Weights weights) {
  const CacheSizes& caches = cache_sizes();
  const int64_t tiles = ceil_div(problem.grid.count(), tile_parts);
  if (weights == Weights::InRegisters) {
    if (problem.is_weight_gradient || tiles > kFewTiles || kVectorRegisters < 32) return std::nullopt;
    return Blocking{tile_parts, column_parts, kFewTiles, kFewTilesSlice, weights};
  }
  const int64_t filters = problem.channels * problem.columns;
  if (weights == Weights::Whole && whole_bytes(problem, column_parts) > 4 * caches.l2) return std::nullopt;
  if (problem.is_weight_gradient &&
      (tile_parts - 1) * filters * kTaps * kFloatBytes > caches.shared_by(2 * tile_parts * column_parts) / 2)
    return std::nullopt;

  // Whole weights stream past a few tiles that stay in L2. Otherwise a block must be long enough to pay for
  // transforming the filters, or for loading and storing the sums of their gradient.
  constexpr int64_t kShortBlock = 4 * kMr;
  constexpr int64_t kLongBlock = 12 * kMr;
  const bool streams = weights == Weights::Whole && !problem.is_weight_gradient;
  const int64_t staging =
      streams ? caches.l2 / 2 : std::clamp(caches.l3 / 2 / (tile_parts * column_parts), 2 * caches.l2, 6 * caches.l2);
  const int64_t tile_bytes = (problem.channels + std::min(problem.columns, kBlockColumns)) * kPointBytes;
  const int64_t most = std::clamp(staging / tile_bytes / kMr * kMr, kShortBlock, kLongBlock);
  // A few tiles too many are better than a second pass over the weights.
  const int64_t block =
      tiles <= std::max(most + kMr, streams ? 0 : 3 * kShortBlock / 2) ? tiles : even_piece(tiles, most, kMr);
  // A slice of transformed weights should still be in L2 when it is used.
  const int64_t deepest = streams ? 2 * kBlockColumns : block < kShortBlock ? kBlockColumns / 2 : kBlockColumns;
  const int64_t slice = round_up(even_piece(problem.channels, deepest, kLanes<float>), kLanes<float>);
  return Blocking{tile_parts, column_parts, block, slice, weights};
}

// What one 3x3 filter costs a thread besides its products.
double filter_cost(const Problem& problem, const Blocking& blocking, double blocks) {
  const bool is_whole = blocking.weights == Weights::Whole;
  const double transforms = is_whole ? 1 : blocks;
  const bool spills = is_whole && whole_bytes(problem, blocking.column_parts) > cache_sizes().l2;
  const double holding = spills ? kPoints * (blocks + (problem.weight_is_constant ? 0 : kSpillCost)) : 0;
  if (problem.is_weight_gradient) {
    const double partials = transforms - (blocking.tile_parts > 1 ? 0 : 1);
    return holding + transforms * kFilterCost + partials * kPartialCost + kMoveCost;
  }
  if (is_whole && problem.weight_is_constant) {
    return holding + kPoints * std::max(0.0, kFetchCost - real(blocking.block_tiles));
  }
  const double transform = blocking.weights == Weights::InRegisters ? kRegisterCost : kFilterCost;
  return holding + transforms * (transform + (problem.weight_is_constant ? 0 : kMoveCost));
}

// The time that the slowest thread takes.
double cost_of(const Problem& problem, const Blocking& blocking) {
  const TileGrid& grid = problem.grid;
  const double tiles = real(blocking.tiles_of(0, grid.count()).size());
  const double columns = real(round_up(blocking.columns_of(0, problem.columns).size(), kLanes<float>));
  const double points = real(grid.down.points() * grid.across.points()) / real(grid.down.count * grid.across.count);
  const double depth = real(problem.is_weight_gradient ? blocking.block_tiles : blocking.slice);
  const double per_filter = tiles * points * (1 + kSumCost / depth) +
                            filter_cost(problem, blocking, std::ceil(tiles / real(blocking.block_tiles)));
  const double per_tile =
      kPixelsCost + real(round_up(problem.channels, kLanes<float>)) * kPatchCost + columns * kTileCost;
  const int wakes = (blocking.parts() > 1 ? 1 : 0) + (problem.is_weight_gradient && blocking.tile_parts > 1 ? 1 : 0);
  return real(problem.channels) * columns * per_filter + tiles * per_tile + wakes * kBarrierCost;
}

double direct_cost(const Problem& problem) {
  const TileGrid& grid = problem.grid;
  const double products =
      real(grid.images * grid.down.size * grid.across.size) * kTaps * kDirectCost / real(problem.direct_k_step);
  const double total = real(problem.channels * round_up(problem.columns, kLanes<float>)) *
                       (products + (problem.weight_is_constant ? 0 : kMoveCost));
  return std::min(total, total / problem.threads + kBarrierCost);
}

// Null unless it clearly beats the direct kernel.
std::optional<Blocking> best_blocking(const Problem& problem) {
  std::optional<Blocking> best;
  double least = direct_cost(problem) / kLeastGain;
  for (int columns = 1; columns <= problem.threads && columns <= ceil_div(problem.columns, kBlockColumns); ++columns) {
    for (int tiles = 1; tiles * columns <= problem.threads && tiles <= problem.grid.count(); ++tiles) {
      for (const Weights weights : {Weights::InRegisters, Weights::InCache, Weights::Whole}) {
        const std::optional<Blocking> blocking = blocking_for(problem, tiles, columns, weights);
        if (!blocking) continue;
        if (const double cost = cost_of(problem, *blocking); cost < least) {
          least = cost;
          best = blocking;
        }
      }
    }
  }
  return best;
}

}  // namespace
}  // namespace winograd

std::unique_ptr<Kernel> make_winograd(const KernelRequest& request) {
  using namespace winograd;
  if (!request.allows_winograd) return nullptr;
  const bool is_weight_gradient = std::holds_alternative<prim::ConvWeightGrad>(request.primitive);
  const prim::ConvGeometry& geometry = *conv_geometry(request.primitive);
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

  const bool can_pair = !is_weight_gradient || volume(tiled.sizes) % 2 == 0;
  const Problem problem{TileGrid(tiled),
                        source.channels,
                        tiled.channels,
                        is_weight_gradient,
                        request.weight_is_constant && !is_weight_gradient,
                        request.threads,
                        micro_kernel_for(source.dtype, can_pair).k_step};
  const std::optional<Blocking> blocking = best_blocking(problem);
  if (!blocking) return nullptr;
  cover(Optimisation::Winograd);
  return is_weight_gradient ? make_weight_gradient(request, *blocking) : make_convolution(request, *blocking);
}

}  // namespace weft::cpu::HWY_NAMESPACE
