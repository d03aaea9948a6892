// Work on all pairs of rows: their distances, and the overlaps of boxes.
#include <array>
#include <cmath>

#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/matrix_product.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPairVectors = 4;

// `columns` is [depth, kPairVectors vectors].
template <class T, bool kSquares>
void distances_to(const T* row, const T* columns, int64_t depth, T* distances) {
  constexpr int64_t kSlice = 256;  // sums of slices round less
  Vec<T> totals[kPairVectors];
  for (auto& total : totals) total = splat(T{});
  for (int64_t first = 0; first < depth; first += kSlice) {
    Vec<T> sums[kPairVectors];
    for (auto& sum : sums) sum = splat(T{});
    for (int64_t k = first; k < std::min(depth, first + kSlice); ++k) {
      for (int64_t v = 0; v < kPairVectors; ++v) {
        const auto gap = hn::Sub(splat(row[k]), load(columns + (k * kPairVectors + v) * kLanes<T>));
        sums[v] = kSquares ? hn::MulAdd(gap, gap, sums[v]) : hn::Add(hn::Abs(gap), sums[v]);
      }
    }
    for (int64_t v = 0; v < kPairVectors; ++v) totals[v] = hn::Add(totals[v], sums[v]);
  }
  for (int64_t v = 0; v < kPairVectors; ++v) store(totals[v], distances + v * kLanes<T>);
}

template <class T>
void all_distances(const RoutineCall& call) {
  constexpr int64_t kWidth = kPairVectors * kLanes<T>;
  constexpr int64_t kHeight = 128;
  const Tensor& y = call.out[0];
  const int64_t batch = call.in[0].sizes()[0];
  const int64_t rows = call.in[0].sizes()[1];
  const int64_t depth = call.in[0].sizes()[2];
  const int64_t columns = call.in[1].sizes()[1];
  const bool is_condensed = call.option(1) != 0;
  const int64_t across = ceil_div(columns, kWidth);
  const int64_t down = ceil_div(rows, kHeight);
  call.share_out(batch * across * down, static_cast<double>(std::min(rows, kHeight) * kWidth * depth),
                 [&](Range tiles) HWY_ATTR {
                   const Scratch<T> staged(depth * kWidth);
                   const Scratch<T> row(depth);
                   std::fill_n(staged.get(), depth * kWidth, T{});
                   std::array<T, kWidth> distances{};
                   for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
                     const int64_t entry = tile / across / down;
                     const int64_t left = tile % across * kWidth;
                     const int64_t right = std::min(columns, left + kWidth);
                     // Long and short rows of a triangle take turns, which evens out the parts.
                     const int64_t band = tile / across % down;
                     const int64_t top = (band % 2 == 0 ? band / 2 : down - 1 - band / 2) * kHeight;
                     const int64_t bottom = std::min(top + kHeight, is_condensed ? right - 1 : rows);
                     const MatrixView a = MatrixView::of(call.in[0], entry);
                     const MatrixView b = MatrixView::of(call.in[1], entry);
                     if (top < bottom)
                       read_block(b.at(left, 0), b.dtype, {b.column_stride, b.row_stride}, staged.get(), kWidth, depth,
                                  right - left);
                     for (int64_t i = top; i < bottom; ++i) {
                       read_block(a.at(i, 0), a.dtype, {0, a.column_stride}, row.get(), 0, 1, depth);
                       (call.option(0) != 0 ? distances_to<T, true> : distances_to<T, false>)(row.get(), staged.get(),
                                                                                              depth, distances.data());
                       const int64_t first = is_condensed ? std::max(left, i + 1) : left;
                       T* const to = is_condensed ? &element_of<T>(y, i * (2 * rows - i - 1) / 2 + first - i - 1)
                                                  : &element_of<T>(y, entry, i, first);
                       write_block(&distances[first - left], 0, to, y.dtype, {0, y.strides().back()}, 1, right - first);
                     }
                   }
                 });
}

// Each box is held against those kept so far. The arithmetic is torchvision's, so that ties fall the same way.
template <class T>
void suppress(const RoutineCall& call) {
  const Tensor& boxes = call.in[0];
  const int64_t count = boxes.sizes()[0];
  const double given = std::get<prim::Routine>(call.primitive).options[0].to_double();
  const auto rounded = static_cast<T>(given);
  const auto threshold =
      splat(rounded > given ? std::nextafter(rounded, -std::numeric_limits<T>::infinity()) : rounded);
  const Scratch<T> kept(5 * count);  // the four edges and the area
  for (int64_t i = 0, kept_count = 0; i < count; ++i) {
    std::array<T, 5> box{};
    for (size_t k = 0; k < 4; ++k) box[k] = element_of<T>(boxes, i, k);
    box[4] = (box[2] - box[0]) * (box[3] - box[1]);
    bool is_kept = true;
    for (int64_t j = 0; j < kept_count && is_kept; j += kLanes<T>) {
      const int64_t lanes = std::min(kLanes<T>, kept_count - j);
      const auto of = [&](int64_t k) HWY_ATTR { return load_first(&kept[k * count + j], lanes); };
      const auto shared = [&](int64_t k) HWY_ATTR {
        const auto low = hn::IfThenElse(hn::Lt(of(k), splat(box[k])), splat(box[k]), of(k));
        const auto high = hn::IfThenElse(hn::Lt(splat(box[k + 2]), of(k + 2)), splat(box[k + 2]), of(k + 2));
        return hn::Sub(high, low);
      };
      const auto meet = hn::And(hn::Gt(shared(0), splat(T{})), hn::Gt(shared(1), splat(T{})));
      const auto common = hn::IfThenElseZero(meet, hn::Mul(shared(0), shared(1)));
      const auto overlap = hn::Div(common, hn::Sub(hn::Add(of(4), splat(box[4])), common));
      is_kept = hn::AllFalse(Tag<T>(), hn::And(hn::Gt(overlap, threshold), hn::FirstN(Tag<T>(), lanes)));
    }
    element_of<uint8_t>(call.out[0], i) = is_kept ? 1 : 0;
    for (int64_t k = 0; k < 5; ++k) kept[k * count + kept_count] = box[k];
    kept_count += is_kept ? 1 : 0;
  }
}

}  // namespace

void run_distances(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) { all_distances<T>(call); });
}

void run_suppress(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) { suppress<T>(call); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
