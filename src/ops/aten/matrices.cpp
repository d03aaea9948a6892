// Linear algebra that is built on products alone.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The sum of a * b over some axes, which keep size 1, as one matrix product. The operands have one rank, and broadcast.
Val contract(Val a, Val b, const Dims& summed) {
  Dims sizes = broadcast_sizes(a.sizes(), b.sizes());
  Dims batch;
  Dims rows;
  Dims columns;
  Dims depth;
  for (int64_t axis = 0; axis < a.rank(); ++axis) {
    if (std::ranges::count(summed, axis) > 0) {
      if (a.size(axis) == 1) b = sum(b, {axis});
      if (b.size(axis) == 1) a = sum(a, {axis});
      depth.push_back(axis);
      sizes[axis] = 1;
    } else if (a.size(axis) == b.size(axis)) {
      batch.push_back(axis);
    } else {
      (a.size(axis) == 1 ? columns : rows).push_back(axis);
    }
  }
  const auto as_matrices = [&](Val x, const Dims& down, const Dims& across) {
    const Val ordered = permute(x, joined(joined(batch, down), across));
    return reshape(ordered, {count_along(x, batch), count_along(x, down), count_along(x, across)});
  };
  const Val left = as_matrices(a, rows, depth);
  const Val right = as_matrices(b, depth, columns);
  const Val product = emit_sum(prim::MatMul{}, {left, right}, with_size(left.sizes(), 2, right.size(2)));
  const Dims order = joined(joined(batch, rows), joined(columns, depth));
  Dims ordered_sizes;
  Dims inverse(order.size());
  for (const int64_t axis : order) {
    inverse[axis] = std::ssize(ordered_sizes);
    ordered_sizes.push_back(sizes[axis]);
  }
  return permute(reshape(product, ordered_sizes), inverse);
}

// The sum of a product of three tensors, each of which lacks some axes. It is `bilinear` and its gradients.
Val trilinear(const Call& c) {
  const DType dtype = c.tensor("i1").dtype();
  check(dtype != DType::Bool, "got bool operands, expected integers or floats");
  const int64_t rank = c.tensor("i1").rank() + std::ssize(c.integers("expand1"));
  Vals factors;
  for (const auto& [factor, new_axes] : {std::pair{"i1", "expand1"}, {"i2", "expand2"}, {"i3", "expand3"}}) {
    Val x = cast(expect_dtype(c.tensor(factor), "operand", dtype), compute_type(dtype));
    for (const int64_t axis : c.axes(rank, new_axes)) x = unsqueeze(x, std::min(axis, x.rank()));
    factors.push_back(expect_rank(x, "operand with its new axes", rank));
  }
  const Dims summed = c.axes(rank, "sumdim");
  Dims early = summed;
  std::erase_if(early, [&](int64_t axis) { return factors[2].size(axis) != 1; });
  return cast(drop_axes(contract(contract(factors[0], factors[1], early), factors[2], summed), summed), dtype);
}

Val cross(const Call& c) {
  const Val a = expect_rank(c.self(), "first operand", 1, INT64_MAX);
  const Val b = expect_dtype(expect_rank(c.tensor("other"), "second operand", a.rank()), "second operand", a.dtype());
  const int64_t axis = c.axis(a.rank());
  check(a.dtype() != DType::Bool && a.size(axis) == 3 && b.size(axis) == 3, "got ", a, " and ", b,
        ", expected numbers, with size 3 on axis ", axis);
  const auto term = [&](int64_t i, int64_t j) {
    return widen(narrow(a, axis, i % 3, 1)) * widen(narrow(b, axis, j % 3, 1));
  };
  Vals parts;
  for (int64_t k = 0; k < 3; ++k) parts.push_back(cast(term(k + 1, k + 2) - term(k + 2, k + 1), a.dtype()));
  return concatenate(parts, axis);
}

Val block_diag(const Call& c) {
  Vals blocks = c.tensors("tensors");
  DType dtype = blocks[0].dtype();
  int64_t width = 0;
  for (Val& x : blocks) {
    x = reshape(x, joined(Dims(2 - expect_rank(x, "block", 0, 2).rank(), 1), x.sizes()));
    dtype = promote(dtype, x.dtype());
    width = checked_add(width, x.size(1));
  }
  int64_t before = 0;
  for (Val& x : blocks) {
    const int64_t own = x.size(1);
    x = pad(cast(x, dtype), {0, before}, {0, width - before - own}, full(c.program(), {}, 0, dtype));
    before += own;
  }
  return concatenate(blocks, 0);
}

Val rot90(const Call& c) {
  Val x = expect_rank(c.self(), "input", 2, INT64_MAX);
  const Dims plane = c.integers("dims");
  check(c.axes(x.rank(), "dims").size() == 2, "got axes ", plane, ", expected two");
  const int64_t first = wrap_axis(plane[0], x.rank());
  const int64_t second = wrap_axis(plane[1], x.rank());
  for (int64_t turn = 0; turn < (c.integer("k") & 3); ++turn) x = transpose(reversed(x, second), first, second);
  return x;
}

// The exponential of a matrix is that of the matrix halved n times, squared n times. These are the n that bring each
// norm to 1 or less, or 0 where it is not finite.
Val squarings(const Call& c) {
  const Val x = expect_rank(expect_float(c.self(), "input"), "input", 2, INT64_MAX);
  check(x.size(-1) == x.size(-2), "got ", x, ", expected square matrices");
  if (x.count() == 0) return full(c.program(), {}, 0, DType::F64);
  const Val norms = reduce(Reduction::Max, sum(abs(cast(x, DType::F64)), {x.rank() - 2}), {x.rank() - 1});
  return where(norms < kInfinity, maximum(apply("ceil", {apply("log2", {norms})}), 0), 0);
}

// In float64, since each squaring doubles the error.
Val matrix_exp(const Call& c) {
  constexpr int64_t kMostSquarings = 1024;
  const Val counts = squarings(c);
  const Val given = c.self();
  const int64_t most = c.integer("size");
  check(most >= 0 && most <= kMostSquarings, "got ", most, " squarings, expected 0 to ", kMostSquarings);
  const auto times = [&](Val a, Val b) { return emit_sum(prim::MatMul{}, {a, b}, given.sizes()); };
  const Val one =
      cast(eq(positions_along(given, given.rank() - 1), positions_along(given, given.rank() - 2)), DType::F64);
  const Val x = cast(given, DType::F64) * apply("exp2", {-counts});
  const Val x2 = times(x, x);
  const Val x3 = times(x2, x);
  const Val x4 = times(x2, x2);
  // Taylor's series up to the 19th power, four terms at a time. Each group is divided by its first coefficient.
  Val y;
  for (int k = 16; k >= 0; k -= 4) {
    const Val highest = y ? x3 + times(x4, y) / (k + 4) : x3;
    y = one + (x + (x2 + highest / (k + 3)) / (k + 2)) / (k + 1);
  }
  for (int64_t done = 0; done < most; ++done) y = where(counts > done, times(y, y), y);
  return cast(y, given.dtype());
}

}  // namespace

void add_matrices(Registry& table) {
  table.add("_trilinear(i1, i2, i3, expand1, expand2, expand3, sumdim)", Multiplying, trilinear);
  table.add("linalg_cross(self, other, dim)", {ReadsAllApart, TakesComplex}, cross);
  table.add("block_diag(tensors)", TakesComplex, block_diag);
  table.add("rot90(self, k, dims)", {TakesComplex, LeftToPyTorch}, rot90);
  table.declare("linalg_matrix_exp[count=weft.matrix_exp_squarings,fill=weft.matrix_exp](self)", SizedByData);
  table.add("weft.matrix_exp_squarings(self)",
            [](const Call& c) { return cast(call_op(c, "max", {squarings(c)}), DType::I64); });
  table.add("weft.matrix_exp(self, size)", matrix_exp);
  table.declare("bilinear cross tensordot", InWidest);
}

}  // namespace weft::ops
