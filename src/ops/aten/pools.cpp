// Max and average pooling in two and three dimensions. PyTorch writes the 1-D pools as 2-D ones.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/spatial.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

class Pool {
 public:
  static Pool sliding(const Call& c) {
    Pool pool(c);
    const auto spatial = [&](Name name, int64_t least, int64_t rest) {
      return to_spatial(c.integers(name, pool.rank_), name, least, rest);
    };
    prim::PoolWindow& w = pool.window_;
    w.kernel = spatial("kernel_size", 1, 1);
    w.stride = c.integers("stride").empty() ? w.kernel : spatial("stride", 1, 1);
    w.padding = spatial("padding", 0, 0);
    if (c.has("dilation")) w.dilation = spatial("dilation", 1, 1);
    for (size_t d = 0; d < 3; ++d) pool.out_[d + 2] = pool.window_count(d, c.flag("ceil_mode"));
    return pool;
  }

  // A backward op has the output's sizes from its tangent.
  static Pool adaptive(const Call& c) {
    Pool pool(c);
    const Val g = expect_rank(c.optional_tensor("grad"), "gradient", pool.x_.rank());
    const Dims output = g ? part(g.sizes(), g.rank() - pool.rank_, g.rank()) : c.integers("output_size", pool.rank_);
    const Spatial counts = to_spatial(output, "output size", 0, 1);
    std::ranges::copy(counts, pool.out_.begin() + 2);
    prim::PoolWindow even = pool.window_;
    for (size_t d = 0; d < 3; ++d) {
      checked_mul(pool.in_[d + 2], counts[d] + 1);  // what finding a window's bounds multiplies
      const bool divides = counts[d] > 0 && pool.in_[d + 2] % counts[d] == 0;
      pool.window_.adaptive |= !divides;
      if (divides) even.kernel[d] = even.stride[d] = pool.in_[d + 2] / counts[d];
    }
    if (!pool.window_.adaptive) pool.window_ = even;
    return pool;
  }

  Vals maxima() const {
    const Vals results =
        emit(x_.program(), prim::MaxPool{window_}, {reshape(x_, in_)}, {{x_.dtype(), out_}, {DType::I64, out_}});
    return {reshape(results[0], output_sizes()), reshape(results[1], output_sizes())};
  }

  Val maxima_backward(const Call& c) const {
    const Val positions = c.tensor("indices");
    expect_dtype(expect_sizes(positions, "indices", output_sizes()), "indices", DType::I64);
    const Val dx = emit_sum(prim::MaxPoolBackward{window_}, {gradient(c.grad()), reshape(positions, out_)}, in_);
    return cast(reshape(dx, x_.sizes()), x_.dtype());
  }

  Val averages(Val divisors) const {
    const Val x = reshape(x_, in_);
    const Val sums = is_global() ? sum(x, {2, 3, 4}) : emit_sum(prim::SumPool{window_}, {x}, out_);
    const Val y = is_float(x.dtype()) ? sums / divisors : apply("trunc_divide", {sums, divisors});
    return cast(reshape(y, output_sizes()), x.dtype());
  }

  Val averages_backward(Val g, Val divisors) const {
    const Val shares = gradient(g) / divisors;
    const Val dx = is_global() ? expand(shares, in_) : emit_sum(prim::SumPoolBackward{window_}, {shares}, in_);
    return cast(reshape(dx, x_.sizes()), x_.dtype());
  }

  // How many elements each window holds, as int64 that broadcasts to the output.
  Val window_sizes(bool count_padding) const {
    Val sizes = number(x_.program(), 1);
    for (size_t d = 0; d < 3; ++d) sizes = sizes * window_lengths(d, count_padding);
    return sizes;
  }

 private:
  explicit Pool(const Call& c)
      : rank_(c.integer("rank")),
        x_(expect_rank(c.self(), "input", rank_ + 1, rank_ + 2)),
        in_(to_5d(x_.sizes(), rank_)),
        out_(in_) {
    check(x_.dtype() != DType::Bool, "got a bool input, expected integers or floats");
    check(element_count(part(in_, 2, 5)) > 0, "got input ", x_, ", expected no spatial axis to be empty");
  }

  int64_t window_count(size_t d, bool ceil_mode) const {
    const int64_t size = in_[d + 2];
    const int64_t stride = window_.stride[d];
    const int64_t padding = window_.padding[d];
    check(padding <= window_.kernel[d] / 2, "got padding ", padding, ", expected at most half the kernel size ",
          window_.kernel[d]);
    const int64_t extent = window_extent(window_.kernel[d], window_.dilation[d]);
    const int64_t slack = checked_add(size, 2 * padding + (ceil_mode ? stride - 1 : 0)) - extent;
    check(slack >= 0, "got a window that spans ", extent, ", expected it to fit the padded input ", x_);
    if (padding > 0 && window_.dilation[d] > size) fail(ErrorKind::Unsupported, "a window may hold only padding");
    // The last window must start inside the input.
    return slack / stride + (slack / stride * stride < size + padding ? 1 : 0);
  }

  Val window_lengths(size_t d, bool count_padding) const {
    const int64_t size = in_[d + 2];
    const int64_t count = out_[d + 2];
    const Val position = along(iota(x_.program(), count), static_cast<int64_t>(d) + 2, 5);
    if (window_.adaptive) {
      return apply("trunc_divide", {position * size + (size + count - 1), count}) -
             apply("trunc_divide", {position * size, count});
    }
    const int64_t kernel = window_.kernel[d];
    const int64_t padding = window_.padding[d];
    const int64_t margin = count_padding ? padding : 0;
    if (margin == padding && (count - 1) * window_.stride[d] - padding + kernel <= size + margin) {
      return number(x_.program(), kernel);
    }
    const Val start = position * window_.stride[d] - padding;
    return minimum(start + kernel, size + margin) - maximum(start, -margin);
  }

  bool is_global() const {
    return !window_.adaptive && window_.padding == Spatial{} && std::ranges::equal(window_.kernel, part(in_, 2, 5));
  }

  Dims output_sizes() const { return joined(part(x_.sizes(), 0, x_.rank() - rank_), part(out_, 5 - rank_, 5)); }

  Val gradient(Val g) const {
    expect_dtype(expect_sizes(g, "gradient", output_sizes()), "gradient", expect_float(x_, "input").dtype());
    return reshape(widen(g), out_);
  }

  int64_t rank_;
  Val x_;
  Dims in_, out_;
  prim::PoolWindow window_{{1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {1, 1, 1}, false};
};

Val divisors(const Call& c, const Pool& pool) {
  if (!c.has("divisor_override")) return pool.window_sizes(c.flag("count_include_pad", false));
  check(c.integer("divisor_override") != 0, "got a divisor of 0, expected any other");
  return number(c.program(), c.integer("divisor_override"));
}

Pool pool_of(const Call& c) { return c.has("kernel_size") ? Pool::sliding(c) : Pool::adaptive(c); }
Vals max_pool(const Call& c) { return pool_of(c).maxima(); }
Val max_pool_backward(const Call& c) { return pool_of(c).maxima_backward(c); }
Vals max_pool_rule(const Forward& f) { return f.backward({{"indices", f.results[1]}}); }

Val avg_pool(const Call& c) {
  const Pool pool = pool_of(c);
  return pool.averages(divisors(c, pool));
}

Val avg_pool_backward(const Call& c) {
  const Pool pool = pool_of(c);
  return pool.averages_backward(c.grad(), divisors(c, pool));
}

}  // namespace

void add_pools(Registry& table) {
  // The traits give the strides in three dimensions.
  const auto add = [&](Name in_2d, Name in_3d, Name arguments, Traits traits, auto decompose) {
    table.add(text(in_3d, "[rank=3](", arguments, ")"), traits, decompose);
    traits.strides = Image;
    table.add(text(in_2d, "[rank=2](", arguments, ")"), traits, decompose);
  };
  constexpr Name kMax = "self, kernel_size, stride, padding, dilation, ceil_mode";
  constexpr Name kAverage = "self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override";
  constexpr Traits kSum{Summing, Multilinear};
  add("max_pool2d_with_indices", "max_pool3d_with_indices", kMax, {Volume, max_pool_rule}, max_pool);
  add("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward", text("grad, ", kMax, ", indices"), Volume,
      max_pool_backward);
  add("adaptive_max_pool2d", "adaptive_max_pool3d", "self, output_size", max_pool_rule, max_pool);
  add("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward", "grad, self, indices", {}, max_pool_backward);
  add("avg_pool2d", "avg_pool3d", kAverage, kSum, avg_pool);
  add("avg_pool2d_backward", "avg_pool3d_backward", text("grad, ", kAverage), kSum, avg_pool_backward);
  add("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "self, output_size", kSum, avg_pool);
  add("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "grad, self", kSum, avg_pool_backward);
}

}  // namespace weft::ops
