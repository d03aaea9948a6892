// The panels of queries and of scores.
#include "devices/cpu/kernels/attention/attention.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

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
  by_one = offsets_of(std::max({width, value_width, kBlockKeys}), 1);
  by_width = offsets_of(kBlockKeys, width);
  by_value_width = offsets_of(kBlockKeys, value_width);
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
  multiply<T>({packed_keys, problem.by_width.data(), problem.by_one.data()}, {query_panel, kPanel<T>},
              {scores.data, scores.stride, mask.has_value()}, keys.size(), problem.width);
  if (!problem.causal) return;
  for (int64_t key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
    std::fill_n(scores.data + (key - keys.begin) * scores.stride, std::min(key - queries.begin, kPanel<T>),
                kMinusInfinity<T>);
  }
}

template void read_panel(const HeadMatrix&, Range, float, float*);
template void read_panel(const HeadMatrix&, Range, double, double*);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const float*, Range, const float*,
                          Range, Strided<float>);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const double*, Range,
                          const double*, Range, Strided<double>);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
