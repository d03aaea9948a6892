// Attention for too few queries to fill a panel, as in decoding. Lanes run along the features, so keys and values are
// streamed from where they lie, once for all the queries that share them. Threads split the keys too, and their partial
// results are joined by their maxima and sums.
#include <numeric>

#include "devices/cpu/kernels/attention/attention.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRowBlockKeys = 32;

// One launch. A unit is one split of one key head's keys, and a row one query of one of its heads.
template <class T>
struct RowWork {
  const Forward& forward;
  const Launch& launch;
  const std::optional<HeadTensor>& log_sums;
  int64_t queries = forward.live_queries(launch);
  int64_t rows = forward.problem.heads_per_key_head * queries;
  int64_t key_heads = forward.problem.heads / forward.problem.heads_per_key_head;
  int64_t width = round_up(forward.problem.width, kLanes<T>);
  int64_t value_width = round_up(forward.problem.value_width, kLanes<T>);
  int64_t splits = 1;
  Dims keys_seen{};  // by each key head
  T* partials = nullptr;

  // A partial result, with its maximum and its sum in the vector after it.
  int64_t partial_size() const { return value_width + kLanes<T>; }
  T* partial(int64_t unit, int64_t row) const { return partials + (unit * rows + row) * partial_size(); }
  int64_t head_of(int64_t key_head, int64_t row) const {
    return key_head * forward.problem.heads_per_key_head + row / queries;
  }

  void join(int64_t key_head) const {
    for (int64_t row = 0; row < rows; ++row) {
      T* const total = partial(key_head, row);
      for (int64_t split = 1; split < splits; ++split) {
        const T* const other = partial(split * key_heads + key_head, row);
        const Vec<T> top = hn::Max(splat(total[value_width]), splat(other[value_width]));
        const Vec<T> keep = softmax_exp(hn::Sub(splat(total[value_width]), finite_shift<T>(top)));
        const Vec<T> take = softmax_exp(hn::Sub(splat(other[value_width]), finite_shift<T>(top)));
        for (int64_t i = 0; i < partial_size(); i += kLanes<T>)
          store(hn::MulAdd(load(other + i), take, hn::Mul(load(total + i), keep)), total + i);
        total[value_width] = hn::GetLane(top);
      }
      const Vec<T> factor = splat(normaliser(total[value_width + 1]));
      for (int64_t i = 0; i < value_width; i += kLanes<T>) store(hn::Mul(load(total + i), factor), total + i);
      forward.out.matrix(launch.outputs[0], head_of(key_head, row))
          .write({row % queries, row % queries + 1}, total, value_width);
      if (!log_sums) continue;
      const T sum = log_sum(total[value_width], total[value_width + 1]);
      log_sums->matrix(launch.outputs[1], head_of(key_head, row)).write({row % queries, row % queries + 1}, &sum, 1);
    }
  }
};

template <class T>
class RowWorker {
 public:
  explicit RowWorker(const RowWork<T>& work)
      : work_(work),
        problem_(work.forward.problem),
        scratch_{{&queries_, work.rows * work.width},
                 {&keys_, kRowBlockKeys * work.width},
                 {&values_, kRowBlockKeys * work.value_width},
                 {&scores_, kRowBlockKeys}} {
    if (work.width != problem_.width) {
      std::fill_n(queries_, work.rows * work.width, T{});
      std::fill_n(keys_, kRowBlockKeys * work.width, T{});
    }
    if (work.value_width != problem_.value_width) std::fill_n(values_, kRowBlockKeys * work.value_width, T{});
  }

  void run(int64_t unit) {
    const Launch& launch = work_.launch;
    const int64_t key_head = unit % work_.key_heads;
    const Range own = share(work_.keys_seen[key_head], work_.splits, unit / work_.key_heads);
    const HeadMatrix k = problem_.k.matrix(launch.inputs[1], key_head);
    const HeadMatrix v = problem_.v.matrix(launch.inputs[2], key_head);
    prefetch(k, {own.begin, std::min(own.end, own.begin + kRowBlockKeys)});
    prefetch(v, {own.begin, std::min(own.end, own.begin + kRowBlockKeys)});
    for (int64_t row = 0; row < work_.rows; row += work_.queries) {
      problem_.q.matrix(launch.inputs[0], work_.head_of(key_head, row))
          .read({0, work_.queries}, queries_ + row * work_.width, work_.width);
    }
    for (int64_t i = 0; i < work_.rows * work_.width; ++i) queries_[i] *= static_cast<T>(problem_.scale);
    std::fill_n(work_.partial(unit, 0), work_.rows * work_.partial_size(), T{});
    for (int64_t row = 0; row < work_.rows; ++row) work_.partial(unit, row)[work_.value_width] = kMinusInfinity<T>;

    for (int64_t first = own.begin; first < own.end; first += kRowBlockKeys) {
      const Range block{first, std::min(first + kRowBlockKeys, own.end)};
      const Range next{block.end, std::min(block.end + kRowBlockKeys, own.end)};
      const Strided<const T> keys = work_.log_sums ? panels_of(k, block) : rows_of(k, block, keys_);
      prefetch(k, next);
      const Strided<const T> values = rows_of(v, block, values_);
      prefetch(v, next);
      for (int64_t row = 0; row < work_.rows; ++row) {
        const int64_t query = row % work_.queries;
        const int64_t count = std::min(block.end, problem_.visible_keys(query + 1)) - first;
        if (count <= 0) continue;
        if (const std::optional<HeadMatrix> mask = problem_.mask_of(launch, work_.head_of(key_head, row))) {
          read_block(mask->at(query, first), mask->dtype, mask->strides, scores_, kRowBlockKeys, 1, count);
        } else {
          std::fill_n(scores_, kRowBlockKeys, T{});
        }
        add_scores(queries_ + row * work_.width, keys, count);
        T* const result = work_.partial(unit, row);
        add_values(values, count, exponentiate(count, result + work_.value_width), result);
      }
    }
    if (work_.splits == 1) work_.join(key_head);
  }

 private:
  static void prefetch(const HeadMatrix& matrix, Range rows) {
    const int64_t bytes = matrix.strides.column == 1 ? matrix.columns * size_of(matrix.dtype) : 0;
    const int64_t stride = matrix.strides.row * size_of(matrix.dtype);
    auto row = reinterpret_cast<uintptr_t>(matrix.at(0)) + rows.begin * stride;
    for (int64_t r = 0; r < rows.size(); ++r, row += stride) {
      for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch_to_read(row + i);
    }
  }

  // Rows of whole vectors.
  static Strided<const T> rows_of(const HeadMatrix& matrix, Range rows, T* buffer) {
    const int64_t padded = round_up(matrix.columns, kLanes<T>);
    if (matrix.dtype == compute_type(matrix.dtype) && matrix.strides.column == 1 && padded == matrix.columns) {
      return {reinterpret_cast<const T*>(matrix.at(rows.begin)), matrix.strides.row};
    }
    matrix.read(rows, buffer, padded);
    return {buffer, padded};
  }

  // The backward pass must find the very scores behind the log-sums. So these are summed as it sums them, in panels.
  Strided<const T> panels_of(const HeadMatrix& matrix, Range rows) const {
    for (int64_t j = rows.begin; j < rows.end; j += kPanel<T>) {
      read_panel(matrix, {j, std::min(j + kPanel<T>, rows.end)}, T{1}, keys_ + (j - rows.begin) * problem_.width);
    }
    return {keys_, kPanel<T>};
  }

  template <int kKeys>
  HWY_INLINE void add_scores_of(const T* query, Strided<const T> keys, int64_t first) const {
    Vec<T> dots[kKeys];
    WEFT_UNROLLED for (auto& dot : dots) dot = splat(T{});
    for (int64_t i = 0, width = work_.width; i < width; i += kLanes<T>) {
      WEFT_UNROLLED for (int j = 0; j < kKeys; ++j) dots[j] =
          hn::MulAdd(load(query + i), load(keys.data + (first + j) * keys.stride + i), dots[j]);
    }
    WEFT_UNROLLED for (int j = 0; j < kKeys; ++j) scores_[first + j] += hn::GetLane(hn::SumOfLanes(Tag<T>(), dots[j]));
  }

  void add_scores(const T* query, Strided<const T> keys, int64_t count) const {
    int64_t j = 0;
    for (; work_.log_sums && j < count; j += kPanel<T>) {
      multiply<T>({query, problem_.by_width.data(), problem_.by_one.data()},
                  {keys.data + j * problem_.width, kPanel<T>}, {scores_ + j, kPanel<T>, true}, 1, problem_.width);
    }
    for (; j + 8 <= count; j += 8) add_scores_of<8>(query, keys, j);
    for (; j < count; ++j) add_scores_of<1>(query, keys, j);
  }

  // Turns scores into weights, updates the maximum and the sum, and gives the factor for what was summed before.
  T exponentiate(int64_t count, T* statistics) const {
    std::fill(scores_ + count, scores_ + kRowBlockKeys, kMinusInfinity<T>);
    const Vec<T> before = splat(statistics[0]);
    Vec<T> top = before;
    for (int64_t j = 0; j < kRowBlockKeys; j += kLanes<T>) top = hn::Max(top, load(scores_ + j));
    top = hn::MaxOfLanes(Tag<T>(), top);
    const Vec<T> shift = finite_shift<T>(top);
    Vec<T> added = splat(T{});
    for (int64_t j = 0; j < kRowBlockKeys; j += kLanes<T>) {
      const Vec<T> weight = softmax_exp(hn::Sub(load(scores_ + j), shift));
      added = hn::Add(added, weight);
      store(weight, scores_ + j);
    }
    const T keep = hn::GetLane(softmax_exp(hn::Sub(before, shift)));
    statistics[0] = hn::GetLane(top);
    statistics[1] = statistics[1] * keep + hn::GetLane(hn::SumOfLanes(Tag<T>(), added));
    return keep;
  }

  template <int kVectors>
  HWY_INLINE void add_value_columns(Strided<const T> values, int64_t count, T keep, T* result) const {
    Vec<T> sums[kVectors];
    for (auto& sum : sums) sum = splat(T{});
    for (int64_t j = 0; j < count; ++j, values.data += values.stride) {
      for (int i = 0; i < kVectors; ++i)
        sums[i] = hn::MulAdd(splat(scores_[j]), load(values.data + i * kLanes<T>), sums[i]);
    }
    for (int i = 0; i < kVectors; ++i, result += kLanes<T>)
      store(hn::MulAdd(load(result), splat(keep), sums[i]), result);
  }

  void add_values(Strided<const T> values, int64_t count, T keep, T* result) const {
    int64_t c = 0;
    for (; c + 4 * kLanes<T> <= work_.value_width; c += 4 * kLanes<T>)
      add_value_columns<4>({values.data + c, values.stride}, count, keep, result + c);
    for (; c < work_.value_width; c += kLanes<T>)
      add_value_columns<1>({values.data + c, values.stride}, count, keep, result + c);
  }

  const RowWork<T>& work_;
  const AttentionProblem& problem_;
  T *queries_, *keys_, *values_, *scores_;
  AttentionScratch<T> scratch_;
};

template <class T>
class AttentionByRows final : public Kernel {
 public:
  AttentionByRows(const KernelRequest& request, const prim::AttentionRule& rule) : forward_(request, rule) {
    if (!forward_.is_live && request.outputs[1].is_wanted) log_sums_.emplace(request.outputs[1]);
  }

  std::string name() const override { return "attention by rows"; }

  void run(const Launch& launch) const override {
    const AttentionProblem& problem = forward_.problem;
    forward_.zero_dead_queries<T>(launch);
    RowWork<T> work{forward_, launch, log_sums_};
    if (work.rows == 0) return;
    work.keys_seen.resize(work.key_heads);
    for (int64_t head = 0, seen = 0; head < problem.heads; ++head) {
      const bool has_new_mask =
          head == 0 || (problem.mask && problem.mask_of(launch, head)->data != problem.mask_of(launch, head - 1)->data);
      if (has_new_mask) seen = forward_.keys_seen<T>(launch, head, {0, work.queries});
      int64_t& most = work.keys_seen[head / problem.heads_per_key_head];
      most = std::max(most, seen);
    }
    const int64_t keys = std::ranges::max(work.keys_seen);
    const int parts = parts_for(
        static_cast<double>(problem.heads * work.queries * keys * (work.width + work.value_width)), problem.parts);
    if (work.key_heads < 4 * int64_t{parts})
      work.splits = std::clamp<int64_t>(keys / kRowBlockKeys, 1, parts / std::gcd<int64_t>(parts, work.key_heads));
    const int64_t units = work.splits * work.key_heads;
    const Storage partials = allocate(units * work.rows * work.partial_size() * int64_t{sizeof(T)});
    work.partials = static_cast<T*>(partials.get());
    const auto shares = static_cast<int>(std::min<int64_t>(parts, units));
    launch.threads.run(shares, [&](int part) HWY_ATTR {
      RowWorker<T> worker(work);
      const Range mine = share(units, shares, part);
      for (int64_t unit = mine.begin; unit < mine.end; ++unit) worker.run(unit);
    });
    for (int64_t key_head = 0; work.splits > 1 && key_head < work.key_heads; ++key_head) work.join(key_head);
  }

 private:
  Forward forward_;
  std::optional<HeadTensor> log_sums_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention_by_rows(const KernelRequest& request, const prim::AttentionRule& rule) {
  if (request.inputs[0].dtype == DType::F64) return std::make_unique<AttentionByRows<double>>(request, rule);
  return std::make_unique<AttentionByRows<float>>(request, rule);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
