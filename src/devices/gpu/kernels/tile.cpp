#include "devices/gpu/kernels/tile.h"

#include <cstdlib>

namespace weft::gpu {
namespace {

// Copies one depth's worth of `slots` lines for each thread, and gives the array's pitch.
int64_t stage_factor(Writer& w, const std::string& array, DType dtype, int64_t slots, const TileFactor& factor,
                     const std::string& end_depth) {
  const int64_t side = w.target().side();
  const int64_t pitch = side * slots + 1;  // odd, so that neither direction meets one bank twice
  w.share(array, w.type(dtype), size_of(w.compute(dtype)), side * pitch);
  const std::string along = w.size(factor.lies_along_depth ? 1 : 0);
  const std::string step = w.let("int", "$0 != 0 ? THREAD % $1 : THREAD / $1", {along, side});
  const std::string first = w.let("int", "$0 != 0 ? THREAD / $1 : THREAD % $1", {along, side});
  const std::string depth = w.let("I", "slab + $0", {step});
  w.repeat("slot", slots);
  const std::string line = w.let("I", "$0 + $1 + slot * $2", {factor.first_line, first, side});
  w.add("$0 staged = 0;\nif ($1 < $2 && $3 < $4) {", {w.type(dtype), line, factor.lines, depth, end_depth});
  w.add("staged = $0;\n}\n$1[$2 * $3 + $4 + slot * $5] = staged;\n}",
        {factor.element(line, depth), array, step, pitch, first, side});
  return pitch;
}

}  // namespace

void Tile::declare_threads(Writer& w, bool rows_are_adjacent) {
  w.add("const int down = $0 != 0 ? THREAD % $1 : THREAD / $1, across = $0 != 0 ? THREAD / $1 : THREAD % $1;",
        {w.size(rows_are_adjacent ? 1 : 0), w.target().side()});
}

void Tile::declare_zeros(Writer& w, std::string_view sums) const {
  w.add("$0 $1[$2][$3] = {{0}};", {w.type(dtype), sums, rows, columns});
}

void Tile::multiply(Writer& w, std::string_view sums, const TileFactor& left, const TileFactor& right,
                    const std::string& first_depth, const std::string& end_depth) const {
  const int64_t side = w.target().side();
  w.add("for (I slab = $0; slab < $1; slab += $2) {", {first_depth, end_depth, side});
  const int64_t left_pitch = stage_factor(w, "left_slab", dtype, rows, left, end_depth);
  const int64_t right_pitch = stage_factor(w, "right_slab", dtype, columns, right, end_depth);
  w.add("BARRIER;");
  w.repeat("k", side);
  w.repeat("i", rows);
  w.repeat("j", columns);
  const std::string sum = fill("$0[i][j]", {sums});
  w.add("$0 = $1;\n}\n}\n}\nBARRIER;\n}",
        {sum, w.apply("fma", dtype,
                      {fill("left_slab[k * $0 + down + i * $1]", {left_pitch, side}),
                       fill("right_slab[k * $0 + across + j * $1]", {right_pitch, side}), sum})});
}

void Tile::for_each(Writer& w, const std::string& first_row, const std::string& first_column,
                    const std::function<void(const std::string&, const std::string&)>& body) const {
  w.repeat("i", rows);
  const std::string row = w.let("I", "$0 + down + i * $1", {first_row, w.target().side()});
  w.repeat("j", columns);
  body(row, w.let("I", "$0 + across + j * $1", {first_column, w.target().side()}));
  w.add("}\n}");
}

bool lies_closer(const Axis& first, const Axis& second) {
  const auto distance = [](const Axis& axis) {
    return axis.empty() || axis.back().stride == 0 ? INT64_MAX : std::abs(axis.back().stride);
  };
  return distance(first) < distance(second);
}

}  // namespace weft::gpu
