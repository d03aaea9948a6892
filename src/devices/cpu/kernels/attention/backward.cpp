// Attention's gradients. The weights are computed again, block by block, from the saved log-sum-exp:
//   dv = p' dout,   ds = p * (dout v' - rowsum(dout * out)),   dq = scale * ds k,   dk = scale * ds' q
#include "devices/cpu/kernels/attention/attention.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockQueries = 64;
constexpr int64_t kGradientKeys = 48;

enum Input : uint8_t { kDout, kQ, kK, kV, kOut, kLogSums, kMask };

// A key head's dk and dv are summed in a buffer of [keys, key_stride] then [keys, value_stride]. When key heads are
// fewer than threads, each is split by its blocks of queries, and the splits' buffers are added in order.
template <class T>
struct Backward {
  Backward(const KernelRequest& request, const prim::AttentionRule& rule)
      : problem(request, rule, kQ, kMask),
        dout(request.inputs[kDout]),
        out(request.inputs[kOut]),
        log_sums(request.inputs[kLogSums]),
        dq(request.outputs[0]),
        dk(request.outputs[1]),
        dv(request.outputs[2]),
        key_stride(round_up(problem.width, kPanel<T>)),
        value_stride(round_up(problem.value_width, kPanel<T>)),
        key_heads(problem.heads / problem.heads_per_key_head),
        query_blocks(ceil_div(problem.queries, kBlockQueries)),
        splits(std::clamp<int64_t>(problem.parts / key_heads, 1, query_blocks * problem.heads_per_key_head)) {}

  int64_t sums_size() const { return problem.keys * (key_stride + value_stride); }
  T* value_sums(T* sums) const { return sums + problem.keys * key_stride; }

  void write_sums(const Launch& launch, int64_t key_head, T* sums, Range keys) const {
    dk.matrix(launch.outputs[1], key_head).write(keys, sums + keys.begin * key_stride, key_stride);
    dv.matrix(launch.outputs[2], key_head).write(keys, value_sums(sums) + keys.begin * value_stride, value_stride);
  }

  AttentionProblem problem;
  HeadTensor dout, out, log_sums, dq, dk, dv;
  int64_t key_stride, value_stride, key_heads, query_blocks, splits;
  Dims by_block = offsets_of(kGradientKeys, kBlockQueries);
};

// A unit is one split of a key head.
template <class T>
class Worker {
 public:
  Worker(const Backward<T>& backward, const Launch& launch, T* split_sums)
      : backward_(backward),
        problem_(backward.problem),
        launch_(launch),
        split_sums_(split_sums),
        scratch_{{&q_panels_, kBlockQueries * problem_.width},
                 {&dq_panels_, kBlockQueries * problem_.width},
                 {&dout_panels_, kBlockQueries * problem_.value_width},
                 {&out_panel_, kPanel<T> * problem_.value_width},
                 {&q_rows_, kBlockQueries * backward.key_stride},
                 {&dout_rows_, kBlockQueries * backward.value_stride},
                 {&log_sums_, kBlockQueries},
                 {&expected_, kBlockQueries},
                 {&keys_, kGradientKeys * problem_.width},
                 {&values_, kGradientKeys * problem_.value_width},
                 {&weights_, kGradientKeys * kBlockQueries},
                 {&dscores_, kGradientKeys * kBlockQueries},
                 {&own_sums_, split_sums ? 0 : backward.sums_size()}} {
    std::fill_n(q_rows_, kBlockQueries * backward.key_stride, T{});
    std::fill_n(dout_rows_, kBlockQueries * backward.value_stride, T{});
  }

  void run(int64_t unit) {
    const int64_t key_head = unit / backward_.splits;
    T* const sums = split_sums_ ? split_sums_ + unit * backward_.sums_size() : own_sums_;
    std::fill_n(sums, backward_.sums_size(), T{});
    const int64_t blocks = problem_.heads_per_key_head * backward_.query_blocks;
    for (int64_t block = unit % backward_.splits; block < blocks; block += backward_.splits) {
      const int64_t first = block % backward_.query_blocks * kBlockQueries;
      run_block(key_head * problem_.heads_per_key_head + block / backward_.query_blocks,
                {first, std::min(first + kBlockQueries, problem_.queries)}, sums);
    }
    if (!split_sums_) backward_.write_sums(launch_, key_head, sums, {0, problem_.keys});
  }

 private:
  static Range panel_of(Range block, int64_t first) {
    return {block.begin + first, std::min(block.begin + first + kPanel<T>, block.end)};
  }

  void scale(T* values, int64_t count) const {
    const Vec<T> factor = splat(static_cast<T>(problem_.scale));
    for (int64_t i = 0; i < count; i += kLanes<T>) store(hn::Mul(load(values + i), factor), values + i);
  }

  void read_queries(int64_t head, Range block) const {
    const HeadMatrix q = problem_.q.matrix(launch_.inputs[kQ], head);
    const HeadMatrix dout = backward_.dout.matrix(launch_.inputs[kDout], head);
    q.read(block, q_rows_, backward_.key_stride);
    scale(q_rows_, block.size() * backward_.key_stride);
    dout.read(block, dout_rows_, backward_.value_stride);
    for (int64_t first = 0; first < block.size(); first += kPanel<T>) {
      const Range queries = panel_of(block, first);
      T* const dout_panel = dout_panels_ + first * problem_.value_width;
      read_panel(q, queries, static_cast<T>(problem_.scale), q_panels_ + first * problem_.width);
      read_panel(dout, queries, T{1}, dout_panel);
      read_panel(backward_.out.matrix(launch_.inputs[kOut], head), queries, T{1}, out_panel_);
      read_panel(backward_.log_sums.matrix(launch_.inputs[kLogSums], head), queries, T{1}, log_sums_ + first);
      for (int64_t lane = 0; lane < kPanel<T>; lane += kLanes<T>) {
        Vec<T> sum = splat(T{});
        for (int64_t i = lane; i < problem_.value_width * kPanel<T>; i += kPanel<T>) {
          sum = hn::MulAdd(load(dout_panel + i), load(out_panel_ + i), sum);
        }
        store(sum, expected_ + first + lane);
      }
    }
  }

  // Turns a panel's scores into weights, and the weights' gradients into the scores'.
  template <bool kDrops>
  void differentiate_softmax(int64_t first, int64_t keys, const T* factors = nullptr) const {
    T* const weights = weights_ + first;
    T* const dscores = dscores_ + first;
    const Vec<T> shift[2] = {load(log_sums_ + first), load(log_sums_ + first + kLanes<T>)};
    const Vec<T> expected[2] = {load(expected_ + first), load(expected_ + first + kLanes<T>)};
    for (int64_t j = 0; j < keys; ++j) {
      for (int i = 0; i < 2; ++i) {
        const int64_t at = j * kBlockQueries + i * kLanes<T>;
        const Vec<T> weight = any_exp(hn::Sub(load(weights + at), shift[i]));
        const auto dropped = [&](Vec<T> x) __attribute__((always_inline)) HWY_ATTR {
          return kDrops ? hn::Mul(x, load(factors + j * kPanel<T> + i * kLanes<T>)) : x;
        };
        store(dropped(weight), weights + at);
        store(hn::Mul(weight, hn::Sub(dropped(load(dscores + at)), expected[i])), dscores + at);
      }
    }
  }

  // The log-sum-exp is the caller's, so nothing bounds the argument.
  static HWY_INLINE Vec<T> any_exp(Vec<T> x) {
    if constexpr (std::is_same_v<T, float>) x = math::at_most(x, 89.0F);
    return softmax_exp(x);
  }

  // sums[key] += the sum over queries of factors[key][query] * rows[query]
  void add_products(const T* factors, const T* rows, T* sums, int64_t stride, Range keys, int64_t queries) const {
    multiply<T>({factors, backward_.by_block.data(), problem_.by_one.data()}, {rows, stride},
                {sums + keys.begin * stride, stride, true}, keys.size(), queries, stride);
  }

  void run_block(int64_t head, Range block, T* sums) const {
    const int64_t width = problem_.width;
    const int64_t value_width = problem_.value_width;
    const HeadMatrix k = problem_.k.matrix(launch_.inputs[kK], head / problem_.heads_per_key_head);
    const HeadMatrix v = problem_.v.matrix(launch_.inputs[kV], head / problem_.heads_per_key_head);
    const std::optional<HeadMatrix> mask = problem_.mask_of(launch_, head);
    read_queries(head, block);

    for (int64_t first_key = 0, end = problem_.visible_keys(block.end); first_key < end; first_key += kGradientKeys) {
      const Range keys{first_key, std::min(first_key + kGradientKeys, end)};
      k.read(keys, keys_, width);
      v.read(keys, values_, value_width);
      // Under a causal mask the first panels may see none of these keys.
      const int64_t skipped =
          problem_.causal ? std::max<int64_t>(first_key - block.begin, 0) / kPanel<T> * kPanel<T> : 0;
      for (int64_t first = skipped; first < block.size(); first += kPanel<T>) {
        const Range queries = panel_of(block, first);
        const int64_t seen = std::min(keys.end, problem_.visible_keys(queries.end)) - first_key;
        score_panel<T>(problem_, mask, q_panels_ + first * width, queries, keys_, {first_key, first_key + seen},
                       {weights_ + first, kBlockQueries});
        multiply<T>({values_, problem_.by_value_width.data(), problem_.by_one.data()},
                    {dout_panels_ + first * value_width, kPanel<T>}, {dscores_ + first, kBlockQueries, false}, seen,
                    value_width);
        if (problem_.kept) {
          T factors[kGradientKeys * kPanel<T>];
          dropout_panel(problem_, launch_, head, queries, {first_key, first_key + seen}, factors);
          differentiate_softmax<true>(first, seen, factors);
        } else {
          differentiate_softmax<false>(first, seen);
        }
        for (int64_t j = seen; j < keys.size(); ++j) {
          for (T* matrix : {weights_, dscores_}) std::fill_n(matrix + j * kBlockQueries + first, kPanel<T>, T{});
        }
        multiply<T>({keys_, problem_.by_one.data(), problem_.by_width.data()}, {dscores_ + first, kBlockQueries},
                    {dq_panels_ + first * width, kPanel<T>, first_key > 0}, width, seen);
      }
      add_products(weights_ + skipped, dout_rows_ + skipped * backward_.value_stride, backward_.value_sums(sums),
                   backward_.value_stride, keys, block.size() - skipped);
      add_products(dscores_ + skipped, q_rows_ + skipped * backward_.key_stride, sums, backward_.key_stride, keys,
                   block.size() - skipped);
    }

    const HeadMatrix dq = backward_.dq.matrix(launch_.outputs[0], head);
    for (int64_t first = 0; first < block.size(); first += kPanel<T>) {
      scale(dq_panels_ + first * width, width * kPanel<T>);
      dq.write_transposed(panel_of(block, first), dq_panels_ + first * width, kPanel<T>);
    }
  }

  const Backward<T>& backward_;
  const AttentionProblem& problem_;
  const Launch& launch_;
  T* split_sums_;
  T *q_panels_, *dq_panels_, *dout_panels_, *out_panel_, *q_rows_, *dout_rows_, *log_sums_, *expected_;
  T *keys_, *values_, *weights_, *dscores_, *own_sums_;
  AttentionScratch<T> scratch_;
};

template <class T>
class AttentionBackward final : public Kernel {
 public:
  AttentionBackward(const KernelRequest& request, const prim::AttentionRule& rule) : backward_(request, rule) {}

  std::string name() const override { return "attention gradient"; }

  void run(const Launch& launch) const override {
    const int64_t units = backward_.key_heads * backward_.splits;
    const Storage storage = backward_.splits > 1 ? allocate(units * backward_.sums_size() * sizeof(T)) : nullptr;
    T* const split_sums = static_cast<T*>(storage.get());
    run_units<Worker<T>>(launch.threads, backward_.problem.parts, units, backward_, launch, split_sums);
    if (split_sums) launch.threads.run(static_cast<int>(units), [&](int unit) { join(launch, split_sums, unit); });
  }

 private:
  void join(const Launch& launch, T* split_sums, int64_t unit) const {
    const int64_t key_head = unit / backward_.splits;
    const Range keys = share(backward_.problem.keys, backward_.splits, unit % backward_.splits);
    T* const sums = split_sums + key_head * backward_.splits * backward_.sums_size();
    for (const auto& [total, stride] :
         {Strided<T>{sums, backward_.key_stride}, Strided<T>{backward_.value_sums(sums), backward_.value_stride}}) {
      for (int64_t split = 1; split < backward_.splits; ++split) {
        const T* const other = total + split * backward_.sums_size();
        for (int64_t i = keys.begin * stride; i < keys.end * stride; i += kLanes<T>) {
          store(hn::Add(load(total + i), load(other + i)), total + i);
        }
      }
    }
    backward_.write_sums(launch, key_head, sums, keys);
  }

  Backward<T> backward_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention_backward(const KernelRequest& request, const prim::AttentionRule& rule) {
  if (request.inputs[kQ].dtype == DType::F64) return std::make_unique<AttentionBackward<double>>(request, rule);
  return std::make_unique<AttentionBackward<float>>(request, rule);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
