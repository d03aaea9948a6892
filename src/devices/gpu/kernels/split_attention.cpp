#include "devices/gpu/kernels/split_attention.h"

#include <algorithm>
#include <bit>

#include "devices/gpu/kernels/live_count.h"
#include "devices/gpu/kernels/wide_reader.h"

namespace weft::gpu {
namespace {

constexpr int64_t kMostSplitQueries = 8;
// A group's rows are queries of the heads that share a key head, so that they share its loads.
constexpr int64_t kMostRowsOfAGroup = 4;
// Their vectors make two whole sectors of a cache line.
constexpr int64_t kThreadsOfAKey = 4;
// Of keys or of values, in one thread's registers.
constexpr int64_t kMostHeldVectors = 16;
constexpr int64_t kMostKeyParts = 64;

// A softmax over some of the keys: its top score, and relative to that its sum of weights and of weighted values.
struct PartialSoftmax {
  std::string top;
  std::string total;
  std::string result;
};

// Of the `count` that `term` gives for each value of the variable `other`.
PartialSoftmax merge_softmaxes(Writer& w, Name count, const PartialSoftmax& term) {
  w.add(R"(float merged_top = -INFINITE, merged_total = 0, merged_result = 0;
for (I other = 0; other < $0; ++other) merged_top = fmax(merged_top, $1);
for (I other = 0; other < $0; ++other) {
const float share = exp($1 - (merged_top == -INFINITE ? 0 : merged_top));
merged_total = fma(share, $2, merged_total);
merged_result = fma(share, $3, merged_result);
})",
        {count, term.top, term.total, term.result});
  return {"merged_top", "merged_total", "merged_result"};
}

// At `batch`, `head`, `query` and `column`.
void store_softmax(Writer& w, std::span<const Operand> outputs, const PartialSoftmax& whole) {
  w.store(outputs[0], {"batch", "head", "query", "column"}, fill("$0 == 0 ? 0 : $1 / $0", {whole.total, whole.result}));
  if (outputs.size() == 1) return;
  w.add("if (column == 0) {");
  w.store(outputs[1], {"batch", "head", "query"}, fill("$0 == 0 ? 0 : $1 + log($0)", {whole.total, whole.top}));
  w.add("}");
}

// A group goes through its keys a chunk at a time. For the scores, a few threads share each key. For the result, a
// thread has one vector of columns and some of the chunk's keys, over which it keeps a running softmax of its own.
class SplitAttention {
 public:
  SplitAttention(StepCode& step, const AttentionCall& call)
      : step_(step),
        call_(call),
        q_sizes_(call.q.access.sizes()),
        v_sizes_(call.v.access.sizes()),
        threads_(step.target.group_size()),
        width_(WideReader::width(call.k.dtype)),
        sharing_(q_sizes_[1] / v_sizes_[1]),
        rows_(std::min(kMostRowsOfAGroup, power_of_two_from(sharing_ * q_sizes_[2]))),
        key_vectors_(ceil_div(q_sizes_[3], kThreadsOfAKey * width_)),
        column_threads_(std::max(kThreadsOfAKey, power_of_two_from(ceil_div(v_sizes_[3], width_)))) {}

  bool is_suited() const {
    const int64_t local_floats = rows_ * (features() + threads_ + chunk()) + threads_ * width_ + 2 * key_lanes();
    return call_.kept == nullptr && compute_type(call_.k.dtype) == DType::F32 && q_sizes_[2] <= kMostSplitQueries &&
           WideReader::fits(step_, call_.k, 3) && WideReader::fits(step_, call_.v, 3) && column_threads_ <= threads_ &&
           std::max(key_vectors_, value_vectors()) <= kMostHeldVectors &&
           local_floats * size_of(DType::F32) <= step_.target.local_bytes;
  }

  void add(std::span<const Operand> outputs) const {
    const int64_t parts = std::min({ceil_div(step_.target.busy_groups(), q_sizes_[0] * v_sizes_[1] * row_tiles()),
                                    ceil_div(v_sizes_[2], chunk()), kMostKeyParts});
    if (parts <= 1) return add_parts(1, [&](Writer& w, const PartialSoftmax& all) { store_softmax(w, outputs, all); });

    const Dims by_row{q_sizes_[0], q_sizes_[1], q_sizes_[2], parts};
    const Operand tops = step_.scratch(DType::F32, by_row);
    const Operand totals = step_.scratch(DType::F32, by_row);
    const Operand results = step_.scratch(DType::F32, {q_sizes_[0], q_sizes_[1], q_sizes_[2], parts, v_sizes_[3]});
    add_parts(parts, [&](Writer& w, const PartialSoftmax& own) {
      w.store(results, {"batch", "head", "query", "part", "column"}, own.result);
      w.add("if (column == 0) {");
      w.store(tops, {"batch", "head", "query", "part"}, own.top);
      w.store(totals, {"batch", "head", "query", "part"}, own.total);
      w.add("}");
    });

    Writer w(step_);
    w.declare_split(w.threads(element_count(outputs[0].access.sizes())),
                    {{"batch", q_sizes_[0]}, {"head", q_sizes_[1]}, {"query", q_sizes_[2]}, {"column", v_sizes_[3]}});
    const Names at{"batch", "head", "query", "other"};
    const std::string count = w.size(parts);
    const PartialSoftmax term{w.load(tops, at), w.load(totals, at),
                              w.load(results, {"batch", "head", "query", "other", "column"})};
    store_softmax(w, outputs, merge_softmaxes(w, count, term));
    w.finish("merge attention");
  }

 private:
  using Finisher = std::function<void(Writer&, const PartialSoftmax&)>;

  static int64_t power_of_two_from(int64_t n) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n))); }
  int64_t row_tiles() const { return ceil_div(sharing_ * q_sizes_[2], rows_); }
  int64_t chunk() const { return threads_ / kThreadsOfAKey; }
  int64_t features() const { return key_vectors_ * kThreadsOfAKey * width_; }
  int64_t key_lanes() const { return threads_ / column_threads_; }
  int64_t value_vectors() const { return column_threads_ / kThreadsOfAKey; }

  void add_parts(int64_t parts, const Finisher& finish) const {
    Writer w(step_);
    w.declare_split(w.groups(q_sizes_[0] * v_sizes_[1] * parts * row_tiles()),
                    {{"batch", q_sizes_[0]}, {"key_head", v_sizes_[1]}, {"part", parts}, {"tile_row", row_tiles()}});
    declare_live_count(w, "queries", call_.query_count, q_sizes_[2]);
    declare_live_count(w, "keys", call_.key_count, v_sizes_[2]);
    w.name("features", q_sizes_[3]);
    w.name("columns", v_sizes_[3]);
    w.name("sharing", sharing_);
    w.name("causal", call_.rule.causal ? 1 : 0);
    w.reach(v_sizes_[2] + parts * chunk());
    w.add(R"(const I first_row = tile_row * $0;
const I end_key = first_row >= queries * sharing ? 0 : causal != 0 ? lesser(keys, queries) : keys;
const int key_lane = THREAD / $1, first_column = THREAD % $1 * $2;
float top[$0], total[$0] = {0}, results[$0][$2] = {{0}};)",
          {rows_, column_threads_, width_});
    w.repeat("i", rows_);
    w.add("top[i] = -INFINITE;\n}");
    stage_queries(w);

    // The parts take chunks in turn, so that they have equal work at any count of keys.
    w.add("for (I first_key = part * $0; first_key < end_key; first_key += $1) {", {chunk(), w.size(parts * chunk())});
    multiply_keys(w);
    // The values are on their way while the scores are finished.
    WideReader(w, call_.v).load("values", value_vectors(), [&](Name number) {
      return vector_offset(w, call_.v, fill("key_lane + $0 * $1", {number, key_lanes()}), "first_column");
    });
    w.add("BARRIER;");
    finish_scores(w);
    w.add("BARRIER;");
    add_values(w);
    w.add("}");

    merge_lanes(w, finish);
    w.finish("split attention");
  }

  void declare_row(Writer& w, Name row) const {
    const std::string index = w.let("I", "first_row + $0", {row});
    w.add("const I query = $0, head = key_head * sharing + $1 - query * sharing;",
          {w.quotient(index, sharing_), index});
  }

  // Past the live keys or the last feature it is that of the last, so that the load needs no branch.
  std::string vector_offset(Writer& w, const Operand& rows, Name key, Name feature) const {
    return w.offset({"batch", "key_head", w.let("I", "lesser(first_key + $0, end_key - 1)", {key}),
                     w.let("I", "lesser($0, $1)", {feature, w.size(rows.access.sizes()[3] - width_)})},
                    rows.access.layout().strides);
  }

  void stage_queries(Writer& w) const {
    w.share("query_rows", "float", size_of(DType::F32), rows_ * features());
    w.add("for (int item = THREAD; item < $0 * $1; item += GROUP_SIZE) {\nconst I feature = item % $1;",
          {rows_, features()});
    declare_row(w, fill("item / $0", {features()}));
    w.add("query_rows[item] = query < queries && feature < features ? $0 : 0;\n}\nBARRIER;",
          {w.load(call_.q, {"batch", "head", "query", "feature"})});
  }

  void multiply_keys(Writer& w) const {
    w.share("dots", "float", size_of(DType::F32), rows_ * threads_);
    const auto first_feature = [&](Name number) {
      return fill("($0 * $1 + THREAD % $1) * $2", {number, kThreadsOfAKey, width_});
    };
    WideReader(w, call_.k).load("key_vectors", key_vectors_, [&](Name number) {
      return vector_offset(w, call_.k, fill("THREAD / $0", {kThreadsOfAKey}), first_feature(number));
    });
    w.repeat("i", rows_);
    w.add("float sum = 0;");
    w.repeat("n", key_vectors_);
    w.add("const int feature = $0;\nif (feature < features) {", {first_feature("n")});
    w.repeat("j", width_);
    w.add("sum = fma(query_rows[i * $0 + feature + j], $1, sum);\n}\n}\n}\ndots[i * GROUP_SIZE + THREAD] = sum;\n}",
          {features(), WideReader::element(call_.k.dtype, "key_vectors[n]", "j")});
  }

  // There are no more rows than threads to a key, so a thread has at most one score.
  void finish_scores(Writer& w) const {
    static_assert(kMostRowsOfAGroup <= kThreadsOfAKey);
    w.share("scores", "float", size_of(DType::F32), rows_ * chunk());
    w.add("if (THREAD < $0 * $1) {\nconst I key = first_key + THREAD % $1;", {rows_, chunk()});
    declare_row(w, fill("THREAD / $0", {chunk()}));
    w.add(
        "float score = -INFINITE;\nif (query < queries && key < keys && (causal == 0 || key <= query)) {\nscore = 0;");
    w.repeat("j", kThreadsOfAKey);
    w.add("score += dots[THREAD * $0 + j];\n}\nscore *= $1;",
          {kThreadsOfAKey, w.value(HostValue::constant(call_.rule.scale, DType::F32))});
    if (call_.mask != nullptr) w.add("score += $0;", {w.load(*call_.mask, {"batch", "head", "query", "key"})});
    w.add("}\nscores[THREAD] = score;\n}");
  }

  void add_values(Writer& w) const {
    const std::string score = fill("scores[i * $0 + key_lane + n * $1]", {chunk(), key_lanes()});
    w.repeat("i", rows_);
    w.add("float next_top = top[i];");
    w.repeat("n", value_vectors());
    w.add(R"(next_top = fmax(next_top, $0);
}
const float base = next_top == -INFINITE ? 0 : next_top, fade = exp(top[i] - base);
top[i] = next_top;
total[i] *= fade;)",
          {score});
    w.repeat("j", width_);
    w.add("results[i][j] *= fade;\n}");
    w.repeat("n", value_vectors());
    w.add("if (first_key + key_lane + n * $0 < end_key) {\nconst float weight = exp($1 - base);\ntotal[i] += weight;",
          {key_lanes(), score});
    w.repeat("j", width_);
    w.add("results[i][j] = fma(weight, $0, results[i][j]);\n}\n}\n}\n}",
          {WideReader::element(call_.v.dtype, "values[n]", "j")});
  }

  // A row at a time, which keeps the local memory small.
  void merge_lanes(Writer& w, const Finisher& finish) const {
    w.share("lane_tops", "float", size_of(DType::F32), key_lanes());
    w.share("lane_totals", "float", size_of(DType::F32), key_lanes());
    w.share("lane_results", "float", size_of(DType::F32), threads_ * width_);
    w.repeat("i", rows_);
    w.add("if (first_column == 0) {\nlane_tops[key_lane] = top[i];\nlane_totals[key_lane] = total[i];\n}");
    w.repeat("j", width_);
    w.add("lane_results[THREAD * $0 + j] = results[i][j];\n}\nBARRIER;", {width_});
    declare_row(w, "i");
    w.add("for (I column = THREAD; column < columns && query < $0; column += GROUP_SIZE) {", {w.size(q_sizes_[2])});
    finish(w, merge_softmaxes(w, std::to_string(key_lanes()),
                              {"lane_tops[other]", "lane_totals[other]",
                               fill("lane_results[other * $0 + column]", {column_threads_ * width_})}));
    w.add("}\nBARRIER;\n}");
  }

  StepCode& step_;
  const AttentionCall& call_;
  Dims q_sizes_;
  Dims v_sizes_;
  int64_t threads_;
  int64_t width_;    // of a vector
  int64_t sharing_;  // the heads of one key head
  int64_t rows_;
  int64_t key_vectors_;  // of one thread
  int64_t column_threads_;
};

}  // namespace

bool add_split_attention(StepCode& step, const AttentionCall& call, std::span<const Operand> outputs) {
  const SplitAttention attention(step, call);
  if (!attention.is_suited()) return false;
  attention.add(outputs);
  return true;
}

}  // namespace weft::gpu
