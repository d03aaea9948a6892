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
  const Val x = c.self();
  const Vals indices = c.tensors("indices", true);
  Val values = c.operand("values");
  values = values.rank() == 0 ? cast(values, x.dtype()) : expect_dtype(values, "values", x.dtype());
  const auto mask = std::ranges::find_if(indices, is_mask);
  if (mask != indices.end() && values.count() == 1 &&
      std::ranges::count_if(indices, [](Val index) { return static_cast<bool>(index); }) == 1) {
    return put_by_mask(x, mask - indices.begin(), *mask, values, c.flag("accumulate"));
  }
  const Selection selection = advanced(x, indices);
  while (values.rank() > std::ssize(selection.sizes) && values.size(0) == 1) {
    values = reshape(values, part(values.sizes(), 1, values.rank()));
  }
  return scatter(x, selection, values, c.flag("accumulate") ? Combine::Add : Combine::Replace);
}

// Where the index names whole slices.
Selection slices(const Call& c, bool wraps_negative = false) {
  const Val x = c.self();
  if (c.tensor("index").rank() > 1 && !c.has("value")) {
    fail(ErrorKind::Index, "got indices ", c.tensor("index"), ", expected a vector");
  }
  const Val index = flatten(expect_rank(c.tensor("index"), "indices", 0, 1));
  return Selection::slices(at_least_1d(x).sizes(), c.axis(x.rank()), index, wraps_negative);
}

// Where the index names single elements.
Selection elements(const Call& c) {
  const Val x = c.self();
  return Selection::elements(at_least_1d(x).sizes(), c.axis(x.rank()), at_least_1d(c.tensor("index")));
}

Val source_slices(const Call& c, const Selection& selection) {
  return expect_sizes(at_least_1d(expect_dtype(c.tensor("source"), "source", c.self().dtype())), "source",
                      selection.sizes);
}

// A number, or as much of a tensor as the indices cover.
Val source_elements(const Call& c, const Selection& selection) {
  const DType dtype = c.self().dtype();
  if (c.has("value")) return fill_value(c.number("value"), dtype);
  const Val source = at_least_1d(expect_dtype(c.tensor("src"), "source", dtype));
  if (element_count(selection.sizes) == 0) return zeros(source, selection.sizes);
  check(std::ranges::equal(selection.sizes, source.sizes(), std::less_equal{}), "got the source ", source,
        ", expected the rank of the indices ", selection.sizes, " and no smaller sizes");
  return view(source, {Placement::whole(source.sizes()).map, selection.sizes});
}

Val scatter_into(Val x, const Selection& selection, Val updates, Combine combine) {
  return reshape(scatter(at_least_1d(x), selection, updates, combine), x.sizes());
}

Val scatter_elements(const Call& c) {
  Combine combine = c.has("adds") ? Combine::Add : Combine::Replace;
  if (c.has("reduce")) {
    const std::string& how = c.string("reduce");
    check(how == "add" || how == "multiply", "got reduce '", how, "', expected 'add' or 'multiply'");
    combine = how == "add" ? Combine::Add : Combine::Multiply;
  }
  const Selection selection = elements(c);
  return scatter_into(c.self(), selection, source_elements(c, selection), combine);
}

Val scatter_reduce(const Call& c, const Selection& selection, Val updates) {
  const std::string& how = c.string("reduce");
  check(how == "sum" || how == "mean" || how == "prod" || how == "amax" || how == "amin", "got reduce '", how,
        "', expected 'sum', 'mean', 'prod', 'amax' or 'amin'");
  const DType dtype = updates.dtype();
  Val x = widen(c.self());
  updates = widen(updates);
  Combine combine = how == "prod" ? Combine::Multiply : Combine::Add;
  Val start = full(c.program(), {}, how == "prod" ? 1 : 0, x.dtype());
  if (how == "amax" || how == "amin") {
    combine = how == "amax" ? Combine::Max : Combine::Min;
    start = updates;  // any one of them will do
  }
  if (!c.flag("include_self")) x = scatter_into(x, selection, start, Combine::Replace);
  x = scatter_into(x, selection, updates, combine);
  if (how != "mean") return cast(x, dtype);

  const Val own = full(c.program(), x.sizes(), c.flag("include_self"), DType::I64);
  const Val counts = maximum(scatter_into(own, selection, number(c.program(), 1), Combine::Add), 1);
  return cast(is_float(dtype) ? x / counts : apply("floor_divide", {cast(x, DType::I64), counts}), dtype);
}

Val index_select(const Call& c) {
  const Val x = c.self();
  const Val result = gather(at_least_1d(x), slices(c));
  return x.rank() == 0 ? reshape(result, {}) : result;
}

Val put(const Call& c) {
  const Val x = c.self();
  const Val source = expect_dtype(c.tensor("source"), "source", x.dtype());
  if (source.count() != c.tensor("index").count()) {
    fail(ErrorKind::Index, "got the source ", source, ", expected one element for each of the indices ",
         c.tensor("index"));
  }
  const Selection places = Selection::slices({x.count()}, 0, flatten(c.tensor("index")), true);
  return reshape(scatter(flatten(x), places, flatten(source), c.flag("accumulate") ? Combine::Add : Combine::Replace),
                 x.sizes());
}

Val embedding(const Call& c) {
  const Val weight = expect_rank(c.tensor("weight"), "weight", 2);
  return gather(weight, Selection::slices(weight.sizes(), 0, c.tensor("indices")));
}

Val embedding_backward(const Call& c) {
  const Val given = expect_rank(expect_float(c.grad(), "gradient"), "gradient", 1, INT64_MAX);
  const Val indices = c.tensor("indices");
  const Dims sizes{c.integer("num_weights"), given.size(-1)};
  const Selection rows = Selection::slices(sizes, 0, indices);
  Val g = widen(expect_sizes(given, "gradient", rows.sizes));
  if (c.flag("scale_grad_by_freq")) {
    const Selection words = Selection::slices({sizes[0]}, 0, indices);
    const Val counts = scatter(zeros(g, {sizes[0]}), words, number(c.program(), 1), Combine::Add);
    g = g / unsqueeze(gather(counts, words), indices.rank());
  }
  if (c.integer("padding_idx") >= 0) g = where(unsqueeze(eq(indices, c.integer("padding_idx")), indices.rank()), 0, g);
  return cast(scatter(zeros(g, sizes), rows, g, Combine::Add), given.dtype());
}

Vals embedding_rule(const Forward& f) {
  return f.backward({{"num_weights", f.tensor("weight").size(0)},
                     {"padding_idx", f.has("padding_idx") ? f.integer("padding_idx") : -1},
                     {"scale_grad_by_freq", f.flag("scale_grad_by_freq", false)}});
}

}  // namespace

void add_indexing(Registry& table) {
  table.add("index.Tensor _unsafe_index.Tensor(self, indices)", {Indexed, TakesComplex, ReadsAllApart},
            [](const Call& c) { return gather(c.self(), advanced(c.self(), c.tensors("indices", true))); });
  table.add("index_select(self, dim, index)", {TakesComplex, ReadsAllApart}, index_select);
  table.add("gather(self, dim, index)", {TakesComplex, ReadsAllApart, LacksIndexError}, [](const Call& c) {
    return reshape(gather(at_least_1d(c.self()), elements(c)), c.tensor("index").sizes());
  });
  table.add("take(self, index)", {ReadsAllApart, TakesComplex}, [](const Call& c) {
    return gather(flatten(c.self()), Selection::slices({c.self().count()}, 0, c.tensor("index"), true));
  });
  table.add("embedding[backward=embedding_dense_backward](weight, indices, padding_idx, scale_grad_by_freq)",
            embedding_rule, embedding);
  table.add("embedding_dense_backward(grad, indices, num_weights, padding_idx, scale_grad_by_freq)",
            embedding_backward);

  table.add("index_put _unsafe_index_put _index_put_impl(self, indices, values, accumulate)",
            {TakesComplex, Preserved, InWidest, Choice::Indices, WritesByIndex, ReadsRestApart}, index_put);
  table.add("put(self, index, source, accumulate)", {TakesComplex, Preserved, WritesByIndex, ReadsRestApart}, put);
  table.add(
      "scatter.src scatter.reduce(self, dim, index, src, reduce) scatter.value scatter.value_reduce(self, dim, index, "
      "value, reduce)",
      {TakesComplex, WritesByIndex, ReadsRestApart, LacksIndexError}, scatter_elements);
  table.add("scatter_add[adds](self, dim, index, src)",
            {TakesComplex, InWidest, WritesByIndex, ReadsRestApart, LacksIndexError}, scatter_elements);
  table.add("scatter_reduce.two(self, dim, index, src, reduce, include_self)",
            {WritesByIndex, ReadsRestApart, LacksIndexError}, [](const Call& c) {
              const Selection selection = elements(c);
              return scatter_reduce(c, selection, source_elements(c, selection));
            });
  table.add("index_reduce(self, dim, index, source, reduce, include_self)", {WritesByIndex, ReadsRestApart},
            [](const Call& c) {
              const Selection selection = slices(c);
              return scatter_reduce(c, selection, source_slices(c, selection));
            });
  table.add("index_add(self, dim, index, source, alpha)",
            {TakesComplex, WritesByIndex, ReadsRestApart, LacksIndexError}, [](const Call& c) {
              const Selection selection = slices(c);
              const Val source = widen(source_slices(c, selection));
              return scatter_into(c.self(), selection, source * fill_value(c.number("alpha"), source.dtype()),
                                  Combine::Add);
            });
  table.add("index_copy(self, dim, index, source)", {TakesComplex, WritesByIndex, ReadsRestApart}, [](const Call& c) {
    const Selection selection = slices(c);
    const Val source = at_least_1d(c.tensor("source"));
    const int64_t axis = c.axis(c.self().rank());
    if (axis < source.rank() && source.size(axis) != c.tensor("index").count()) {
      fail(ErrorKind::Index, "got the source ", source, ", expected one slice for each of the indices ",
           c.tensor("index"));
    }
    return scatter_into(c.self(), selection, source_slices(c, selection), Combine::Replace);
  });
  table.add("index_fill.int_Scalar index_fill.int_Tensor(self, dim, index, value)",
            {TakesComplex, Preserved, WritesByIndex, Choice::Slices}, [](const Call& c) {
              return scatter_into(c.self(), slices(c, true), fill_value(c.number("value"), c.self().dtype()),
                                  Combine::Replace);
            });
}

}  // namespace weft::ops
