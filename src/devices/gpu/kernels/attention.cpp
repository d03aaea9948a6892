// Attention without its score matrix. A group owns a block of rows of one output and goes through the blocks of the
// other sequence. For each it works out a tile of scores, turns them into weights in local memory, and multiplies.
#include "devices/gpu/kernels/kernels.h"
#include "devices/gpu/kernels/live_count.h"
#include "devices/gpu/kernels/split_attention.h"
#include "devices/gpu/kernels/tile.h"
#include "ops/reference.h"

namespace weft::gpu {
namespace {

// The queries or the keys: which head the kernel is at, which block, and how many there are.
struct Sequence {
  std::string head;
  std::string first;
  std::string length;
};

class AttentionWriter {
 public:
  // The group's own rows are those of `output`.
  AttentionWriter(StepCode& step, const AttentionCall& call, const Operand& output, bool owns_keys)
      : w(step),
        rule_(call.rule),
        q_(call.q),
        k_(call.k),
        mask_(call.mask),
        kept_(call.kept),
        output_(output),
        owns_keys_(owns_keys),
        side_(step.target.side()) {
    const Dims sizes = output.access.sizes();
    choose_tiles(sizes[2], sizes[3]);
    const Dims grid{sizes[0], sizes[1], ceil_div(sizes[2], block()), ceil_div(sizes[3], results.columns * side_)};
    const Names at = w.split(w.groups(element_count(grid)), grid);
    w.add("const I batch = $0, $1 = $2, $3 = $4 * $5, first_column = $6 * $7;",
          {at[0], own().head, at[1], own().first, at[2], block(), at[3], results.columns * side_});
    declare_live_count(w, "queries", call.query_count, size(q_, 2));
    declare_live_count(w, "keys", call.key_count, size(k_, 2));
    w.name("columns", sizes[3]);
    w.name("causal", rule_.causal ? 1 : 0);
    Tile::declare_threads(w, false);
    results.declare_zeros(w, "results");
    w.share("weights", type(), size_of(w.compute(output.dtype)), block() * (block() + 1));
  }

  std::string type() const { return w.type(output_.dtype); }
  std::string scale() { return w.value(HostValue::constant(rule_.scale, output_.dtype)); }
  int64_t block() const { return scores.rows * side_; }

  // What dropout leaves of a weight, or of its slope. It multiplies, so that a NaN shows even where it is dropped.
  std::string after_dropout(Name value, Name query, Name key) {
    if (kept_ == nullptr) return value;
    return fill("$0 * ($1 != 0 ? $2 : 0)", {value, w.load(*kept_, {"batch", "head", query, key}),
                                            w.value(HostValue::constant(1 / (1 - rule_.dropout), output_.dtype))});
  }

  void open_blocks() {
    const int64_t heads_per_key_head = size(q_, 1) / size(k_, 1);
    if (owns_keys_) {
      w.add(R"(for (I head = key_head * $0; head < (key_head + 1) * $0; ++head)
for (I first_query = causal != 0 ? first_key : 0; first_query < queries; first_query += $1) {)",
            {w.size(heads_per_key_head), block()});
    } else {
      w.add(R"(const I key_head = $0;
const I end_key = first_query >= queries ? 0 : causal != 0 ? lesser(keys, first_query + $1) : keys;
for (I first_key = 0; first_key < end_key; first_key += $1) {)",
            {w.quotient("head", heads_per_key_head), block()});
    }
    multiply_rows("scores", q_, k_);
  }

  // Declares a tile of the products of rows that go with queries and rows that go with keys.
  void multiply_rows(std::string_view sums, const Operand& by_query, const Operand& by_key) {
    const TileFactor query_rows = rows_of(by_query, queries_);
    const TileFactor key_rows = rows_of(by_key, keys_);
    scores.declare_zeros(w, sums);
    scores.multiply(w, sums, owns_keys_ ? key_rows : query_rows, owns_keys_ ? query_rows : key_rows, "0",
                    w.size(size(by_query, 3)));
  }

  // Sets scores[i][j] to what `value` makes of the score, its query and its key, or to `hidden`.
  void map_scores(Name hidden, const std::function<std::string(Name score, Name query, Name key)>& value) {
    scores.for_each(w, own().first, other().first, [&](Name row, Name column) {
      Name query = owns_keys_ ? column : row;
      Name key = owns_keys_ ? row : column;
      w.add("if ($0 < queries && $1 < keys && (causal == 0 || $1 <= $0)) {", {query, key});
      std::string score = w.let(type(), "scores[i][j] * $0", {scale()});
      if (mask_ != nullptr) score = w.let(type(), "$0 + $1", {score, w.load(*mask_, {"batch", "head", query, key})});
      w.add("scores[i][j] = $0;\n} else {\nscores[i][j] = $1;\n}", {value(score, query, key), hidden});
    });
  }

  // Adds the rows of `values`, weighted by scores[i][j], to the results. A group of queries may leave its dropout
  // until here, where the scores hold no registers.
  void close_blocks(const Operand& values, bool drops = false) {
    scores.for_each(w, "0", "0", [&](Name row, Name column) {
      w.add("weights[$0 * $1 + $2] = scores[i][j];", {row, block() + 1, column});
    });
    w.add("BARRIER;");
    const TileFactor weights{own().first, own().length, true, [&](Name row, Name k) {
                               const std::string weight = fill("weights[($0 - $1) * $2 + $3 - $4]",
                                                               {row, own().first, block() + 1, k, other().first});
                               return drops ? after_dropout(weight, row, k) : weight;
                             }};
    const TileFactor rows{"first_column", "columns", lies_closer(values.access.axes[2], values.access.axes[3]),
                          [&](Name column, Name k) {
                            return w.load(values, {"batch", other().head, k, column});
                          }};
    results.multiply(w, "results", weights, rows, other().first,
                     w.let("I", "lesser($0 + $1, $2)", {other().first, block(), other().length}));
    w.add("}");
  }

  void store_results(Name value) {
    results.for_each(w, own().first, "first_column", [&](Name row, Name column) {
      w.add("if ($0 < $1 && $2 < columns) {", {row, w.size(size(output_, 2)), column});
      w.store(output_, {"batch", own().head, row, column}, value);
      w.add("}");
    });
  }

  Writer w;
  Tile scores{};
  Tile results{};

 private:
  static int64_t size(const Operand& operand, size_t axis) { return axis_size(operand.access.axes[axis]); }
  const Sequence& own() const { return owns_keys_ ? keys_ : queries_; }
  const Sequence& other() const { return owns_keys_ ? queries_ : keys_; }

  void choose_tiles(int64_t length, int64_t width) {
    const DType dtype = output_.dtype;
    results = {dtype, length > 2 * side_ ? 4 : 2, width > 4 * side_ ? 8 : 4};
    const auto local_bytes = [&] {
      const int64_t rows = results.rows * side_;
      return (results.local_elements(side_) + rows * (rows + 1 + side_)) * size_of(dtype);
    };
    while (results.rows > 1 && local_bytes() > w.target().local_bytes) results.rows /= 2;
    scores = {dtype, results.rows, results.rows};
  }

  TileFactor rows_of(const Operand& operand, const Sequence& sequence) {
    return {sequence.first, sequence.length, lies_closer(operand.access.axes[3], operand.access.axes[2]),
            [this, &operand, &sequence](Name row, Name k) {
              return w.load(operand, {"batch", sequence.head, row, k});
            }};
  }

  const Sequence queries_{"head", "first_query", "queries"};
  const Sequence keys_{"key_head", "first_key", "keys"};
  const prim::AttentionRule& rule_;
  const Operand& q_;
  const Operand& k_;
  const Operand* mask_;
  const Operand* kept_;
  const Operand& output_;
  bool owns_keys_;
  int64_t side_;
};

// Combines `own`[i] over the threads that share a row, into `all`[i]. The pattern combines $0 and $1.
void combine_across(AttentionWriter& a, std::string_view own, std::string_view all, std::string_view pattern) {
  Writer& w = a.w;
  const int64_t side = w.target().side();
  w.share("row_parts", a.type(), size_of(w.compute(a.scores.dtype)), a.block() * side);
  w.repeat("i", a.scores.rows);
  w.add("row_parts[(down + i * $0) * $0 + across] = $1[i];\n}\nBARRIER;", {side, own});
  w.repeat("i", a.scores.rows);
  w.repeat("j", side);
  const std::string whole = fill("$0[i]", {all});
  w.add("$0 = $1;\n}\n}", {whole, fill(pattern, {whole, fill("row_parts[(down + i * $0) * $0 + j]", {side})})});
}

// For each query, the product of its output and that output's gradient.
Operand add_expected_weights(StepCode& step, const Operand& dout, const Operand& out) {
  const Dims sizes = out.access.sizes();
  const DType compute = compute_type(out.dtype);
  Operand sums = step.scratch(compute, {sizes[0], sizes[1], sizes[2]});
  Loop loop{{},
            {{.dtype = dout.dtype, .place = {dout.buffer, dout.access.offset}},
             {.dtype = out.dtype, .place = {out.buffer, out.access.offset}},
             {.kind = Instruction::Kind::Map, .dtype = compute, .op = &element_op("mul"), .args = {0, 1}}},
            {{2, {sums.buffer}, prim::Reduction::Sum}}};
  for (size_t d = 0; d < 4; ++d) {
    append_axes(loop, std::vector{dout.access.axes[d], out.access.axes[d], d < 3 ? sums.access.axes[d] : Axis{}},
                sizes[d]);
  }
  add_loop(step, std::move(loop));
  return sums;
}

// `masks` are the primitive's last, optional inputs.
AttentionCall attention_call(const prim::AttentionRule& rule, std::span<const Operand> qkv,
                             std::span<const Operand> masks) {
  return {rule,
          qkv[0],
          qkv[1],
          qkv[2],
          masks.size() > rule.extra_inputs() ? &masks.front() : nullptr,
          rule.dropout != 0 ? &masks.back() : nullptr};
}

// The outputs are the result and perhaps the log-sum-exp.
void add_attention(StepCode& step, const AttentionCall& call, std::span<const Operand> outputs) {
  if (add_split_attention(step, call, outputs)) return;
  AttentionWriter a(step, call, outputs[0], false);
  Writer& w = a.w;
  const int64_t rows = a.scores.rows;
  // Weights are taken relative to the top score so far. Each thread sums only its own, until the end.
  w.add("$0 top[$1], next_top[$1], own_total[$1] = {0}, total[$1] = {0};", {a.type(), rows});
  w.repeat("i", rows);
  w.add("top[i] = next_top[i] = -INFINITE;\n}");

  a.open_blocks();
  a.map_scores("-INFINITE", [&](Name score, Name, Name) {
    w.add("next_top[i] = fmax(next_top[i], $0);", {score});
    return score;
  });
  combine_across(a, "next_top", "next_top", "fmax($0, $1)");
  w.repeat("i", rows);
  w.add(R"(const $0 base = next_top[i] == -INFINITE ? 0 : next_top[i], fade = exp(top[i] - base);
top[i] = next_top[i];
own_total[i] *= fade;)",
        {a.type()});
  w.repeat("j", a.results.columns);
  w.add("results[i][j] *= fade;\n}");
  w.repeat("j", rows);
  w.add("scores[i][j] = exp(scores[i][j] - base);\nown_total[i] += scores[i][j];\n}\n}");
  a.close_blocks(call.v, true);

  combine_across(a, "own_total", "total", "$0 + $1");
  a.store_results("total[i] == 0 ? 0 : results[i][j] / total[i]");
  if (outputs.size() == 1) return w.finish("attention");
  w.repeat("i", rows);
  const std::string query = w.let("I", "first_query + down + i * $0", {step.target.side()});
  w.add("if ($0 < queries && across == 0 && first_column == 0) {", {query});
  w.store(outputs[1], {"batch", "head", query}, "total[i] == 0 ? 0 : top[i] + log(total[i])");
  w.add("}\n}");
  w.finish("attention");
}

}  // namespace

void add_kernel(StepCode& step, const KernelCall& call, const prim::Attention& attention) {
  add_attention(step, attention_call(attention.rule, call.inputs, std::span(call.inputs).subspan(3)), call.outputs);
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::LiveAttention& attention) {
  AttentionCall live = attention_call(attention.rule, call.inputs, std::span(call.inputs).subspan(5));
  live.query_count = &call.inputs[3];
  live.key_count = &call.inputs[4];
  add_attention(step, live, call.outputs);
}

// A kernel for each gradient, so that every element has one owner and no sum needs atomics.
void add_kernel(StepCode& step, const KernelCall& call, const prim::AttentionBackward& attention) {
  const Operand& dout = call.inputs[0];
  const std::span<const Operand> qkv = std::span(call.inputs).subspan(1, 3);
  const AttentionCall forward = attention_call(attention.rule, qkv, std::span(call.inputs).subspan(6));
  const bool needs_expected = call.outputs[0].buffer != kNoBuffer || call.outputs[1].buffer != kNoBuffer;
  const Operand expected = needs_expected ? add_expected_weights(step, dout, call.inputs[4]) : Operand{};
  for (size_t which = 0; which < 3; ++which) {
    if (call.outputs[which].buffer == kNoBuffer) continue;
    const bool of_values = which == 2;
    AttentionWriter a(step, forward, call.outputs[which], which != 0);
    a.open_blocks();
    if (!of_values) a.multiply_rows("slopes", dout, qkv[2]);
    a.map_scores("0", [&](Name score, Name query, Name key) {
      const Names row{"batch", "head", query};
      const std::string weight = fill("exp($0 - $1)", {score, a.w.load(call.inputs[5], row)});
      if (of_values) return a.after_dropout(weight, query, key);
      return fill("$0 * ($1 - $2) * $3",
                  {weight, a.after_dropout("slopes[i][j]", query, key), a.w.load(expected, row), a.scale()});
    });
    a.close_blocks(of_values ? dout : qkv[1 - which]);
    a.store_results("results[i][j]");
    a.w.finish("attention gradient");
  }
}

}  // namespace weft::gpu
