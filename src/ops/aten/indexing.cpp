// Ops that read or write by index tensors.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

bool is_mask(Val index) { return index && (index.dtype() == DType::Bool || index.dtype() == DType::U8); }

Selection advanced(Val table, const Vals& indices) {
  if (std::ranges::any_of(indices, is_mask)) {
    fail(ErrorKind::Unsupported, "the number of elements that a mask selects is not known when the plan is made");
  }
  try {
    return Selection::advanced(table.sizes(), indices, true);
  } catch (const Error& error) {  // for indices of a wrong dtype, or that do not broadcast, PyTorch's is an Index error
    fail(error.kind() == ErrorKind::Value ? ErrorKind::Index : error.kind(), error.what());
  }
}

// x[..., mask] = value, for one mask and one value.
Val put_by_mask(Val x, int64_t axis, Val mask, Val value, bool accumulate) {
  if (axis + mask.rank() > x.rank() || part(x.sizes(), axis, axis + mask.rank()) != mask.sizes()) {
    fail(ErrorKind::Index, "got the mask ", mask, ", expected it to match ", x, " from axis ", axis, " on");
  }
  while (axis + mask.rank() < x.rank()) mask = unsqueeze(mask, mask.rank());
  value = reshape(value, {});
  return where(cast(mask, DType::Bool), accumulate ? x + value : value, x);
}

Val index_put(const Call& c) {
  const Val x = c.tensor(0);
  const Vals indices = c.tensors(1, true);
  Val values = c.operand(2);
  values = values.rank() == 0 ? cast(values, x.dtype()) : expect_dtype(values, "values", x.dtype());
  const auto mask = std::ranges::find_if(indices, is_mask);
  if (mask != indices.end() && values.count() == 1 &&
      std::ranges::count_if(indices, [](Val index) { return static_cast<bool>(index); }) == 1) {
    return put_by_mask(x, mask - indices.begin(), *mask, values, c.flag(3));
  }
  const Selection selection = advanced(x, indices);
  while (values.rank() > std::ssize(selection.sizes) && values.size(0) == 1) {
    values = reshape(values, part(values.sizes(), 1, values.rank()));
  }
  return scatter(x, selection, values, c.flag(3) ? Combine::Add : Combine::Replace);
}

// For ops that begin (x, axis, index), where the index names whole slices.
Selection slices(const Call& c, bool wraps_negative = false) {
  const Val x = c.tensor(0);
  if (c.tensor(2).rank() > 1 && !c.name_has("fill")) {
    fail(ErrorKind::Index, "got indices ", c.tensor(2), ", expected a vector");
  }
  const Val index = flatten(expect_rank(c.tensor(2), "indices", 0, 1));
  return Selection::slices(at_least_1d(x).sizes(), c.axis(1, x.rank()), index, wraps_negative);
}

// For ops that begin (x, axis, index), where the index names single elements.
Selection elements(const Call& c) {
  const Val x = c.tensor(0);
  return Selection::elements(at_least_1d(x).sizes(), c.axis(1, x.rank()), at_least_1d(c.tensor(2)));
}

Val source_slices(const Call& c, const Selection& selection) {
  return expect_sizes(at_least_1d(expect_dtype(c.tensor(3), "source", c.tensor(0).dtype())), "source", selection.sizes);
}

// A number, or as much of a tensor as the indices cover.
Val source_elements(const Call& c, const Selection& selection) {
  const DType dtype = c.tensor(0).dtype();
  if (c.name_has(".value")) return fill_value(c.number(3), dtype);
  const Val source = at_least_1d(expect_dtype(c.tensor(3), "source", dtype));
  if (element_count(selection.sizes) == 0) return zeros(source, selection.sizes);
  check(std::ranges::equal(selection.sizes, source.sizes(), std::less_equal{}), "got the source ", source,
        ", expected the rank of the indices ", selection.sizes, " and no smaller sizes");
  return view(source, {Placement::whole(source.sizes()).map, selection.sizes});
}

Val scatter_into(Val x, const Selection& selection, Val updates, Combine combine) {
  return reshape(scatter(at_least_1d(x), selection, updates, combine), x.sizes());
}

Val scatter_elements(const Call& c) {
  Combine combine = c.name() == "scatter_add" ? Combine::Add : Combine::Replace;
  if (c.has(4)) {
    const std::string& how = c.string(4);
    check(how == "add" || how == "multiply", "got reduce '", how, "', expected 'add' or 'multiply'");
    combine = how == "add" ? Combine::Add : Combine::Multiply;
  }
  const Selection selection = elements(c);
  return scatter_into(c.tensor(0), selection, source_elements(c, selection), combine);
}

// For ops whose arguments 4 and 5 are `reduce` and `include_self`.
Val scatter_reduce(const Call& c, const Selection& selection, Val updates) {
  const std::string& how = c.string(4);
  check(how == "sum" || how == "mean" || how == "prod" || how == "amax" || how == "amin", "got reduce '", how,
        "', expected 'sum', 'mean', 'prod', 'amax' or 'amin'");
  const DType dtype = updates.dtype();
  Val x = widen(c.tensor(0));
  updates = widen(updates);
  Combine combine = how == "prod" ? Combine::Multiply : Combine::Add;
  Val start = full(c.program(), {}, how == "prod" ? 1 : 0, x.dtype());
  if (how == "amax" || how == "amin") {
    combine = how == "amax" ? Combine::Max : Combine::Min;
    start = updates;  // any one of them will do
  }
  if (!c.flag(5)) x = scatter_into(x, selection, start, Combine::Replace);
  x = scatter_into(x, selection, updates, combine);
  if (how != "mean") return cast(x, dtype);

  const Val own = full(c.program(), x.sizes(), c.flag(5), DType::I64);
  const Val counts = maximum(scatter_into(own, selection, number(c.program(), 1), Combine::Add), 1);
  return cast(is_float(dtype) ? x / counts : apply("floor_divide", {cast(x, DType::I64), counts}), dtype);
}

Val index_select(const Call& c) {
  const Val x = c.tensor(0);
  const Val result = gather(at_least_1d(x), slices(c));
  return x.rank() == 0 ? reshape(result, {}) : result;
}

Val put(const Call& c) {
  const Val x = c.tensor(0);
  const Val source = expect_dtype(c.tensor(2), "source", x.dtype());
  if (source.count() != c.tensor(1).count()) {
    fail(ErrorKind::Index, "got the source ", source, ", expected one element for each of the indices ", c.tensor(1));
  }
  const Selection places = Selection::slices({x.count()}, 0, flatten(c.tensor(1)), true);
  return reshape(scatter(flatten(x), places, flatten(source), c.flag(3) ? Combine::Add : Combine::Replace), x.sizes());
}

Val embedding(const Call& c) {
  const Val weight = expect_rank(c.tensor(0), "weight", 2);
  return gather(weight, Selection::slices(weight.sizes(), 0, c.tensor(1)));
}

Val embedding_backward(const Call& c) {
  const Val given = expect_rank(expect_float(c.tensor(0), "gradient"), "gradient", 1, INT64_MAX);
  const Val indices = c.tensor(1);
  const Dims sizes{c.integer(2), given.size(-1)};
  const Selection rows = Selection::slices(sizes, 0, indices);
  Val g = widen(expect_sizes(given, "gradient", rows.sizes));
  if (c.flag(4)) {
    const Selection words = Selection::slices({sizes[0]}, 0, indices);
    const Val counts = scatter(zeros(g, {sizes[0]}), words, number(c.program(), 1), Combine::Add);
    g = g / unsqueeze(gather(counts, words), indices.rank());
  }
  if (c.integer(3) >= 0) g = where(unsqueeze(eq(indices, c.integer(3)), indices.rank()), 0, g);
  return cast(scatter(zeros(g, sizes), rows, g, Combine::Add), given.dtype());
}

}  // namespace

void add_indexing(Registry& table) {
  table.add(
      "index.Tensor _unsafe_index.Tensor",
      [](const Call& c) { return gather(c.tensor(0), advanced(c.tensor(0), c.tensors(1, true))); }, Takes::Complex);
  table.add("index_select", index_select, Takes::Complex);
  table.add(
      "gather",
      [](const Call& c) { return reshape(gather(at_least_1d(c.tensor(0)), elements(c)), c.tensor(2).sizes()); },
      Takes::Complex);
  table.add("take", [](const Call& c) {
    return gather(flatten(c.tensor(0)), Selection::slices({c.tensor(0).count()}, 0, c.tensor(1), true));
  });
  table.add("embedding", embedding);
  table.add("embedding_dense_backward", embedding_backward);

  table.add("index_put _unsafe_index_put _index_put_impl", index_put);
  table.add("put", put);
  table.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add", scatter_elements);
  table.add("scatter_reduce.two", [](const Call& c) {
    const Selection selection = elements(c);
    return scatter_reduce(c, selection, source_elements(c, selection));
  });
  table.add("index_reduce", [](const Call& c) {
    const Selection selection = slices(c);
    return scatter_reduce(c, selection, source_slices(c, selection));
  });
  table.add("index_add", [](const Call& c) {
    const Selection selection = slices(c);
    const Val source = widen(source_slices(c, selection));
    return scatter_into(c.tensor(0), selection, source * fill_value(c.number(4), source.dtype()), Combine::Add);
  });
  table.add("index_copy", [](const Call& c) {
    const Selection selection = slices(c);
    const Val source = at_least_1d(c.tensor(3));
    const int64_t axis = c.axis(1, c.tensor(0).rank());
    if (axis < source.rank() && source.size(axis) != c.tensor(2).count()) {
      fail(ErrorKind::Index, "got the source ", source, ", expected one slice for each of the indices ", c.tensor(2));
    }
    return scatter_into(c.tensor(0), selection, source_slices(c, selection), Combine::Replace);
  });
  table.add("index_fill.int_Scalar index_fill.int_Tensor", [](const Call& c) {
    return scatter_into(c.tensor(0), slices(c, true), fill_value(c.number(3), c.tensor(0).dtype()), Combine::Replace);
  });
}

}  // namespace weft::ops
