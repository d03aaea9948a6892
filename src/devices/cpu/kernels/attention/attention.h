// What attention's kernels share. Scores are held transposed, as [key][query], in panels two vectors wide. A lane is
// then a query, so softmax needs no sums across lanes, and keys and values are only ever broadcast, never transposed.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "core/memory.h"
#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/simd/vector_math.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

template <class T>
inline constexpr int64_t kPanel = 2 * kLanes<T>;
template <class T>
inline constexpr T kMinusInfinity = -std::numeric_limits<T>::infinity();

inline constexpr int64_t kBlockKeys = 128;

// One head's matrix, of any dtype and strides.
struct HeadMatrix {
  char* data;
  DType dtype;
  BlockStrides strides;
  int64_t columns;

  char* at(int64_t row, int64_t column = 0) const {
    return data + (row * strides.row + column * strides.column) * size_of(dtype);
  }
  template <class T>
  void read(Range rows, T* to, int64_t stride) const {
    read_block(at(rows.begin), dtype, strides, to, stride, rows.size(), columns);
  }
  template <class T>
  void read_transposed(Range rows, T* to, int64_t stride) const {
    read_block(at(rows.begin), dtype, {strides.column, strides.row}, to, stride, columns, rows.size());
  }
  // These two do nothing for an output that is not wanted.
  template <class T>
  void write(Range rows, const T* from, int64_t stride) const {
    if (data) write_block(from, stride, at(rows.begin), dtype, strides, rows.size(), columns);
  }
  template <class T>
  void write_transposed(Range rows, const T* from, int64_t stride) const {
    if (data) write_block(from, stride, at(rows.begin), dtype, {strides.column, strides.row}, columns, rows.size());
  }
};

// An operand of [batch, head, row] or [batch, head, row, column].
class HeadTensor {
 public:
  explicit HeadTensor(const OperandSpec& operand) : dtype_(operand.dtype), layout_(operand.access.layout()) {
    layout_.sizes.resize(4, 1);
    layout_.strides.resize(4, 0);
  }

  // `head` counts through the whole batch.
  HeadMatrix matrix(void* data, int64_t head) const {
    const Dims& strides = layout_.strides;
    const int64_t offset = head / layout_.sizes[1] * strides[0] + head % layout_.sizes[1] * strides[1];
    return {data ? static_cast<char*>(data) + offset * size_of(dtype_) : nullptr,
            dtype_,
            {strides[2], strides[3]},
            layout_.sizes[3]};
  }

 private:
  DType dtype_;
  Layout layout_;
};

struct AttentionProblem {
  // q, k and v are the inputs from `first`; the mask, if any, is input `mask_input`.
  AttentionProblem(const KernelRequest& request, const prim::AttentionRule& rule, size_t first, size_t mask_input);

  std::optional<HeadMatrix> mask_of(const Launch& launch, int64_t head) const {
    return mask ? std::optional(mask->matrix(launch.inputs[mask_input], head)) : std::nullopt;
  }
  // Queries below `query_end` see only keys below this.
  int64_t visible_keys(int64_t query_end) const { return causal ? std::min(query_end, keys) : keys; }

  HeadTensor q, k, v;
  size_t mask_input;
  std::optional<HeadTensor> mask;
  std::optional<HeadTensor> kept;  // by dropout; the last input
  double kept_scale;
  double scale;
  bool causal;
  int64_t heads;  // in the whole batch
  int64_t heads_per_key_head;
  int64_t queries, keys, width, value_width;
  int parts;
  // Multiples of 1 and of each width: the rows and steps of a block of keys or values, as a MatrixA.
  Dims by_one, by_width, by_value_width;
};

// What one launch of the forward pass has to do.
class Forward {
 public:
  Forward(const KernelRequest& request, const prim::AttentionRule& rule);

  int64_t live_queries(const Launch& launch) const { return count_at(launch, 3, problem.queries); }
  int64_t live_keys(const Launch& launch) const { return count_at(launch, 4, problem.keys); }
  // These queries of one head need only the keys below this.
  template <class T>
  int64_t keys_seen(const Launch& launch, int64_t head, Range queries) const;
  // Of all heads.
  template <class T>
  void zero_dead_queries(const Launch& launch) const;

  bool is_live;
  AttentionProblem problem;
  HeadTensor out;

 private:
  int64_t count_at(const Launch& launch, size_t input, int64_t all) const {
    return is_live ? std::clamp<int64_t>(*static_cast<const int64_t*>(launch.inputs[input]), 0, all) : all;
  }
};

// A query that has seen nothing but -inf gets zeros, not the NaN of -inf - -inf.
template <class T>
HWY_INLINE Vec<T> finite_shift(Vec<T> maximum) {
  return hn::IfThenZeroElse(hn::Eq(maximum, splat(kMinusInfinity<T>)), maximum);
}
template <class T>
T normaliser(T sum) {
  return sum == 0 ? 0 : 1 / sum;
}

template <class T>
T log_sum(T maximum, T sum) {
  return sum == 0 ? 0 : maximum + std::log(sum);
}

// Points each of one thread's buffers, given with its size, into a single allocation.
template <class T>
class AttentionScratch {
 public:
  explicit AttentionScratch(std::initializer_list<std::pair<T**, int64_t>> buffers) {
    constexpr int64_t kLine = kAlignment / sizeof(T);
    int64_t total = 0;
    for (const auto& [pointer, size] : buffers) total += round_up(size, kLine);
    storage_ = allocate_scratch(total * int64_t{sizeof(T)});
    T* next = static_cast<T*>(storage_.get());
    for (const auto& [pointer, size] : buffers) {
      *pointer = next;
      next += round_up(size, kLine);
    }
  }

 private:
  Storage storage_;
};

template <class T>
struct Strided {
  T* data;
  int64_t stride;
};

// c = a b, or c += a b, where b has n columns.
template <class T>
void multiply(const MatrixA& a, Strided<const T> b, const MatrixC& c, int64_t m, int64_t k, int64_t n = kPanel<T>) {
  static const MicroKernel& kernel = micro_kernel_for(sizeof(T) == sizeof(double) ? DType::F64 : DType::F32);
  kernel.run({a, {b.data, b.stride, kernel.nr}, c, m, n, k});
}

// panel[column][row] = factor * matrix[row][column], with zeros for the rows that a short panel lacks.
template <class T>
void read_panel(const HeadMatrix& matrix, Range rows, T factor, T* panel);

// The masked scores of a panel of scaled queries against packed keys.
template <class T>
void score_panel(const AttentionProblem& problem, const std::optional<HeadMatrix>& mask, const T* query_panel,
                 Range queries, const T* packed_keys, Range keys, Strided<T> scores);

// factors[key][query] = 1 / (1 - dropout) for the weights that are kept, and 0 for the others.
template <class T>
void dropout_panel(const AttentionProblem& problem, const Launch& launch, int64_t head, Range queries, Range keys,
                   T* factors);

// For arguments that are not positive, but for rounding.
HWY_INLINE Vec<float> softmax_exp(Vec<float> x) { return vector_exp_nonpositive(x); }
HWY_INLINE Vec<double> softmax_exp(Vec<double> x) {
  double lanes[kLanes<double>];
  store(x, lanes);
  for (double& lane : lanes) lane = std::exp(lane);
  return load(lanes);
}

// Each part makes a Worker from `arguments`, and runs some units. Causal ones differ in cost, so parts are many.
template <class Worker, class... Arguments>
void run_units(const Threads& threads, int thread_count, int64_t units, const Arguments&... arguments) {
  const auto parts =
      static_cast<int>(std::min<int64_t>(thread_count > 1 ? kMostPartsPerThread * thread_count : 1, units));
  threads.run(parts, [&](int part) {
    Worker worker(arguments...);
    const Range mine = share(units, parts, part);
    for (int64_t unit = mine.begin; unit < mine.end; ++unit) worker.run(unit);
  });
}

std::unique_ptr<Kernel> make_attention_by_rows(const KernelRequest& request, const prim::AttentionRule& rule);
std::unique_ptr<Kernel> make_attention_backward(const KernelRequest& request, const prim::AttentionRule& rule);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
