// Reduce, Scan and Sort.
#include <numeric>

#include "ops/reference/kernels.h"

namespace weft::reference {
namespace {

// The same elements, with `inner` axes moved to the end, so that each group or line is one stretch of a Dense.
Tensor with_innermost(const Tensor& tensor, const std::vector<bool>& inner) {
  Tensor moved{tensor.dtype, {}, tensor.data};
  for (const bool wanted : {false, true}) {
    for (size_t axis = 0; axis < inner.size(); ++axis) {
      if (inner[axis] != wanted) continue;
      moved.layout.sizes.push_back(tensor.sizes()[axis]);
      moved.layout.strides.push_back(tensor.data != nullptr ? tensor.strides()[axis] : 0);
    }
  }
  return moved;
}

Tensor with_innermost(const Tensor& tensor, int64_t axis) {
  std::vector<bool> inner(tensor.sizes().size());
  inner[axis] = true;
  return with_innermost(tensor, inner);
}

}  // namespace

void run(const prim::Reduce& reduce, Tensors in, Tensors out) {
  const Dims& sizes = out[0].sizes();
  std::vector<bool> reduced(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis) reduced[axis] = sizes[axis] == 1;

  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> x(with_innermost(in[0], reduced));
    const Dense<T> result(sizes);
    const Dense<T> squares(sizes);
    const int64_t groups = result.count();
    const int64_t length = x.count() / groups;
    for (int64_t group = 0; group < groups; ++group) {
      const T* values = &x[group * length];
      T total = values[0];
      for (int64_t i = 1; i < length; ++i) total = combine(reduce.kind, total, values[i]);
      if (reduce.kind == Reduction::Moments) {
        total /= static_cast<T>(length);
        for (int64_t i = 0; i < length; ++i) squares[group] += (values[i] - total) * (values[i] - total);
      }
      result[group] = total;
    }
    result.store(out[0]);
    if (reduce.kind == Reduction::Moments) squares.store(out[1]);
  });
}

void run(const prim::Scan& scan, Tensors in, Tensors out) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> x(with_innermost(in[0], scan.axis));
    const int64_t length = in[0].sizes()[scan.axis];
    for (int64_t first = 0, count = x.count(); first < count; first += length) {
      for (int64_t i = first + 1; i < first + length; ++i) x[i] = combine(scan.kind, x[i - 1], x[i]);
    }
    x.store(with_innermost(out[0], scan.axis));
  });
}

void run(const prim::Sort& sort, Tensors in, Tensors out) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Tensor values_out = with_innermost(out[0], sort.axis);
    const Dense<T> x(with_innermost(in[0], sort.axis));
    const Dense<T> values(values_out.sizes());
    const Dense<int64_t> positions(values_out.sizes());
    const int64_t length = in[0].sizes()[sort.axis];
    const int64_t kept = out[0].sizes()[sort.axis];
    const auto is_less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    Dims order(length);
    for (int64_t line = 0, lines = x.count() / length; line < lines; ++line) {
      const T* keys = &x[line * length];
      const auto comes_first = [&](int64_t a, int64_t b) {
        if (is_less(keys[a], keys[b])) return !sort.descending;
        return is_less(keys[b], keys[a]) ? sort.descending : a < b;
      };
      std::iota(order.begin(), order.end(), int64_t{0});
      std::ranges::sort(order, comes_first);
      for (int64_t i = 0; i < kept; ++i) {
        values[line * kept + i] = keys[order[sort.first + i]];
        positions[line * kept + i] = order[sort.first + i];
      }
    }
    values.store(values_out);
    positions.store(with_innermost(out[1], sort.axis));
  });
}

}  // namespace weft::reference
