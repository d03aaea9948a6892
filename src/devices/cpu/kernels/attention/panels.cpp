// The panels of queries and of scores.
#include "devices/cpu/kernels/attention/attention.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

AttentionProblem::AttentionProblem(const KernelRequest& request, const prim::AttentionRule& rule, size_t first,
                                   size_t mask_input)
    : q(request.inputs[first]),
      k(request.inputs[first + 1]),
      v(request.inputs[first + 2]),
      mask_input(mask_input),
      kept_scale(1 / (1 - rule.dropout)),
      scale(rule.scale.to_double()),
      causal(rule.causal) {
  if (mask_input + rule.extra_inputs() < request.inputs.size()) mask.emplace(request.inputs[mask_input]);
  if (rule.dropout != 0) kept.emplace(request.inputs.back());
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

template <class T>
void dropout_panel(const AttentionProblem& problem, const Launch& launch, int64_t head, Range queries, Range keys,
                   T* factors) {
  const HeadMatrix kept = problem.kept.value().matrix(launch.inputs.back(), head);
  const auto scale = static_cast<T>(problem.kept_scale);
  const int64_t count = keys.size();
  T rows[kPanel<T> * kBlockKeys];
  for (int64_t q = 0; q < queries.size(); ++q) {
    const char* const HWY_RESTRICT from = kept.at(queries.begin + q, keys.begin);
    T* const HWY_RESTRICT to = rows + q * kBlockKeys;
    if (kept.strides.column == 1) {
      for (int64_t j = 0; j < count; ++j) to[j] = static_cast<T>(from[j] != 0) * scale;
    } else {
      for (int64_t j = 0; j < count; ++j) to[j] = static_cast<T>(from[j * kept.strides.column] != 0) * scale;
    }
  }
  std::fill(rows + queries.size() * kBlockKeys, rows + kPanel<T> * kBlockKeys, T{});
  read_block(rows, sizeof(T) == sizeof(double) ? DType::F64 : DType::F32, {1, kBlockKeys}, factors, kPanel<T>, count,
             kPanel<T>);
}

template void dropout_panel(const AttentionProblem&, const Launch&, int64_t, Range, Range, float*);
template void dropout_panel(const AttentionProblem&, const Launch&, int64_t, Range, Range, double*);
template void read_panel(const HeadMatrix&, Range, float, float*);
template void read_panel(const HeadMatrix&, Range, double, double*);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const float*, Range, const float*,
                          Range, Strided<float>);
template void score_panel(const AttentionProblem&, const std::optional<HeadMatrix>&, const double*, Range,
                          const double*, Range, Strided<double>);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
