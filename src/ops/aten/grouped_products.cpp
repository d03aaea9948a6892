// Matrix products in groups whose sizes are data, as the experts of a mixture need them.
#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/matrices.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Without the CPU's routine, each group is cut into tiles of the mean group's length. Two tiles a group always suffice.
struct GroupTiles {
  GroupTiles(Val ends, int64_t length) : height(ceil_div(length, ends.count())) {
    const int64_t groups = ends.count();
    const Val starts = shifted(ends, 0, 1, 0);
    const Val counts = apply("trunc_divide", {ends - starts + (height - 1), height});
    const Val tile_ends = running_sum(counts, 0);
    // Where each group's first row would lie among the tiles' rows, less where it does.
    const Val shifts = (tile_ends - counts) * height - starts;
    owners = minimum(segment_numbers(tile_ends, 2 * groups), groups - 1);
    const Val slots = reshape(iota(ends.program(), 2 * groups * height), {2 * groups, height});
    const Val wanted = slots - unsqueeze(take_along(shifts, 0, owners), 1);
    is_filled = unsqueeze(wanted < unsqueeze(take_along(ends, 0, owners), 1), 2);
    sources = minimum(wanted, length - 1);
    const Val group = segment_numbers(ends, length);
    is_grouped = unsqueeze(group < groups, 1);
    places = where(group < groups, positions_along(group, 0) + take_along(shifts, 0, minimum(group, groups - 1)), 0);
  }

  static Val rows_at(Val x, Val index) { return gather(x, Selection::slices(x.sizes(), 0, index)); }
  Val of(Val x) const { return where(is_filled, rows_at(x, sources), false); }

  int64_t height;
  Val owners, sources, is_filled;  // for each tile
  Val places, is_grouped;          // for each row
};

Val by_rows(Val a, Val b, Val ends) {
  const GroupTiles tiles(ends, a.size(0));
  const Val products = matrix_product(tiles.of(a), GroupTiles::rows_at(b, tiles.owners));
  return where(tiles.is_grouped,
               GroupTiles::rows_at(reshape(products, {products.count() / b.size(2), b.size(2)}), tiles.places), 0);
}

Val by_depth(Val a, Val b, Val ends) {
  const GroupTiles tiles(ends, b.size(0));
  const Val products = matrix_product(transposed(tiles.of(transposed(a))), tiles.of(b));
  const Val sums = zeros(products, with_size(products.sizes(), 0, ends.count()));
  return scatter(sums, Selection::slices(sums.sizes(), 0, tiles.owners), products, Combine::Add);
}

// What lies past the last group gives zeros.
Val grouped_product(Val a, Val b, Val offsets) {
  expect_rank(expect_float(a, "first operand"), "first operand", 2, 3);
  expect_rank(expect_dtype(b, "second operand", a.dtype()), "second operand", 2, 3);
  check(a.size(-1) == b.size(-2), "got ", a, " and ", b, ", expected sizes that can be multiplied");
  if (a.rank() == 3 && b.rank() == 3) {
    check(!offsets && a.size(0) == b.size(0), "got ", a, ", ", b, " and offsets ", offsets,
          ", expected one batch size and no offsets");
    return cast(matrix_product(a, b), a.dtype());
  }
  const int64_t axis = b.rank() == 3 ? 0 : a.rank() - 1;
  check(offsets && offsets.rank() == 1 && is_integer(offsets.dtype()) &&
            (axis == 1 || offsets.count() == (axis == 0 ? b : a).size(0)),
        "got offsets ", offsets, " for ", a, " and ", b, ", expected the end of each group");
  const Dims sizes = joined(axis == 1 ? offsets.sizes() : Dims{}, {a.size(-2), b.size(-1)});
  if (a.count() == 0 || b.count() == 0 || offsets.count() == 0) return zeros(a, sizes);
  const int64_t length = axis == 2 ? b.size(1) : a.size(axis);
  Val ends = cast(offsets, DType::I64);
  ends = require(ends, (ends >= shifted(ends, 0, 1, 0)) & (ends <= length), Rule::Offsets);
  if (prefers_routine({a})) {
    const double work = static_cast<double>(a.size(-2) * a.size(-1)) * static_cast<double>(b.size(-1));
    return cast(
        emit_routine({routines::kGroupedProduct, {axis}, work}, {a, b, ends}, {{wide_type(a.dtype()), sizes}})[0],
        a.dtype());
  }
  if (axis == 2) return cast(transposed(by_rows(transposed(b), transposed(a), ends)), a.dtype());
  return cast(axis == 0 ? by_rows(a, b, ends) : by_depth(a, b, ends), a.dtype());
}

Val grouped_mm(const Call& c) {
  check(!c.has("bias"), "got a bias, expected none");
  const Val y = grouped_product(c.self(), c.tensor("mat2"), c.optional_tensor("offs"));
  check(c.dtype(y.dtype()) == y.dtype(), "got the result dtype ", c.dtype(y.dtype()), ", expected that of ", c.self());
  return y;
}

Vals grouped_gradients(const Call& c, Val g) {
  const Val offsets = c.optional_tensor("offs");
  g = cast(expect_sizes(g, "gradient", grouped_mm(c).sizes()), c.self().dtype());
  return {grouped_product(g, transposed(c.tensor("mat2")), offsets), grouped_product(transposed(c.self()), g, offsets)};
}

Vals grouped_rule(const Forward& f) { return grouped_gradients(f, f.g); }

}  // namespace

void add_grouped_products(Registry& table) {
  table.add("_grouped_mm(self, mat2, offs, bias, dtype) transformers.grouped_mm_fallback(self, mat2, offs)",
            {Multiplying, Multilinear, grouped_rule}, grouped_mm);
  table.add("transformers.grouped_mm_fallback_backward(self, mat2, offs, grad)", Multiplying,
            [](const Call& c) { return grouped_gradients(c, c.grad()); });
}

}  // namespace weft::ops
