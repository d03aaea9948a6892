#include "ops/quantization.h"

#include <array>
#include <cmath>
#include <limits>

#include "core/element.h"
#include "core/error.h"

namespace weft {
namespace {

// A lane for each column of a panel, so that the compiler's vectors run across blocks that are independent.
using Lanes = std::array<float, kPanelColumns>;
using Block = std::array<Lanes, kBlockDepth>;

struct CodeRange {
  float lowest;
  float highest;

  // Adding 1.5 * 2^23 rounds to a whole number, with no call that would stop a loop from being vectorised.
  float nearest(float x) const {
    constexpr float kRounder = 0x1.8p23F;
    const float raised = x > lowest ? x : lowest;
    return (raised < highest ? raised : highest) + kRounder - kRounder;
  }
};

constexpr CodeRange kByteCodes{-127, 127};
constexpr CodeRange kNibbleCodes{-kNibbleZero, kNibbleZero - 1};

// Each column's value of the greatest magnitude, with its sign, or NaN if any is not finite.
Lanes extremes_of(const Block& block) {
  Lanes extremes{};
  Lanes zeros{};
  for (const Lanes& row : block) {
    for (int64_t c = 0; c < kPanelColumns; ++c) {
      extremes[c] = std::abs(row[c]) > std::abs(extremes[c]) ? row[c] : extremes[c];
      zeros[c] += row[c] * 0;
    }
  }
  for (int64_t c = 0; c < kPanelColumns; ++c) extremes[c] += zeros[c];
  return extremes;
}

// Sixteen levels are so few that it pays to clip the extreme, or to leave room beyond it. Each candidate's codes get
// their least-squares scale, and the one with the least error wins. Values are taken as shares of the extreme, so that
// no square overflows.
Lanes best_nibble_scales(const Block& block, const Lanes& extremes) {
  Block shares;
  for (int64_t k = 0; k < kBlockDepth; ++k) {
    for (int64_t c = 0; c < kPanelColumns; ++c) shares[k][c] = block[k][c] / extremes[c];
  }
  Lanes best{};
  Lanes best_gain{};
  for (const float levels : {-8.0F, -6.8F, -7.2F, -7.6F, -8.3F, -8.6F, -9.0F, 6.8F, 7.2F}) {
    Lanes products{};
    Lanes squares{};
    for (const Lanes& row : shares) {
      for (int64_t c = 0; c < kPanelColumns; ++c) {
        const float code = kNibbleCodes.nearest(row[c] * levels);
        products[c] += code * row[c];
        squares[c] += code * code;
      }
    }
    for (int64_t c = 0; c < kPanelColumns; ++c) {
      const float gain = products[c] * products[c] / squares[c];
      if (!(gain > best_gain[c])) continue;
      best_gain[c] = gain;
      best[c] = products[c] / squares[c];
    }
  }
  for (int64_t c = 0; c < kPanelColumns; ++c) best[c] *= extremes[c];
  return best;
}

Lanes byte_scales(Lanes extremes) {
  constexpr float kRoomToRoundDown = 1 + 0x1p-8F;
  for (float& extreme : extremes) extreme = std::abs(extreme) * (kRoomToRoundDown / kByteCodes.highest);
  return extremes;
}

// Sums of squares, over the blocks that are finite.
struct Loss {
  double errors = 0;
  double weights = 0;
};

void quantize_block(Block& block, int bits, uint8_t* codes, BFloat16* scales, Loss& loss) {
  const Lanes extremes = extremes_of(block);
  Lanes chosen = bits == 8 ? byte_scales(extremes) : best_nibble_scales(block, extremes);
  for (int64_t c = 0; c < kPanelColumns; ++c) {
    scales[c] = convert<BFloat16>(chosen[c]);
    chosen[c] = convert<float>(scales[c]);
    if (!(std::abs(chosen[c]) > 0)) chosen[c] = std::numeric_limits<float>::infinity();
  }
  const CodeRange range = bits == 8 ? kByteCodes : kNibbleCodes;
  Lanes errors{};
  Lanes weights{};
  for (Lanes& row : block) {
    for (int64_t c = 0; c < kPanelColumns; ++c) {
      const float steps = row[c] / chosen[c];
      row[c] = range.nearest(steps);
      errors[c] += (steps - row[c]) * (steps - row[c]);
      weights[c] += steps * steps;
    }
  }
  for (int64_t c = 0; c < kPanelColumns; ++c) {
    const double square = std::isfinite(chosen[c]) ? static_cast<double>(chosen[c]) * chosen[c] : 0;
    if (square > 0) loss = {loss.errors + errors[c] * square, loss.weights + weights[c] * square};
  }
  const auto code = [&](int64_t k, int64_t c) { return static_cast<int>(block[k][c]); };
  for (int64_t first = 0; first < kBlockDepth; first += kQuad * 8 / bits) {
    for (int64_t c = 0; c < kPanelColumns; ++c) {
      for (int64_t k = first; k < first + kQuad; ++k) {
        *codes++ = bits == 8 ? code(k, c) : code(k, c) + kNibbleZero + 16 * (code(k + kQuad, c) + kNibbleZero);
      }
    }
  }
}

template <class Element>
Block block_at(const Tensor& weight, int64_t column, int64_t depth) {
  Block block{};
  const int64_t count = std::min(kBlockDepth, weight.sizes()[1] - depth);
  const int64_t step = weight.strides()[1];
  for (int64_t c = 0; c < std::min(kPanelColumns, weight.sizes()[0] - column); ++c) {
    const Element* const from =
        static_cast<const Element*>(weight.data) + (column + c) * weight.strides()[0] + depth * step;
    for (int64_t k = 0; k < count; ++k) block[k][c] = convert<float>(from[k * step]);
  }
  return block;
}

}  // namespace

QuantizedWeight quantize_weight(const Tensor& weight, int bits, const Threads& threads) {
  check(bits == 8 || bits == 4, "quantize: got ", bits, " bits, expected 8 or 4");
  check(is_float(weight.dtype) && weight.sizes().size() == 2, "quantize: got ", weight.dtype, weight.sizes(),
        ", expected a matrix of floats");
  const int64_t panels = ceil_div(weight.sizes()[0], kPanelColumns);
  const int64_t blocks = ceil_div(weight.sizes()[1], kBlockDepth);
  const DType codes = bits == 8 ? DType::I8 : DType::U8;
  QuantizedWeight result{Tensor::empty(codes, Layout::contiguous({panels, blocks * kBlockDepth / depth_of_quad(codes),
                                                                  kPanelColumns, kQuad})),
                         Tensor::empty(DType::BF16, Layout::contiguous({panels, blocks, kPanelColumns}))};
  const auto read = visit_dtype(weight.dtype, []<class Element>(Element) { return &block_at<Element>; });
  const int parts = parts_for(16 * static_cast<double>(element_count(weight.sizes())), threads.count());
  std::vector<Loss> losses(parts);
  threads.run(parts, [&](int part) {
    Loss loss;
    const Range mine = share(panels * blocks, parts, part);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      Block block = read(weight, i / blocks * kPanelColumns, i % blocks * kBlockDepth);
      quantize_block(block, bits, static_cast<uint8_t*>(result.codes.data) + i * kBlockDepth * kPanelColumns * bits / 8,
                     static_cast<BFloat16*>(result.scales.data) + i * kPanelColumns, loss);
    }
    losses[part] = loss;
  });
  Loss total;
  for (const Loss& loss : losses) total = {total.errors + loss.errors, total.weights + loss.weights};
  result.error = total.weights > 0 ? std::sqrt(total.errors / total.weights) : 0;
  return result;
}

}  // namespace weft
