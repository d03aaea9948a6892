// The products inside attention.
#include "devices/cpu/kernels/attention/attention.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <int kRows, class T>
HWY_INLINE void multiply_rows(const T* a, BlockStrides a_strides, Strided<const T> b, Strided<T> c, int64_t depth,
                              const T* keep) {
  Vec<T> low[kRows];
  Vec<T> high[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) low[r] = high[r] = splat(T{});
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a += a_strides.column, b.data += b.stride) {
    const Vec<T> b_low = load(b.data);
    const Vec<T> b_high = load(b.data + kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = splat(a[r * a_strides.row]);
      low[r] = hn::MulAdd(factor, b_low, low[r]);
      high[r] = hn::MulAdd(factor, b_high, high[r]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c.data += c.stride) {
    if (keep) {
      low[r] = hn::MulAdd(load(c.data), load(keep), low[r]);
      high[r] = hn::MulAdd(load(c.data + kLanes<T>), load(keep + kLanes<T>), high[r]);
    }
    store(low[r], c.data);
    store(high[r], c.data + kLanes<T>);
  }
}

}  // namespace

AttentionProblem::AttentionProblem(const KernelRequest& request, const prim::AttentionRule& rule, size_t first,
                                   size_t mask_input)
    : q(request.inputs[first]),
      k(request.inputs[first + 1]),
      v(request.inputs[first + 2]),
      scale(rule.scale.to_double()),
      causal(rule.causal) {
  if (mask_input < request.inputs.size()) mask.emplace(request.inputs[mask_input]);
  const Dims q_sizes = request.inputs[first].access.sizes();
  const Dims v_sizes = request.inputs[first + 2].access.sizes();
  heads = q_sizes[0] * q_sizes[1];
  heads_per_key_head = q_sizes[1] / v_sizes[1];
  queries = q_sizes[2];
  keys = v_sizes[2];
  width = q_sizes[3];
  value_width = v_sizes[3];
  parts = parts_for(static_cast<double>(heads * queries) * static_cast<double>(keys * (width + value_width)),
                    request.threads);
}

template <class T>
void multiply_panel(const T* a, BlockStrides a_strides, Strided<const T> b, Strided<T> c, int64_t rows, int64_t depth,
                    const T* keep) {
  constexpr int kMostRows = kVectorRegisters > 16 ? 8 : 6;
  while (rows > 0) {
    int64_t done = 1;
    // Four rows still fill the multipliers, but two do not, so eight are never cut as six and two.
    if (rows >= kMostRows && rows != kMostRows + 2) {
      multiply_rows<kMostRows>(a, a_strides, b, c, depth, keep);
      done = kMostRows;
    } else if (rows >= 4) {
      multiply_rows<4>(a, a_strides, b, c, depth, keep);
      done = 4;
    } else if (rows >= 2) {
      multiply_rows<2>(a, a_strides, b, c, depth, keep);
      done = 2;
    } else {
      multiply_rows<1>(a, a_strides, b, c, depth, keep);
    }
    rows -= done;
    a += done * a_strides.row;
    c.data += done * c.stride;
  }
}

template <class T>
void read_panel(const HeadMatrix& matrix, Range rows, T factor, T* panel) {
  const int64_t size = matrix.columns * kPanel<T>;
  if (rows.size() < kPanel<T>) std::fill_n(panel, size, T{});
  matrix.read_transposed(rows, panel, kPanel<T>);
  if (factor == 1) return;
  for (int64_t i = 0; i < size; i += kLanes<T>) store(hn::Mul(load(panel + i), splat(factor)), panel + i);
}

template <class T>
void score_panel(const AttentionProblem& problem, const std::optional<HeadMatrix>& mask, const T* query_panel,
                 Range queries, const T* packed_keys, Range keys, Strided<T> scores) {
  if (mask) {
    if (queries.size() < kPanel<T>) {
      for (int64_t j = 0; j < keys.size(); ++j) std::fill_n(scores.data + j * scores.stride, kPanel<T>, T{});
    }
    const HeadMatrix block{mask->at(0, keys.begin), mask->dtype, mask->strides, keys.size()};
    block.read_transposed(queries, scores.data, scores.stride);
  }
  multiply_panel<T>(packed_keys, {problem.width, 1}, {query_panel, kPanel<T>}, scores, keys.size(), problem.width,
                    mask ? kKeepAll<T>.data() : nullptr);
  if (!problem.causal) return;
  for (int64_t key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
    std::fill_n(scores.data + (key - keys.begin) * scores.stride, std::min(key - queries.begin, kPanel<T>),
                kMinusInfinity<T>);
  }
}

template void multiply_panel(const float*, BlockStrides, Strided<const float>, Strided<float>, int64_t, int64_t,
                             const float*);
template void multiply_panel(const double*, BlockStrides, Strided<const double>, Strided<double>, int64_t, int64_t,
                             const double*);
template void read_panel(const HeadMatrix&, Range, float, float*);
template void read_panel(const HeadMatrix&, Range, double, double*);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const float*, Range, const float*,
                          Range, Strided<float>);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const double*, Range,
                          const double*, Range, Strided<double>);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
