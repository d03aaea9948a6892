// The Winograd kernels, and how each cuts its work for the caches and the threads.
#pragma once

#include <memory>

#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/winograd/tiles.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// Where the transformed weights, or their gradient, are held. They are four times the size of the weights.
enum class Weights : uint8_t {
  Whole,       // in memory, and transformed once
  InCache,     // a slice at a time, transformed again for each block of tiles
  InRegisters  // transformed again for each kFewTiles; not for the gradient
};

inline std::string name_of(Weights weights) {
  if (weights == Weights::Whole) return "winograd, weights whole";
  return weights == Weights::InCache ? "winograd, weights in cache" : "winograd, weights in registers";
}

// Threads share the tiles and the blocks of columns, which are the channels of y or dy (or of dx, for its gradient).
// Each takes `block_tiles` at a time through all its columns, and the other operand's channels `slice` at a time.
struct Blocking {
  int tile_parts;
  int column_parts;
  int64_t block_tiles;
  int64_t slice;
  Weights weights;

  int parts() const { return tile_parts * column_parts; }
  Range tiles_of(int part, int64_t tiles) const { return share(tiles, tile_parts, part / column_parts); }
  Range columns_of(int part, int64_t columns) const {
    return share(columns, column_parts, part % column_parts, kBlockColumns);
  }
};

// The next `size` of a range, from `first`.
inline Range piece_of(Range whole, int64_t first, int64_t size) { return {first, std::min(whole.end, first + size)}; }

// For Conv and ConvInputGrad.
std::unique_ptr<Kernel> make_convolution(const KernelRequest& request, const Blocking& blocking);
std::unique_ptr<Kernel> make_weight_gradient(const KernelRequest& request, const Blocking& blocking);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
