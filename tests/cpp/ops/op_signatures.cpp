// How to draw the arguments of element-wise ops, reductions, views, indexing and factories. A draw need not be valid:
// one that the op refuses is drawn again. Arguments that say where a tensor lives are left off the end.
#include <algorithm>

#include "ops/builder/views.h"
#include "ops/op_sample.h"

namespace weft::test::op_signatures {
namespace {

using ops::with_size;
using Draw = std::function<Argument(Sample&)>;

std::function<Arguments(Sample&)> listed(std::vector<Draw> draws) {
  return [draws = std::move(draws)](Sample& s) {
    Arguments args;
    for (const Draw& draw : draws) args.push_back(draw(s));
    return args;
  };
}

Draw one_of(Arguments choices) {
  return [choices = std::move(choices)](Sample& s) { return choices[s.rng.integer(0, std::ssize(choices) - 1)]; };
}

Draw between(int64_t low, int64_t high) {
  return [=](Sample& s) { return s.rng.integer(low, high); };
}

Draw maybe(Draw draw) {
  return [draw = std::move(draw)](Sample& s) { return s.maybe(draw(s)); };
}

DType any_dtype(Sample& s) { return static_cast<DType>(s.rng.integer(0, static_cast<int64_t>(DType::F64))); }

Dims broadcastable(Sample& s) {
  Dims result = ops::part(s.sizes, s.flag() ? 0 : s.rng.integer(0, s.rank()), s.rank());
  for (int64_t& size : result) size = s.rng.chance(0.2) ? 1 : size;
  return result;
}

// Gives a 0-dim first operand some axes, and picks one.
int64_t some_axis(Sample& s) {
  if (s.sizes.empty()) s.sizes = s.shape(1, 4);
  return s.rng.integer(0, s.rank() - 1);
}

Argument x(Sample& s) { return s.awkward(s.sizes, s.dtype); }
Argument same(Sample& s) { return s.tensor(s.sizes); }
Argument unit(Sample& s) { return s.positive(s.sizes); }
Argument broadcast(Sample& s) { return s.tensor(broadcastable(s)); }
Argument other(Sample& s) { return s.awkward(broadcastable(s), s.rng.chance(0.3) ? any_dtype(s) : s.dtype); }
Argument mask(Sample& s) { return s.tensor(broadcastable(s), DType::Bool); }
Argument single(Sample& s) { return s.tensor({}); }
Argument several(Sample& s) { return Arguments{x(s), same(s), s.tensor(s.sizes, s.flag() ? s.dtype : any_dtype(s))}; }
Argument number(Sample& s) { return s.number(); }
Argument bound(Sample& s) { return s.name_has("Tensor") ? single(s) : number(s); }
Argument fraction(Sample& s) { return s.rng.real(0.1, 0.9); }
Argument flag(Sample& s) { return s.flag(); }
Argument none(Sample&) { return {}; }
Argument own_dtype(Sample& s) { return s.dtype; }
Argument dtype(Sample& s) { return s.rng.chance(0.3) ? Argument(any_dtype(s)) : Argument(); }
Argument sizes(Sample& s) { return s.sizes; }
Argument axis(Sample& s) { return s.rng.integer(-s.rank(), std::max<int64_t>(s.rank() - 1, 0)); }
Argument axes(Sample& s) { return ops::part(s.rng.permutation(s.rank()), 0, s.rng.integer(0, s.rank())); }
Argument order(Sample& s) { return s.rng.permutation(s.rank()); }

Argument regrouped(Sample& s) {
  Dims result = s.integers(s.rng.integer(1, 4), 1, 1);
  for (const int64_t size : s.sizes) result[s.rng.integer(0, std::ssize(result) - 1)] *= size;
  return s.flag() ? result : with_size(result, 0, -1);
}

// A view's own arguments, and the same view written to and differentiated.
void add_view(std::vector<Signature>& table, std::string_view names, const std::vector<Draw>& draws) {
  const auto draw = [view = std::string(names.substr(0, names.find(' '))), rest = listed(draws)](Sample& s) {
    const Arguments base{x(s)};
    const Arguments where = rest(s);
    if (s.name == view) return base + where;
    const Argument part = s.like(s.graph.op(view, base + where));
    return (s.name_has("scatter") ? base + Arguments{part} : Arguments{part, s.sizes}) + where;
  };
  table.push_back({names, draw});
}

Arguments split_with_sizes(Sample& s) {
  const int64_t along = some_axis(s);
  const int64_t cut = s.rng.integer(0, s.sizes[along]);
  return {x(s), Dims{cut, 0, s.sizes[along] - cut}, along};
}

// The input's traced strides, then a source to write if it takes one, and a view of its elements in a row.
Arguments strided(Sample& s) {
  s.sizes = s.integers(3, 3, 6);
  const Dims view = s.integers(2, 1, 3);
  const Arguments source = s.name_has("scatter") ? Arguments{s.tensor(view)} : Arguments{};
  return Arguments{x(s), Layout::dense(s.sizes, s.rng.permutation(3)).strides} + source +
         Arguments{view, s.integers(2, 1, 7), s.rng.integer(0, 4)};
}

// (x, axis, index, source), where the index names whole slices.
Arguments by_slices(Sample& s) {
  const int64_t along = some_axis(s);
  const int64_t count = s.rng.integer(0, 9);
  return {same(s), along, s.indices({count}, s.sizes[along]),
          s.name_has("fill") ? single(s) : s.tensor(with_size(s.sizes, along, count))};
}

// (x, axis, index, source), where the index names single elements.
Arguments by_elements(Sample& s) {
  const int64_t along = some_axis(s);
  Dims covered = with_size(s.sizes, along, s.rng.integer(1, 9));
  const Dims source = covered;
  for (int64_t& size : covered) size -= size > 1 && s.rng.chance(0.3) ? 1 : 0;
  return {same(s), along, s.indices(covered, s.sizes[along]), s.name_has("value") ? number(s) : s.tensor(source)};
}

// (x, a list of indices and None)
Arguments by_lists(Sample& s) {
  const int64_t surely = some_axis(s);
  const Dims block = s.integers(s.rng.integer(0, 2), 1, 4);
  Arguments indices;
  for (int64_t d = 0; d < s.rank(); ++d) {
    const auto size = static_cast<double>(s.sizes[d]);
    indices.push_back(d == surely || s.rng.chance(0.3) ? s.tensor(block, DType::I64, {-size, size - 1}) : Argument());
  }
  return {same(s), indices};
}

Arguments index_put(Sample& s) {
  if (s.rng.chance(0.2)) return {x(s), Arguments{s.tensor(s.sizes, DType::Bool)}, single(s), s.flag()};
  const Arguments selection = by_lists(s);
  return selection + Arguments{s.like(s.graph.op("index.Tensor", selection)), s.flag()};
}

std::function<Arguments(Sample&)> followed(Arguments (*first)(Sample&), std::vector<Draw> draws) {
  return [first, rest = listed(std::move(draws))](Sample& s) {
    const Arguments head = first(s);
    return head + rest(s);
  };
}

Arguments shuffle(Sample& s) {
  const int64_t factor = s.rng.integer(1, 3);
  s.sizes = s.integers(4, 1, 4);
  for (int64_t d = 1; d < 4; ++d) s.sizes[d] *= d == 1 ? factor * factor : factor;
  return {x(s), factor};
}

}  // namespace

Arguments formula_arguments(Sample& s, int operands) {
  Arguments args{x(s)};
  for (int i = 1; i < operands; ++i) args.push_back(s.name_has("Scalar") || s.rng.chance(0.1) ? number(s) : other(s));
  return args + Arguments{number(s), number(s), number(s)};
}

std::vector<Signature> all() {
  const Draw approximation = one_of({"none", "tanh"});
  const Draw reduction = between(0, 2);
  const Draw combination = one_of({"sum", "mean", "prod", "amax", "amin"});
  const Draw offset = between(-2, 2);
  const Draw length = between(0, 40);

  std::vector<Signature> table{
      {"div.Tensor_mode div.Scalar_mode", listed({x, other, one_of({{}, "floor", "trunc"})})},
      {"clamp", listed({x, maybe(number), maybe(number)})},
      {"clamp.Tensor", listed({x, maybe(other), maybe(other)})},
      {"clamp_min.Tensor clamp_max.Tensor copy", listed({x, other})},
      {"masked_fill.Scalar", listed({x, mask, number})},
      {"masked_fill.Tensor", listed({x, mask, single})},
      {"where.self", listed({mask, x, other})},
      {"tril triu round.decimals", listed({x, offset})},
      {"gelu", listed({x, approximation})},
      {"gelu_backward", listed({same, x, approximation})},
      {"leaky_relu_backward", listed({same, x, number, flag})},
      {"elu_backward", listed({same, fraction, fraction, fraction, flag, x})},
      {"_prelu_kernel_backward", listed({same, x, broadcast})},
      {"glu", listed({x, axis})},
      {"glu_backward",
       [](Sample& s) {
         const Arguments args{x(s), axis(s)};
         return Arguments{s.like(s.forward(args))} + args;
       }},
      {"_softmax _log_softmax", listed({x, axis, flag})},
      {"_safe_softmax cumsum", listed({x, axis, dtype})},
      {"_softmax_backward_data _log_softmax_backward_data", listed({same, unit, axis, own_dtype})},

      {"mse_loss soft_margin_loss", listed({x, same, reduction})},
      {"huber_loss smooth_l1_loss", listed({x, same, reduction, fraction})},
      {"mse_loss_backward soft_margin_loss_backward", listed({broadcast, x, same, reduction})},
      {"huber_loss_backward smooth_l1_loss_backward", listed({broadcast, x, same, reduction, fraction})},
      {"binary_cross_entropy", listed({unit, unit, maybe(broadcast), reduction})},
      {"binary_cross_entropy_backward", listed({broadcast, unit, unit, maybe(broadcast), reduction})},
      {"binary_cross_entropy_with_logits", listed({x, unit, maybe(broadcast), maybe(broadcast), reduction})},

      {"max min any all count_nonzero log_sigmoid_forward squeeze sym_numel alias clone contiguous detach lift_fresh "
       "lift_fresh_copy t trace zero",
       listed({x})},
      {"sum mean _to_copy zeros_like ones_like empty_like rand_like randn_like", listed({x, dtype})},
      {"sum.dim_IntList nansum mean.dim", listed({x, maybe(axes), flag, dtype})},
      {"prod", listed({same, dtype})},
      {"prod.dim_int", listed({same, axis, flag, dtype})},
      {"cumprod", listed({same, axis, dtype})},
      {"amax amin any.dims all.dims logsumexp count_nonzero.dim_IntList", listed({x, axes, flag})},
      {"argmax argmin aminmax", listed({x, maybe(axis), flag})},
      {"max.dim min.dim any.dim all.dim sort", listed({x, axis, flag})},
      {"sort.stable", listed({x, flag, axis, flag})},
      {"topk kthvalue", listed({x, between(0, 4), axis, flag, flag})},
      {"var.correction std.correction", listed({x, maybe(axes), maybe(between(0, 2)), flag})},
      // With an infinity among the values, their order decides whether this mean is infinite or NaN, as in PyTorch.
      {"var_mean.correction std_mean.correction", listed({same, maybe(axes), maybe(between(0, 2)), flag})},
      {"norm.Scalar", listed({x, maybe(between(0, 3))})},
      {"linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype",
       listed({x, one_of({0, 1, 2, 2, 3.5, -1, ops::kInfinity, -ops::kInfinity}), axes, flag, dtype})},

      {"median nanmedian frexp.Tensor _is_any_true _is_all_true", listed({x})},
      {"median.dim nanmedian.dim mode cummax cummin logcumsumexp _logcumsumexp", listed({x, axis, flag})},
      {"nonzero_static", listed({x, length, offset})},
      {"histc", listed({same, between(1, 9), one_of({-1, 0}), one_of({0, 0.5})})},
      {"weft.equal dist", listed({x, same, between(0, 3)})},
      {"renorm", listed({same, between(1, 3), axis, fraction})},
      {"polygamma", listed({between(0, 3), unit})},
      {"mvlgamma", listed({x, between(1, 3)})},
      {"rot90", listed({x, offset, one_of({Dims{0, 1}, Dims{-1, 0}})})},

      {"view _unsafe_view reshape _reshape_alias", listed({x, regrouped})},
      {"expand", listed({broadcast, sizes})},
      {"narrow", listed({x, axis, offset, between(0, 2)})},
      {"permute", listed({x, order})},
      {"transpose.int", listed({x, axis, axis})},
      {"squeeze.dim unsqueeze unbind.int sym_size.int", listed({x, axis})},
      {"squeeze.dims flip", listed({x, axes})},
      {"split.Tensor unsafe_split.Tensor", listed({x, between(1, 20), axis})},
      {"split_with_sizes unsafe_split_with_sizes", split_with_sizes},
      {"diag_embed",
       [](Sample& s) {
         return Arguments{s.tensor(s.integers(2, 1, 9)), s.rng.integer(-2, 2), -1, 0};
       }},
      {"weft.as_strided weft.as_strided_scatter", strided},
      {"cat stack", listed({several, axis})},
      {"getitem", listed({several, offset})},
      {"repeat",
       [](Sample& s) {
         return Arguments{x(s), s.integers(s.rank() + s.rng.integer(0, 1), 1, 2)};
       }},
      {"roll",
       [](Sample& s) {
         return Arguments{x(s), s.integers(1, -9, 9), s.integers(s.flag(), -1, 0)};
       }},
      {"constant_pad_nd",
       [](Sample& s) {
         return Arguments{x(s), s.integers(2 * s.rng.integer(0, s.rank()), -1, 2), number(s)};
       }},
      {"pixel_shuffle pixel_unshuffle channel_shuffle", shuffle},

      {"index.Tensor _unsafe_index.Tensor", by_lists},
      {"index_put _unsafe_index_put _index_put_impl", index_put},
      {"index_select index_copy index_fill.int_Scalar index_fill.int_Tensor", by_slices},
      {"index_add", followed(by_slices, {number})},
      {"index_reduce", followed(by_slices, {combination, flag})},
      {"gather scatter.src scatter.value scatter_add", by_elements},
      {"scatter.reduce scatter.value_reduce", followed(by_elements, {one_of({"add", "multiply"})})},
      {"scatter_reduce.two", followed(by_elements, {combination, flag})},
      {"take",
       [](Sample& s) {
         return Arguments{x(s), s.indices(s.shape(0, 2), element_count(s.sizes))};
       }},

      {"zeros ones empty.memory_format rand randn", listed({sizes, own_dtype})},
      {"empty_strided empty_permuted", listed({sizes, order, own_dtype})},
      {"new_zeros new_ones new_empty", listed({single, sizes, dtype})},
      {"new_empty_strided", listed({single, sizes, order, dtype})},
      {"full", listed({sizes, number, maybe(own_dtype)})},
      {"full_like", listed({x, number, dtype})},
      {"clamp_min clamp_max fill.Scalar exponential", listed({x, number})},
      {"fill.Tensor", listed({x, single})},
      {"new_full", listed({single, sizes, number, dtype})},
      {"scalar_tensor", listed({number, own_dtype})},
      {"arange eye randperm", listed({length, maybe(own_dtype)})},
      {"arange.start eye.m", listed({between(0, 5), length, own_dtype})},
      {"arange.start_step", listed({number, length, number, own_dtype})},
      {"linspace*", listed({bound, bound, length, own_dtype})},
      {"logspace*", listed({bound, bound, length, one_of({2.0, 10.0}), own_dtype})},
      {"tril_indices triu_indices", listed({length, length, between(-9, 9)})},

      {"native_dropout", listed({x, fraction, maybe(flag)})},
      {"native_dropout_backward", listed({x, mask, number})},
      {"bernoulli", listed({unit, none})},
      {"bernoulli.p", listed({x, fraction})},
      {"bernoulli.Tensor", listed({x, unit})},
      {"uniform normal_functional", listed({x, number, number})},
      {"geometric cauchy log_normal", listed({x, fraction, fraction})},
      {"poisson _standard_gamma _sample_dirichlet",
       [](Sample& s) { return Arguments{s.tensor(s.sizes, s.dtype, {0.1, 30})}; }},
      {"binomial",
       [](Sample& s) { return Arguments{s.graph.op("floor", {s.tensor(s.sizes, s.dtype, {0, 90})}), unit(s)}; }},
      {"random random.to", listed({x, length})},
      {"random.from", listed({x, offset, maybe(one_of({9, INT64_MAX - 5}))})},
      {"normal.float_float", listed({number, fraction, sizes, none, own_dtype})},
      {"rrelu_with_noise_functional", listed({x, same, fraction, one_of({1}), flag})},
      {"rrelu_with_noise_backward", listed({same, x, unit, fraction, fraction, flag, flag})},
      {"normal.Tensor_Tensor", listed({broadcast, unit})},
      {"normal.Tensor_float", listed({same, fraction})},
      {"normal.float_Tensor", listed({fraction, unit})},
      {"randint", listed({length, sizes, own_dtype})},
      {"randint.low", listed({offset, length, sizes, own_dtype})},
      {"randint_like", listed({x, length, dtype})},
      {"randint_like.low_dtype", listed({x, offset, length, dtype})},

      {"sym.neg sym.sqrt sym.float sym.int sym.floor sym.ceil sym.not", listed({number})},
      {"sym.add sym.sub sym.mul sym.max sym.min sym.floordiv sym.mod sym.truediv sym.pow sym.and sym.or sym.eq sym.ne "
       "sym.lt sym.le sym.gt sym.ge",
       listed({number, number})},
  };
  add_view(table, "slice.Tensor slice_scatter slice_backward",
           {axis, maybe(offset), maybe(between(-2, 30)), between(1, 3)});
  add_view(table, "select.int select_scatter select_backward", {axis, offset});
  add_view(table, "diagonal diagonal_scatter diagonal_backward", {offset, axis, axis});
  add_view(table, "unfold unfold_backward", {axis, between(1, 3), between(1, 3)});
  return table;
}

}  // namespace weft::test::op_signatures
