// Ops that view a tensor, and those that write to such a view or give its gradient.
#include "ops/builder/views.h"

#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/selection.h"

namespace weft::ops {
namespace {

int64_t existing_axis(const Call& c, const Dims& sizes, Name name = "dim") {
  if (sizes.empty()) fail(ErrorKind::Index, "got a 0-dim tensor, expected at least 1 axis");
  return c.axis(std::ssize(sizes), name);
}

// Each of these reads the arguments as a view of a tensor of `sizes`.
using ViewReader = Placement (*)(const Call& c, const Dims& sizes);

Placement sliced(const Call& c, const Dims& sizes) {
  const int64_t axis = existing_axis(c, sizes);
  const auto bound = [&](Name name, int64_t if_none) {
    const int64_t given = c.has(name) ? c.integer(name) : if_none;
    return std::clamp<int64_t>(given < 0 ? given + sizes[axis] : given, 0, sizes[axis]);
  };
  const int64_t start = bound("start", 0);
  const int64_t end = bound("end", sizes[axis]);
  const int64_t step = c.integer("step");
  check(step > 0, "got step ", step, ", expected it to be positive");
  return Placement::whole(sizes).slice(axis, start, end > start ? ceil_div(end - start, step) : 0, step);
}

Placement narrowed(const Call& c, const Dims& sizes) {
  const int64_t axis = existing_axis(c, sizes);
  const int64_t start = c.integer("start") < 0 ? c.integer("start") + sizes[axis] : c.integer("start");
  const int64_t length = c.integer("length");
  if (start < 0 || length < 0 || length > sizes[axis] - start) {
    fail(ErrorKind::Index, "got start ", c.integer("start"), " and length ", length,
         ", which are out of range for axis ", axis, " of sizes ", sizes);
  }
  return Placement::whole(sizes).slice(axis, start, length);
}

Placement selected(const Call& c, const Dims& sizes) {
  const int64_t axis = existing_axis(c, sizes);
  const int64_t index = c.integer("index");
  if (index < -sizes[axis] || index >= sizes[axis]) {
    fail(ErrorKind::Index, "index ", index, " is out of range for axis ", axis, " of sizes ", sizes);
  }
  return Placement::whole(sizes).select(axis, index < 0 ? index + sizes[axis] : index);
}

Placement diagonal(const Call& c, const Dims& sizes) {
  const int64_t first = existing_axis(c, sizes, "dim1");
  return Placement::whole(sizes).diagonal(c.integer("offset"), first, existing_axis(c, sizes, "dim2"));
}

template <ViewReader kView>
Val read_view(const Call& c) {
  return view(c.self(), kView(c, c.self().sizes()));
}

template <ViewReader kView>
Val write_view(const Call& c) {
  const Val base = c.self();
  const Placement placement = kView(c, base.sizes());
  return overwrite(base, placement, cast(c.tensor("src"), base.dtype()));
}

template <ViewReader kView>
Val view_backward(const Call& c) {
  const Val base = zeros(c.grad(), c.integers("input_sizes"));
  const Placement placement = kView(c, base.sizes());
  return overwrite(base, placement, expand(c.grad(), placement.sizes));
}

Val unfold(Val x, int64_t axis, int64_t size, int64_t step) {
  const Val windows = view(at_least_1d(x), Placement::whole(at_least_1d(x).sizes()).unfold(axis, size, step));
  return x.rank() == 0 ? reshape(windows, {size}) : windows;
}

Val unfold_backward(const Call& c) {
  const Val base = zeros(c.grad(), c.integers("input_sizes"));
  const int64_t axis = c.axis(base.rank());
  const Val g = expect_sizes(c.grad(), "gradient", unfold(base, axis, c.integer("size"), c.integer("step")).sizes());
  if (base.rank() == 0) return cast(total(g), g.dtype());
  const Val positions = unfold(iota(c.program(), base.size(axis)), 0, c.integer("size"), c.integer("step"));
  const Dims order = joined(joined(axis_range(0, axis + 1), {base.rank()}), axis_range(axis + 1, base.rank()));
  return scatter(base, Selection::slices(base.sizes(), axis, positions), permute(g, order), Combine::Add);
}

Val diag_embed(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 1, INT64_MAX);
  const int64_t offset = c.integer("offset");
  const int64_t side = checked_add(x.size(-1), offset < 0 ? checked_mul(offset, -1) : offset);
  const int64_t first = c.axis(x.rank() + 1, "dim1");
  const int64_t second = c.axis(x.rank() + 1, "dim2");
  check(first != second, "got axis ", first, " twice, expected two different axes");
  Dims sizes = part(x.sizes(), 0, x.rank() - 1);
  sizes.insert(sizes.begin() + std::min(first, second), side);
  sizes.insert(sizes.begin() + std::max(first, second), side);
  return overwrite(zeros(x, sizes), diagonal(c, sizes), x);
}

Val reshaped(const Call& c) {
  const Val x = c.self();
  Dims sizes = c.integers("size");
  if (const auto unknown = std::ranges::find(sizes, -1); unknown != sizes.end()) {
    *unknown = 1;
    const int64_t known = element_count(sizes);
    check(known > 0 && x.count() % known == 0, "got sizes ", c.integers("size"), ", expected them to fit ", x,
          " in one way");
    *unknown = x.count() / known;
  }
  return reshape(x, sizes);
}

Val expanded(const Call& c) {
  const Val x = c.self();
  Dims sizes = c.integers("size");
  for (int64_t back = 1; back <= std::min<int64_t>(x.rank(), std::ssize(sizes)); ++back) {
    if (sizes.end()[-back] == -1) sizes.end()[-back] = x.size(-back);
  }
  return expand(x, sizes);
}

Val permuted(const Call& c) {
  const Val x = c.self();
  Dims order = c.integers("dims");
  check(std::ssize(order) == x.rank(), "got axes ", order, ", expected each axis of ", x);
  c.axes(x.rank(), "dims");
  for (int64_t& axis : order) axis = wrap_axis(axis, x.rank());
  return permute(x, order);
}

Val squeezed(const Call& c) {
  const Val x = c.self();
  Dims axes = c.has("dim") ? c.axes(x.rank()) : identity_order(x.rank());
  std::erase_if(axes, [&](int64_t axis) { return x.size(axis) != 1; });
  return drop_axes(x, axes);
}

Val flipped(const Call& c) {
  const Val x = c.self();
  Placement placement = Placement::whole(x.sizes());
  for (const int64_t axis : c.axes(x.rank(), "dims"))
    placement = placement.slice(axis, x.size(axis) - 1, x.size(axis), -1);
  return view(x, placement);
}

// Each piece is a node of the program, so their number is bounded.
int64_t piece_count(int64_t count) {
  constexpr int64_t kMostPieces = 1 << 16;
  if (count > kMostPieces) fail(ErrorKind::Unsupported, "cannot split a tensor into ", count, " pieces");
  return count;
}

Vals split_with_sizes(Val x, int64_t axis, const Dims& lengths) {
  int64_t covered = 0;
  for (const int64_t length : lengths) covered = checked_add(covered, length);
  check(covered == x.size(axis) && std::ranges::all_of(lengths, [](int64_t length) { return length >= 0; }),
        "got lengths ", lengths, ", expected them to add up to ", x.size(axis), ", with none negative");
  Vals pieces;
  int64_t start = 0;
  for (const int64_t length : lengths) {
    pieces.push_back(narrow(x, axis, start, length));
    start += length;
  }
  return pieces;
}

Vals split(const Call& c) {
  const Val x = c.self();
  const int64_t axis = existing_axis(c, x.sizes());
  if (c.has("split_sizes")) return split_with_sizes(x, axis, c.integers("split_sizes"));
  const int64_t length = c.integer("split_size");
  check(length > 0 || (length == 0 && x.size(axis) == 0), "got length ", length, ", expected it to be positive");
  if (x.size(axis) == 0) return {x};
  Dims lengths(piece_count(x.size(axis) / length), length);
  if (x.size(axis) % length != 0) lengths.push_back(x.size(axis) % length);
  return split_with_sizes(x, axis, lengths);
}

Vals unbind(const Call& c) {
  const Val x = c.self();
  const int64_t axis = existing_axis(c, x.sizes());
  Vals pieces = split_with_sizes(x, axis, Dims(piece_count(x.size(axis)), 1));
  for (Val& piece : pieces) piece = drop_axes(piece, {axis});
  return pieces;
}

// The order of x's axes in the memory that it had when it was traced, which must have been dense.
Dims memory_order(Val x, const Dims& strides) {
  check(std::ssize(strides) == x.rank(), "got strides ", strides, ", expected one for each axis of ", x);
  Dims order = axes_by_stride(strides);
  if (!lies_as({x.sizes(), strides}, Layout::dense(x.sizes(), order))) {
    fail(ErrorKind::Unsupported, "the input has gaps or overlaps: sizes ", x.sizes(), ", strides ", strides);
  }
  return order;
}

// Reads sizes, strides and an offset as a view of `count` elements in a row.
Placement strided(const Call& c, int64_t count) {
  const Dims strides = c.integers("stride");
  const Dims sizes = c.integers("size");
  Placement placement{{{c.has("storage_offset") ? c.integer("storage_offset") : 0}, {}}, sizes};
  check(strides.size() == placement.sizes.size() && std::ranges::all_of(strides, [](int64_t s) { return s >= 0; }),
        "got strides ", strides, ", expected one for each of the sizes ", placement.sizes, ", with none negative");
  const bool empty = element_count(placement.sizes) == 0;
  int64_t last = placement.map.start[0];
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    placement.map.steps.push_back({strides[axis]});
    if (!empty) last = checked_add(last, checked_mul(placement.sizes[axis] - 1, strides[axis]));
  }
  if (!empty && (placement.map.start[0] < 0 || last >= count)) {
    fail(ErrorKind::Unsupported, "the view reaches outside the input's ", count, " elements");
  }
  return placement;
}

Val as_strided(const Call& c) {
  const Val x = c.self();
  return view(flatten(permute(x, memory_order(x, c.integers("traced_stride")))), strided(c, x.count()));
}

Val as_strided_scatter(const Call& c) {
  const Val x = c.self();
  const Placement placement = strided(c, x.count());
  if (const Layout seen{placement.sizes, c.integers("stride")}; may_overlap_itself(seen)) {
    fail(ErrorKind::Unsupported, "the view may overlap itself: sizes ", seen.sizes, ", strides ", seen.strides);
  }

  const Dims order = memory_order(x, c.integers("traced_stride"));
  Dims inverse(order.size());
  for (int64_t position = 0; position < x.rank(); ++position) inverse[order[position]] = position;
  const Val memory = permute(x, order);
  const Val written = overwrite(flatten(memory), placement, cast(c.tensor("src"), x.dtype()));
  return permute(reshape(written, memory.sizes()), inverse);
}

}  // namespace

void add_views(Registry& table) {
  constexpr Traits kReversible{TakesComplex, ReversibleView};
  constexpr Traits kScatter{TakesComplex, Assembles, LeftToPyTorch};
  const auto identity = [](const Call& c) { return c.self(); };
  table.add("alias(self)", kReversible, identity);
  table.add("contiguous lift_fresh(self)", TakesComplex, identity);
  table.add("clone(self)", {TakesComplex, Elementwise, LeftToPyTorch}, identity);
  table.add("lift_fresh_copy(self)", {TakesComplex, LeftToPyTorch}, identity);
  table.add("detach(self)", {TakesComplex, StopsGradient}, identity);
  table.add("view(self, size)", kReversible, reshaped);
  table.add("_unsafe_view(self, size)", {TakesComplex, LeftToPyTorch}, reshaped);
  table.add("reshape _reshape_alias(self, size)", TakesComplex, reshaped);
  table.add("expand(self, size)", TakesComplex, expanded);
  table.add("permute(self, dims)", kReversible, permuted);
  table.add("t(self)", kReversible, [](const Call& c) {
    const Val x = expect_rank(c.self(), "input", 0, 2);
    return transpose(x, 0, x.rank() == 2 ? 1 : 0);
  });
  table.add("transpose.int(self, dim0, dim1)", kReversible, [](const Call& c) {
    return transpose(c.self(), c.axis(c.self().rank(), "dim0"), c.axis(c.self().rank(), "dim1"));
  });
  table.add("squeeze(self) squeeze.dim squeeze.dims(self, dim)", kReversible, squeezed);
  table.add("unsqueeze(self, dim)", kReversible,
            [](const Call& c) { return unsqueeze(c.self(), c.axis(c.self().rank() + 1)); });
  table.add("flip(self, dims)", {TakesComplex, Preserved}, flipped);
  table.add("unfold(self, dim, size, step)", TakesComplex, [](const Call& c) {
    return unfold(c.self(), c.axis(c.self().rank()), c.integer("size"), c.integer("step"));
  });
  table.add("unfold_backward(grad, input_sizes, dim, size, step)", TakesComplex, unfold_backward);
  table.add("split.Tensor(self, split_size, dim) split_with_sizes(self, split_sizes, dim)", TakesComplex, split);
  table.add("unsafe_split.Tensor(self, split_size, dim) unsafe_split_with_sizes(self, split_sizes, dim)",
            {TakesComplex, LeftToPyTorch}, split);
  table.add("unbind.int(self, dim)", TakesComplex, unbind);
  table.add("narrow(self, dim, start, length)", TakesComplex, read_view<narrowed>);
  table.add("slice.Tensor[scatter=slice_scatter](self, dim, start, end, step)", TakesComplex, read_view<sliced>);
  table.add("select.int[scatter=select_scatter](self, dim, index)", TakesComplex, read_view<selected>);
  table.add("diagonal[scatter=diagonal_scatter](self, offset, dim1, dim2)", TakesComplex, read_view<diagonal>);
  table.add("slice_scatter(self, src, dim, start, end, step)", kScatter, write_view<sliced>);
  table.add("select_scatter(self, src, dim, index)", kScatter, write_view<selected>);
  table.add("diagonal_scatter(self, src, offset, dim1, dim2)", kScatter, write_view<diagonal>);
  table.add("slice_backward(grad, input_sizes, dim, start, end, step)", {Assembles, TakesComplex},
            view_backward<sliced>);
  table.add("select_backward(grad, input_sizes, dim, index)", {Assembles, TakesComplex}, view_backward<selected>);
  table.add("diagonal_backward(grad, input_sizes, offset, dim1, dim2)", {Assembles, TakesComplex},
            view_backward<diagonal>);
  table.add("weft.as_strided(self, traced_stride, size, stride, storage_offset)", TakesComplex, as_strided);
  table.add("weft.as_strided_scatter(self, traced_stride, src, size, stride, storage_offset)",
            {TakesComplex, Assembles}, as_strided_scatter);
  table.add("diag_embed(self, offset, dim1, dim2)", TakesComplex, diag_embed);
}

}  // namespace weft::ops
