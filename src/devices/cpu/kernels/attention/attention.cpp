// Attention's forward pass. Keys come block by block, and each query keeps a running maximum, sum and result, which are
// rescaled whenever the maximum grows. No more than one block of scores exists at a time.
#include "devices/cpu/kernels/attention/attention.h"

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

struct Forward {
  AttentionProblem problem;
  HeadTensor out;
  HeadTensor log_sums;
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

// A unit is a block of one head's queries.
template <class T>
class PanelWorker {
 public:
  PanelWorker(const Forward& forward, const Launch& launch, int64_t blocks)
      : forward_(forward),
        problem_(forward.problem),
        launch_(launch),
        blocks_(blocks),
        most_queries_(round_up(ceil_div(problem_.queries, blocks), kPanel<T>)),
        scratch_{{&queries_, most_queries_ * problem_.width},
                 {&results_, most_queries_ * problem_.value_width},
                 {&maxima_, most_queries_},
                 {&sums_, most_queries_},
                 {&keys_, kBlockKeys * problem_.width},
                 {&values_, kBlockKeys * problem_.value_width},
                 {&scores_, kBlockKeys * kPanel<T>}} {}

  void run(int64_t unit) {
    const int64_t head = unit / blocks_;
    const Range block = share(problem_.queries, blocks_, blocks_ - 1 - unit % blocks_, kPanel<T>);  // dearest first
    const HeadMatrix q = problem_.q.matrix(launch_.inputs[0], head);
    const HeadMatrix k = problem_.k.matrix(launch_.inputs[1], head / problem_.heads_per_key_head);
    const HeadMatrix v = problem_.v.matrix(launch_.inputs[2], head / problem_.heads_per_key_head);
    const std::optional<HeadMatrix> mask = problem_.mask_of(launch_, head);
    std::fill_n(maxima_, most_queries_, kMinusInfinity<T>);
    std::fill_n(sums_, most_queries_, T{});

    const int64_t key_count = problem_.visible_keys(block.end);
    const int64_t key_blocks = ceil_div(key_count, kBlockKeys);
    for (int64_t key_block = 0; key_block < key_blocks; ++key_block) {
      const Range keys = share(key_count, key_blocks, key_block);
      k.read(keys, keys_, problem_.width);
      v.read(keys, values_, problem_.value_width);
      for (int64_t first = 0; first < block.size(); first += kPanel<T>) {
        const Range queries{block.begin + first, std::min(block.begin + first + kPanel<T>, block.end)};
        const Range seen{keys.begin, std::min(keys.end, problem_.visible_keys(queries.end))};
        T* const query_panel = queries_ + first * problem_.width;
        if (key_block == 0) read_panel(q, queries, static_cast<T>(problem_.scale), query_panel);
        if (seen.size() > 0) {
          T keep[kPanel<T>];
          score_panel<T>(problem_, mask, query_panel, queries, keys_, seen, {scores_, kPanel<T>});
          exponentiate(seen.size(), maxima_ + first, sums_ + first, keep);
          T* const result = results_ + first * problem_.value_width;
          if (key_block > 0) scale(result, keep);
          multiply<T>({values_, problem_.by_one.data(), problem_.by_value_width.data()}, {scores_, kPanel<T>},
                      {result, kPanel<T>, key_block > 0}, problem_.value_width, seen.size());
        }
        if (key_block == key_blocks - 1) finish(head, queries, first);
      }
    }
  }

 private:
  // Turns scores into weights, and gives the factor for what was summed before.
  void exponentiate(int64_t keys, T* maxima, T* sums, T* keep) const {
    T* const scores = scores_;
    T* const end = scores + keys * kPanel<T>;
    Vec<T> top[2] = {load(maxima), load(maxima + kLanes<T>)};
    for (const T* row = scores; row < end; row += kPanel<T>) {
      for (int i = 0; i < 2; ++i) top[i] = hn::Max(top[i], load(row + i * kLanes<T>));
    }
    const Vec<T> shift[2] = {finite_shift<T>(top[0]), finite_shift<T>(top[1])};
    Vec<T> added[2] = {splat(T{}), splat(T{})};
    for (T* row = scores; row < end; row += kPanel<T>) {
      for (int i = 0; i < 2; ++i) {
        const Vec<T> weight = softmax_exp(hn::Sub(load(row + i * kLanes<T>), shift[i]));
        added[i] = hn::Add(added[i], weight);
        store(weight, row + i * kLanes<T>);
      }
    }
    for (int i = 0; i < 2; ++i) {
      const int64_t lane = i * kLanes<T>;
      const Vec<T> factor = softmax_exp(hn::Sub(load(maxima + lane), shift[i]));
      store(factor, keep + lane);
      store(hn::MulAdd(load(sums + lane), factor, added[i]), sums + lane);
      store(top[i], maxima + lane);
    }
  }

  // Multiplies each query's result by its own factor.
  void scale(T* result, const T* factors) const {
    for (int64_t i = 0, size = problem_.value_width * kPanel<T>; i < size; i += kLanes<T>) {
      store(hn::Mul(load(result + i), load(factors + i % kPanel<T>)), result + i);
    }
  }

  void finish(int64_t head, Range queries, int64_t first) const {
    T lanes[kPanel<T>];
    for (int64_t i = 0; i < kPanel<T>; ++i) lanes[i] = normaliser(sums_[first + i]);
    T* const result = results_ + first * problem_.value_width;
    scale(result, lanes);
    forward_.out.matrix(launch_.outputs[0], head).write_transposed(queries, result, kPanel<T>);
    if (!launch_.outputs[1]) return;
    for (int64_t i = 0; i < queries.size(); ++i) lanes[i] = log_sum(maxima_[first + i], sums_[first + i]);
    forward_.log_sums.matrix(launch_.outputs[1], head).write_transposed(queries, lanes, kPanel<T>);
  }

  const Forward& forward_;
  const AttentionProblem& problem_;
  const Launch& launch_;
  int64_t blocks_;
  int64_t most_queries_;
  T *queries_, *results_, *maxima_, *sums_, *keys_, *values_, *scores_;
  Scratch<T> scratch_;
};

// For too few queries to fill a panel, as in decoding. A unit is one query, and lanes run along its features, so the
// keys and values are streamed from where they lie.
template <class T>
class RowWorker {
 public:
  RowWorker(const Forward& forward, const Launch& launch)
      : forward_(forward),
        problem_(forward.problem),
        launch_(launch),
        width_(round_up(problem_.width, kLanes<T>)),
        value_width_(round_up(problem_.value_width, kLanes<T>)),
        scratch_{{&query_, width_},
                 {&result_, value_width_},
                 {&keys_, kBlockKeys * width_},
                 {&values_, kBlockKeys * value_width_},
                 {&scores_, kBlockKeys}} {
    std::fill_n(query_, width_, T{});
    if (width_ != problem_.width) std::fill_n(keys_, kBlockKeys * width_, T{});
    if (value_width_ != problem_.value_width) std::fill_n(values_, kBlockKeys * value_width_, T{});
  }

  void run(int64_t unit) {
    const int64_t head = unit / problem_.queries;
    const Range query{unit % problem_.queries, unit % problem_.queries + 1};
    const HeadMatrix k = problem_.k.matrix(launch_.inputs[1], head / problem_.heads_per_key_head);
    const HeadMatrix v = problem_.v.matrix(launch_.inputs[2], head / problem_.heads_per_key_head);
    const std::optional<HeadMatrix> mask = problem_.mask_of(launch_, head);
    problem_.q.matrix(launch_.inputs[0], head).read(query, query_, width_);
    for (int64_t i = 0; i < problem_.width; ++i) query_[i] *= static_cast<T>(problem_.scale);
    std::fill_n(result_, value_width_, T{});
    maximum_ = kMinusInfinity<T>;
    sum_ = 0;

    for (int64_t first = 0, end = problem_.visible_keys(query.end); first < end; first += kBlockKeys) {
      const Range keys{first, std::min(first + kBlockKeys, end)};
      if (mask) {
        read_block(mask->at(query.begin, first), mask->dtype, mask->strides, scores_, kBlockKeys, 1, keys.size());
      } else {
        std::fill_n(scores_, keys.size(), T{});
      }
      add_scores(rows_of(k, keys, keys_), keys.size());
      const T keep = exponentiate(keys.size());
      add_values(rows_of(v, keys, values_), keys.size(), keep);
    }
    const T factor = normaliser(sum_);
    for (int64_t i = 0; i < value_width_; ++i) result_[i] *= factor;
    forward_.out.matrix(launch_.outputs[0], head).write(query, result_, value_width_);
  }

 private:
  // Rows of whole vectors.
  static Strided<const T> rows_of(const HeadMatrix& matrix, Range rows, T* buffer) {
    const int64_t padded = round_up(matrix.columns, kLanes<T>);
    if (matrix.dtype == compute_type(matrix.dtype) && matrix.strides.column == 1 && padded == matrix.columns) {
      return {reinterpret_cast<const T*>(matrix.at(rows.begin)), matrix.strides.row};
    }
    matrix.read(rows, buffer, padded);
    return {buffer, padded};
  }

  void add_scores(Strided<const T> keys, int64_t count) const {
    for (int64_t j = 0; j < count; ++j, keys.data += keys.stride) {
      Vec<T> dot = splat(T{});
      for (int64_t i = 0; i < width_; i += kLanes<T>) dot = hn::MulAdd(load(query_ + i), load(keys.data + i), dot);
      scores_[j] += hn::GetLane(hn::SumOfLanes(Tag<T>(), dot));
    }
  }

  T exponentiate(int64_t count) {
    std::fill(scores_ + count, scores_ + round_up(count, kLanes<T>), kMinusInfinity<T>);
    Vec<T> top = splat(maximum_);
    for (int64_t j = 0; j < count; j += kLanes<T>) top = hn::Max(top, load(scores_ + j));
    top = hn::MaxOfLanes(Tag<T>(), top);
    const Vec<T> shift = finite_shift<T>(top);
    Vec<T> added = splat(T{});
    for (int64_t j = 0; j < count; j += kLanes<T>) {
      const Vec<T> weight = softmax_exp(hn::Sub(load(scores_ + j), shift));
      added = hn::Add(added, weight);
      store(weight, scores_ + j);
    }
    const T keep = hn::GetLane(softmax_exp(hn::Sub(splat(maximum_), shift)));
    maximum_ = hn::GetLane(top);
    sum_ = sum_ * keep + hn::GetLane(hn::SumOfLanes(Tag<T>(), added));
    return keep;
  }

  template <int kVectors>
  HWY_INLINE void add_value_columns(Strided<const T> values, int64_t count, T keep, int64_t column) const {
    Vec<T> sums[kVectors];
    for (auto& sum : sums) sum = splat(T{});
    for (int64_t j = 0; j < count; ++j) {
      const T* const row = values.data + j * values.stride + column;
      for (int i = 0; i < kVectors; ++i) sums[i] = hn::MulAdd(splat(scores_[j]), load(row + i * kLanes<T>), sums[i]);
    }
    T* result = result_ + column;
    for (int i = 0; i < kVectors; ++i, result += kLanes<T>)
      store(hn::MulAdd(load(result), splat(keep), sums[i]), result);
  }

  void add_values(Strided<const T> values, int64_t count, T keep) const {
    int64_t column = 0;
    for (; column + 4 * kLanes<T> <= value_width_; column += 4 * kLanes<T>) {
      add_value_columns<4>(values, count, keep, column);
    }
    for (; column < value_width_; column += kLanes<T>) add_value_columns<1>(values, count, keep, column);
  }

  const Forward& forward_;
  const AttentionProblem& problem_;
  const Launch& launch_;
  int64_t width_;
  int64_t value_width_;
  T maximum_ = 0;
  T sum_ = 0;
  T *query_, *result_, *keys_, *values_, *scores_;
  Scratch<T> scratch_;
};

template <class T>
class Attention final : public Kernel {
 public:
  Attention(const KernelRequest& request, const prim::AttentionRule& rule)
      : forward_{{request, rule, 0, 3}, HeadTensor(request.outputs[0]), HeadTensor(request.outputs[1])},
        wants_log_sums_(request.outputs[1].is_wanted) {
    // Large blocks of queries pack the keys less often. They should stay in L2, and be enough to share out.
    const AttentionProblem& problem = forward_.problem;
    const int64_t bytes = problem.queries * (problem.width + problem.value_width) * int64_t{sizeof(T)};
    const int64_t to_share = problem.parts == 1 ? 1 : ceil_div(4 * int64_t{problem.parts}, problem.heads);
    blocks_ = std::min(std::max(ceil_div(bytes, cache_sizes().l2 / 4), to_share), ceil_div(problem.queries, kPanel<T>));
  }

  std::string name() const override { return by_rows() ? "attention by rows" : "attention by panels"; }

  void run(const Launch& launch) const override {
    const AttentionProblem& problem = forward_.problem;
    if (by_rows()) {
      run_units<RowWorker<T>>(launch.threads, problem.parts, problem.heads * problem.queries, forward_, launch);
    } else {
      run_units<PanelWorker<T>>(launch.threads, problem.parts, problem.heads * blocks_, forward_, launch, blocks_);
    }
  }

 private:
  // Rows sum a score in another order than the backward pass, which must find the very scores behind the log-sums.
  bool by_rows() const { return !wants_log_sums_ && forward_.problem.queries <= kPanel<T> / 4; }

  Forward forward_;
  bool wants_log_sums_;
  int64_t blocks_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype;
  const auto fits = [&](const OperandSpec& input) {
    return is_float(input.dtype) && compute_type(input.dtype) == compute_type(dtype);
  };
  if (!std::ranges::all_of(request.inputs, fits)) return nullptr;
  if (const auto* backward = std::get_if<prim::AttentionBackward>(&request.primitive)) {
    return make_attention_backward(request, backward->rule);
  }
  const prim::AttentionRule& rule = std::get<prim::Attention>(request.primitive).rule;
  if (dtype == DType::F64) return std::make_unique<Attention<double>>(request, rule);
  return std::make_unique<Attention<float>>(request, rule);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
