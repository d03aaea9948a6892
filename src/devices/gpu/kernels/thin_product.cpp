#include "devices/gpu/kernels/thin_product.h"

#include <algorithm>

namespace weft::gpu {
namespace {

constexpr int64_t kMostRowsOfAThread = 4;
// Of a warp's size, so that its loads are adjacent.
constexpr int64_t kFewestThreadsTogether = 32;
// With fewer, a thread would spend more on the tree than on its terms.
constexpr int64_t kFewestStepsOfAPart = 4;

}  // namespace

ThinProduct::ThinProduct(const Target& target, const Product& product, const Product::Thin& form)
    : target_(target), product_(product), form_(form), neighbours_(std::min(form.neighbours, target.group_size())) {
  const int64_t bytes_of_a_row = form.columns * target.group_size() * size_of(DType::F32);
  while (rows_ < std::min(product.rows, kMostRowsOfAThread) && 2 * rows_ * bytes_of_a_row <= target.local_bytes) {
    rows_ *= 2;
  }
  const auto wants_lanes = [&] {
    return lanes_ * neighbours_ < kFewestThreadsTogether || groups() < target.busy_groups();
  };
  while (lanes_ < steps() && lanes_ * neighbours_ < target.group_size() && wants_lanes()) lanes_ *= 2;
}

int64_t ThinProduct::groups() const {
  return product_.batch * ceil_div(product_.columns, strip_width()) * ceil_div(product_.rows, rows_);
}

int64_t ThinProduct::parts() const {
  return std::min(target_.busy_groups() / groups(), steps() / (lanes_ * kFewestStepsOfAPart));
}

void ThinProduct::write(Writer& w, int64_t parts,
                        const std::function<void(Name row, Name column, Name sum)>& finish) const {
  // Groups that read the same strip of columns run together, so that all but one find it in the cache.
  w.declare_split(w.groups(parts * groups()), {{"part", parts},
                                               {"batch", product_.batch},
                                               {"strip", ceil_div(product_.columns, strip_width())},
                                               {"tile_row", ceil_div(product_.rows, rows_)}});
  const int64_t stride = parts * lanes_ * form_.depth;
  w.reach(product_.depth + stride);
  w.share("lane_sums", "float", size_of(DType::F32), rows_ * form_.columns * target_.group_size());
  w.add(R"(const int lanes = (int)$0, strip_width = (int)$1, lane = THREAD / $2 % lanes;
const I first_row = tile_row * $3;
const I first_column = strip * strip_width + (THREAD / $2 / lanes * $2 + THREAD % $2) * $4;
const I end_depth = first_row < live_rows && first_column < columns ? depth : 0;
float sums[$3][$4] = {{0}};
for (I k = (part * lanes + lane) * $5; k < end_depth; k += $6) {)",
        {w.size(lanes_), w.size(strip_width()), neighbours_, rows_, form_.columns, form_.depth, w.size(stride)});
  form_.load(w);
  w.repeat("i", rows_);
  form_.add_terms(w, w.let("I", "lesser(first_row + i, live_rows - 1)"));
  w.add("}\n}");

  const auto for_each_sum = [&](std::string_view statement) {
    w.repeat("i", rows_);
    w.repeat("j", form_.columns);
    w.add(statement, {fill("(i * $0 + j) * GROUP_SIZE + THREAD", {form_.columns}), neighbours_});
    w.add("}\n}");
  };
  for_each_sum("lane_sums[$0] = sums[i][j];");
  w.add("BARRIER;\nfor (int gap = lanes / 2; gap > 0; gap /= 2) {\nif (lane < gap) {");
  for_each_sum("lane_sums[$0] += lane_sums[$0 + gap * $1];");
  w.add(R"(}
BARRIER;
}
for (int item = THREAD; item < $0 * strip_width; item += GROUP_SIZE) {
const int down = item / strip_width, across = item % strip_width, owner = across / $1;
const I row = first_row + down, column = strip * strip_width + across;
if (row < rows && column < columns) {)",
        {rows_, form_.columns});
  finish("row", "column",
         w.let("float", "lane_sums[(down * $0 + across % $0) * GROUP_SIZE + owner / $1 * $1 * lanes + owner % $1]",
               {form_.columns, neighbours_}));
  w.add("}\n}");
}

}  // namespace weft::gpu
