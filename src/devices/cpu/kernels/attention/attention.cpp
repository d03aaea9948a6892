// Attention's forward pass. Keys come block by block, and each query keeps a running maximum, sum and result, which are
// rescaled whenever the maximum grows. No more than one block of scores exists at a time.
#include "devices/cpu/kernels/attention/attention.h"

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// A unit is a block of one head's queries.
template <class T>
class PanelWorker {
 public:
  PanelWorker(const Forward& forward, const HeadTensor& log_sums, const Launch& launch, int64_t blocks)
      : forward_(forward),
        log_sums_(log_sums),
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
    const Range block =
        share(forward_.live_queries(launch_), blocks_, blocks_ - 1 - unit % blocks_, kPanel<T>);  // dearest first
    if (block.size() == 0) return;
    const HeadMatrix q = problem_.q.matrix(launch_.inputs[0], head);
    const HeadMatrix k = problem_.k.matrix(launch_.inputs[1], head / problem_.heads_per_key_head);
    const HeadMatrix v = problem_.v.matrix(launch_.inputs[2], head / problem_.heads_per_key_head);
    const std::optional<HeadMatrix> mask = problem_.mask_of(launch_, head);
    std::fill_n(maxima_, most_queries_, kMinusInfinity<T>);
    std::fill_n(sums_, most_queries_, T{});

    keys_seen_.clear();
    for (int64_t first = block.begin; first < block.end; first += kPanel<T>) {
      keys_seen_.push_back(forward_.keys_seen<T>(launch_, head, {first, std::min(first + kPanel<T>, block.end)}));
      if (keys_seen_.back() == 0)
        std::fill_n(results_ + (first - block.begin) * problem_.value_width, kPanel<T> * problem_.value_width, T{});
    }
    const int64_t key_count = std::ranges::max(keys_seen_);
    const int64_t key_blocks = std::max<int64_t>(ceil_div(key_count, kBlockKeys), 1);
    for (int64_t key_block = 0; key_block < key_blocks; ++key_block) {
      const Range keys = share(key_count, key_blocks, key_block);
      if (keys.size() > 0) k.read(keys, keys_, problem_.width);
      if (keys.size() > 0) v.read(keys, values_, problem_.value_width);
      for (int64_t first = 0; first < block.size(); first += kPanel<T>) {
        const Range queries{block.begin + first, std::min(block.begin + first + kPanel<T>, block.end)};
        const Range seen{keys.begin, std::min(keys.end, keys_seen_[first / kPanel<T>])};
        T* const query_panel = queries_ + first * problem_.width;
        if (key_block == 0) read_panel(q, queries, static_cast<T>(problem_.scale), query_panel);
        if (seen.size() > 0) {
          T keep[kPanel<T>];
          score_panel<T>(problem_, mask, query_panel, queries, keys_, seen, {scores_, kPanel<T>});
          exponentiate(seen.size(), maxima_ + first, sums_ + first, keep);
          if (problem_.kept) drop_weights(head, queries, seen);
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

  void drop_weights(int64_t head, Range queries, Range keys) const {
    T factors[kBlockKeys * kPanel<T>];
    dropout_panel(problem_, launch_, head, queries, keys, factors);
    for (int64_t i = 0; i < keys.size() * kPanel<T>; i += kLanes<T>)
      store(hn::Mul(load(scores_ + i), load(factors + i)), scores_ + i);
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
    if (forward_.is_live || !launch_.outputs[1]) return;
    for (int64_t i = 0; i < queries.size(); ++i) lanes[i] = log_sum(maxima_[first + i], sums_[first + i]);
    log_sums_.matrix(launch_.outputs[1], head).write_transposed(queries, lanes, kPanel<T>);
  }

  const Forward& forward_;
  const HeadTensor& log_sums_;
  const AttentionProblem& problem_;
  const Launch& launch_;
  int64_t blocks_;
  int64_t most_queries_;
  T *queries_, *results_, *maxima_, *sums_, *keys_, *values_, *scores_;
  AttentionScratch<T> scratch_;
  Dims keys_seen_;  // by each panel of the block
};

template <class T>
class Attention final : public Kernel {
 public:
  Attention(const KernelRequest& request, const prim::AttentionRule& rule)
      : forward_(request, rule), log_sums_(request.outputs.back()) {
    // Large blocks of queries pack the keys less often. They should stay in L2, and be enough to share out.
    const AttentionProblem& problem = forward_.problem;
    const int64_t bytes = problem.queries * (problem.width + problem.value_width) * int64_t{sizeof(T)};
    const int64_t to_share = problem.parts == 1 ? 1 : ceil_div(4 * int64_t{problem.parts}, problem.heads);
    blocks_ = std::min(std::max(ceil_div(bytes, cache_sizes().l2 / 4), to_share), ceil_div(problem.queries, kPanel<T>));
  }

  std::string name() const override { return "attention by panels"; }

  void run(const Launch& launch) const override {
    const AttentionProblem& problem = forward_.problem;
    run_units<PanelWorker<T>>(launch.threads, problem.parts, problem.heads * blocks_, forward_, log_sums_, launch,
                              blocks_);
    forward_.zero_dead_queries<T>(launch);
  }

 private:
  Forward forward_;
  HeadTensor log_sums_;
  int64_t blocks_;
};

}  // namespace

Forward::Forward(const KernelRequest& request, const prim::AttentionRule& rule)
    : is_live(is_any_of<prim::LiveAttention>(request.primitive)),
      problem(request, rule, 0, is_live ? 5 : 3),
      out(request.outputs[0]) {}

template <class T>
int64_t Forward::keys_seen(const Launch& launch, int64_t head, Range queries) const {
  const int64_t end = std::min(problem.visible_keys(queries.end), live_keys(launch));
  const std::optional<HeadMatrix> mask = problem.mask_of(launch, head);
  if (!is_live || !mask) return end;
  int64_t seen = 0;
  // The last query mostly sees the most, which leaves little of the other rows to look through.
  const int64_t first_query = mask->strides.row == 0 ? queries.end - 1 : queries.begin;
  for (int64_t query = queries.end - 1; query >= first_query; --query) {
    for (int64_t last = end; last > seen; last -= kBlockKeys) {
      T block[kBlockKeys];
      const int64_t first = std::max(seen, last - kBlockKeys);
      read_block(mask->at(query, first), mask->dtype, mask->strides, block, kBlockKeys, 1, last - first);
      int64_t count = last - first;
      while (count >= kLanes<T> &&
             hn::AllTrue(Tag<T>(), hn::Eq(load(block + count - kLanes<T>), splat(kMinusInfinity<T>))))
        count -= kLanes<T>;
      while (count > 0 && block[count - 1] == kMinusInfinity<T>) --count;
      if (count > 0) seen = first + count;
    }
  }
  return seen;
}

template <class T>
void Forward::zero_dead_queries(const Launch& launch) const {
  const Range dead{live_queries(launch), problem.queries};
  if (dead.size() == 0) return;
  const std::vector<T> zeros(problem.value_width);
  for (int64_t head = 0; head < problem.heads; ++head) out.matrix(launch.outputs[0], head).write(dead, zeros.data(), 0);
}

template int64_t Forward::keys_seen<float>(const Launch&, int64_t, Range) const;
template int64_t Forward::keys_seen<double>(const Launch&, int64_t, Range) const;
template void Forward::zero_dead_queries<float>(const Launch&) const;
template void Forward::zero_dead_queries<double>(const Launch&) const;

std::unique_ptr<Kernel> make_attention(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype;
  const auto fits = [&](const OperandSpec& input) {
    return input.access.axes.empty() || input.dtype == DType::Bool ||
           (is_float(input.dtype) && compute_type(input.dtype) == compute_type(dtype));
  };
  if (!std::ranges::all_of(request.inputs, fits)) return nullptr;
  if (const auto* backward = std::get_if<prim::AttentionBackward>(&request.primitive)) {
    return make_attention_backward(request, backward->rule);
  }
  const auto* const live = std::get_if<prim::LiveAttention>(&request.primitive);
  const prim::AttentionRule& rule = live != nullptr ? live->rule : std::get<prim::Attention>(request.primitive).rule;
  const int64_t panel = dtype == DType::F64 ? kPanel<double> : kPanel<float>;
  if (rule.dropout == 0 && request.inputs[0].access.sizes()[2] <= panel / 4)
    return make_attention_by_rows(request, rule);
  if (dtype == DType::F64) return std::make_unique<Attention<double>>(request, rule);
  return std::make_unique<Attention<float>>(request, rule);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
