// The names of prim::Routine, with each one's contract: [options] (inputs) -> outputs. T is the compute type of the
// first input, and an input has type T unless it is called "any float" or "any". Operands may have any strides.
#pragma once

#include <cstdint>
#include <string_view>

namespace weft::routines {

// These stand for other primitives, which the op emits on other devices and for its gradient.

// [axis, is_max] (x) -> (the extreme so far, its I64 position). Of equal values the last wins, and so does the last
// NaN.
inline constexpr std::string_view kRunningExtreme = "running extreme";
// [right] (table [..., L], values [..., V]) -> I64 [..., V], as ops::search
inline constexpr std::string_view kSearch = "search";
// (Bool [N]) -> I64 [M]: the first M positions that are true, and then -1
inline constexpr std::string_view kCompact = "compact";
// (I64 bins [N], amounts [N]) -> [M]: the sum of each bin's amounts. A bin outside 0 to M - 1 is passed over.
inline constexpr std::string_view kTally = "tally";
// [axis, is_transposed, skips_zeros] (any x, I64 positions [O, taps], weights [O, taps] or none) -> T. Along the axis,
// y[o] is the sum of weights[o, t] x[positions[o, t]]. Transposed, x[o] is added to those positions of y.
// Integers take one tap without a weight, and are not transposed.
inline constexpr std::string_view kResample = "resample";
// [stride, padding and dilation, each by height and width] (any [N, C, KH, KW, OH, OW]) -> T [N, C, H, W], as col2im
inline constexpr std::string_view kOverlapAdd = "overlap-add";
// (any float [N, C, S...], and for each of up to 3 spatial axes I32 places and weights, both [N, taps, P]) -> T [N, C,
// P]. Each point is the weighted sum over all combinations of its taps. A place of -1 reads zero.
inline constexpr std::string_view kSample = "sample";
// (any float [N, C, P], the same taps) -> T [N, C, S...]: the transpose of that
inline constexpr std::string_view kSpread = "spread";
// [ratio, PH, PW] (any float [1, C, N, H, W], boxes [K, 5]) -> T [1, C, K PH PW]. A box is its image, top, left, height
// and width. With a ratio below 1 there are no other primitives.
inline constexpr std::string_view kAlignBoxes = "align boxes";
// [the same] (any float [1, C, K PH PW], boxes) -> T [1, C, N, H, W]: the transpose of that
inline constexpr std::string_view kSpreadBoxes = "spread boxes";
// [padding] (any float [V, D], I64 words [N], I64 rising bounds [B + 1], weights [N] or none) -> T [B, D]
inline constexpr std::string_view kSumBags = "sum bags";
// [squares, is_condensed] (any float [B, M, D], [B, N, D]) -> T [B, M, N], or the pairs above the diagonal, row by row:
// the sum of |a - b|, or of its squares
inline constexpr std::string_view kDistances = "distances";
// (emissions [T, B, S], Bool may_skip [B, S], Bool starts [T, B, S]) -> [T, B, S], as in ops/aten/ctc.cpp
inline constexpr std::string_view kPathSums = "path sums";
// [axis, is_inverse] (real, imaginary) -> (real, imaginary), not scaled. No prime factor of the length is above
// kLargestRadix. For an even length it may also go from one real input to half the spectrum, and inversely back.
inline constexpr std::string_view kFourier = "fourier";
inline constexpr int kLargestRadix = 61;
// [axis] (any float a, b of its dtype, I64 rising ends [G]) -> T, as _grouped_mm. The groups cut the rows of a, the
// depth or the columns of b for an axis of 0, 1 or 2, and the one of a, y and b that lacks that axis has a batch of G.
inline constexpr std::string_view kGroupedProduct = "grouped product";
// [cell, is_reversed] (gates [R, G H], any float weight [G H, H], bias [G H], hidden [B, H], state [B, H], I64 batch
// sizes [T]) -> (outputs [R, H], hidden, state, what the cells save [R, S H], each step's old hidden rows [R, H])
inline constexpr std::string_view kRecurrence = "recurrence";
// [the same] (the gradients of the outputs, hidden and state; any float weight; saved; old hidden; batch sizes) -> the
// gradients of (the gates, the hidden products [R, G H], hidden, state)
inline constexpr std::string_view kRecurrenceBackward = "recurrence gradient";

enum class Cell : uint8_t { Tanh, Relu, Gru, Lstm };
constexpr int gate_count(Cell cell) { return cell == Cell::Lstm ? 4 : (cell == Cell::Gru ? 3 : 1); }
// LSTM: input, forget, candidate, output, old state. GRU: reset, update, candidate, the candidate's hidden product.
constexpr int saved_count(Cell cell) { return cell >= Cell::Gru ? gate_count(cell) + 1 : 1; }

// These have no other primitives, so GPUs refuse them. Matrices are [..., M, N], of F32 or F64.

// (a) -> (lower L, I32 [...]: 0, or the order of the first leading minor that is not positive). It reads the lower
// half.
inline constexpr std::string_view kCholesky = "cholesky";
// (a) -> (L and U in one, I64 [..., min(M, N)]: the row that each step swaps with its own), with partial pivoting
inline constexpr std::string_view kLu = "lu";
// (I64 swaps [..., K]) -> I64 [..., M]: the row that each row of the result comes from
inline constexpr std::string_view kSwapsToOrder = "swaps to order";
// [is_unit] (lower a [..., M, M], b [..., M, N]) -> x, where a x = b
inline constexpr std::string_view kSolveLower = "solve lower";
// (a) -> (R with Householder's vectors below it, their factors [..., min(M, N)]), as LAPACK's geqrf
inline constexpr std::string_view kReflect = "reflect";
// (a) -> (ascending eigenvalues, eigenvectors). It reads the lower half.
inline constexpr std::string_view kEigh = "eigh";
// (a) -> (descending singular values, U, V), where U and V have min(M, N) columns or are square
inline constexpr std::string_view kSvd = "svd";
// [threshold] (boxes [N, 4], the best first) -> Bool [N]: those that overlap no earlier one that is kept
inline constexpr std::string_view kSuppress = "suppress";

}  // namespace weft::routines
