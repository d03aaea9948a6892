// Loops with reductions. Each thread combines some of a line, and then the line's threads combine their totals. If a
// line is split between groups, a second kernel joins the parts. The order is fixed, so results repeat bit for bit.
#include <algorithm>

#include "devices/gpu/kernels/accumulator.h"
#include "devices/gpu/kernels/loop_body.h"
#include "devices/gpu/kernels/rows.h"
#include "devices/gpu/kernels/vector_loop.h"

namespace weft::gpu {
namespace {

using Stage = Rows::Stage;

// Stores that take different outputs of one reduction share it.
struct Total {
  prim::Reduction kind;
  DType dtype;
  int value;
  int64_t first_store;
  std::string name;   // of an array, with one for each of the thread's lines
  Operand partial{};  // [lines, parts, fields]

  bool serves(const Store& store) const { return store.reduction == kind && store.value == value; }
  std::string own() const { return name + "[0]"; }
};

std::vector<Total> totals_of(const Loop& loop, int64_t stage) {
  std::vector<Total> totals;
  for (int64_t s = 0; s < std::ssize(loop.stores); ++s) {
    const Store& store = loop.stores[s];
    if (!store.reduction || std::ranges::any_of(totals, [&](const Total& t) { return t.serves(store); })) continue;
    totals.push_back({*store.reduction, loop.body[store.value].dtype, store.value, s, fill("total$0_$1", {stage, s})});
  }
  return totals;
}

// One kernel. After a chain, the thread's line is `own_line`, and its totals are the first of their arrays.
class RowWriter {
 public:
  RowWriter(StepCode& step, const Rows::Sharing& sharing) : step_(step), w_(step), sharing_(sharing) {
    sharing.split.declare(w_);
    w_.add("const bool is_live = line < lines;\nI own_line = line * $0;", {sharing.across});
  }

  void reduce(const Stage& stage, const std::vector<Total>& totals, const PartialSums& result) {
    const int64_t width = sharing_.along * sharing_.across;
    const int64_t positions = width > 1 ? 1 : positions_per_thread(step_.target, stage.loop);
    Dims kept = stage.kept();
    if (sharing_.across > 1) kept.back() /= width;
    const Names line = w_.split("line", kept);
    open_chain(totals, positions);
    if (width > 1) {
      write_vectors_of(stage, line, width);
    } else {
      write_positions(w_, stage.loop, result, line, "lanes", "end", in_registers(stage.loop));
    }
    for (const Total& total : totals) accumulate(total, positions);
    close_chain(totals);
  }

  void store_parts(std::vector<Total>& totals, int64_t lines) {
    w_.add("if (is_live && lane == 0) {");
    for (Total& total : totals) {
      const Names fields = accumulator(total).fields();
      total.partial = step_.scratch(total.dtype, {lines, sharing_.split.parts, std::ssize(fields)});
      const Array partial = w_.array(total.partial);
      for (int64_t f = 0; f < std::ssize(fields); ++f) {
        w_.add(partial.store(fill("(own_line * parts + part) * $0 + $1", {std::ssize(fields), f}),
                             total.own() + fields[f]));
      }
    }
    w_.add("}");
    end_line(totals);
  }

  void join_parts(const std::vector<Total>& totals) {
    open_chain(totals, 1);
    for (const Total& total : totals) {
      const Accumulator sum = accumulator(total);
      const Names fields = sum.fields();
      const Array partial = w_.array(total.partial);
      w_.add("{\n$0 term;", {sum.type()});
      for (int64_t f = 0; f < std::ssize(fields); ++f) {
        w_.add("term$0 = $1;",
               {fields[f], partial.load(fill("(line * end + start) * $0 + $1", {std::ssize(fields), f}))});
      }
      w_.add("$0 = $1;\n}", {total.own(), sum.combined(total.own(), "term")});
    }
    close_chain(totals);
  }

  // Stores the first stage's totals, and does the other stages.
  void follow(std::span<const Stage> stages, const std::vector<Total>& totals) {
    store_totals(stages[0], totals);
    for (int64_t s = 1; s < std::ssize(stages); ++s) {
      if (stages[s].is_per_line()) {
        write_per_line(stages[s], std::ranges::all_of(stages.subspan(s), &Stage::is_per_line));
        continue;
      }
      const std::vector<Total> later = totals_of(stages[s].loop, s);
      reduce(stages[s], later, {});
      store_totals(stages[s], later);
    }
    end_line(totals);
  }

  void finish(std::string_view name, int64_t followers) {
    w_.finish(fill(followers == 0   ? "$0$1"
                   : followers == 1 ? "$0$1 + 1 loop"
                                    : "$0$1 + $2 loops",
                   {sharing_.along * sharing_.across > 1 ? "vector " : "", name, followers}));
  }

 private:
  Accumulator accumulator(const Total& total) { return {w_, total.kind, total.dtype}; }

  Names in_registers(const Loop& loop) const {
    Names given;
    for (const Instruction& load : loop.body) {
      const auto held = line_values_.find(load.place.buffer);
      given.push_back(held != line_values_.end() ? held->second : "");
    }
    return given;
  }

  void open_chain(const std::vector<Total>& totals, int64_t positions) {
    for (const Total& total : totals) {
      const Accumulator sum = accumulator(total);
      w_.add("$0 $1[$2] = {$3};",
             {sum.type(), total.name, sharing_.across, join(Names(sharing_.across, sum.empty()), ", ")});
    }
    w_.add("for (I start = is_live ? first + lane : end; start < end; start += $0 * lanes) {", {positions});
  }

  void write_vectors_of(const Stage& stage, Names at, int64_t width) {
    Dims reduced = stage.reduced();
    if (sharing_.along > 1) reduced.back() /= width;
    std::ranges::copy(w_.split("start", reduced), std::back_inserter(at));
    const int64_t axis = (sharing_.along > 1 ? std::ssize(at) : stage.kept_rank) - 1;
    at[axis] = w_.let("I", "$0 * $1", {at[axis], width});
    w_.add("const I left = $0;", {width});
    write_vectors(w_, stage.loop, at, axis, width, in_registers(stage.loop));
  }

  void accumulate(const Total& total, int64_t positions) {
    const Accumulator sum = accumulator(total);
    const std::string terms = held_values(total.first_store);
    if (sharing_.across > 1) return sum.add_to_each(total.name, terms, sharing_.across);
    if (positions == 1) return sum.add_all(total.own(), terms, sharing_.along);
    w_.add("if (start + $0 * lanes < end) {", {positions - 1});
    sum.add_all(total.own(), terms, positions);
    w_.add("} else {");
    w_.repeat("item", positions - 1);
    w_.add("if (start + item * lanes >= end) break;");
    w_.add("$0 = $1;\n}\n}", {total.own(), sum.combined(total.own(), sum.of(terms + "[item]"))});
  }

  void close_chain(const std::vector<Total>& totals) {
    w_.add("}");
    if (sharing_.across > 1) w_.add("#pragma unroll 1\nfor (int turn = 0; turn < $0; ++turn) {", {sharing_.across});
    for (const Total& total : totals) accumulator(total).combine_lanes(total.own());
  }

  // The totals move up, as an array that is indexed by a variable would leave its registers.
  void end_line(const std::vector<Total>& totals) {
    if (sharing_.across == 1) return;
    w_.repeat("item", sharing_.across - 1);
    for (const Total& total : totals) w_.add("$0[item] = $0[item + 1];", {total.name});
    w_.add("}\n++own_line;\n}");
  }

  void store_totals(const Stage& stage, const std::vector<Total>& totals) {
    if (totals.empty()) return;
    const Names line = w_.split("own_line", stage.kept());
    for (const Store& store : stage.loop.stores) {
      if (!store.reduction) continue;
      const Total& total = *std::ranges::find_if(totals, [&](const Total& t) { return t.serves(store); });
      const std::string exact = w_.let(w_.type(total.dtype), accumulator(total).output(total.own(), store.output));
      const std::string value = line_values_[store.place.buffer] =
          w_.convert(exact, w_.compute(total.dtype), total.dtype);
      const Array to = w_.array(operand_at(stage.loop, store.place, total.dtype));
      w_.add("if (is_live && lane == 0) $0", {to.store(loop_offset(w_, line, store.place.strides), value)});
    }
  }

  // Unless `is_last`, all the line's threads will need its values.
  void write_per_line(const Stage& stage, bool is_last) {
    const Loop& loop = stage.loop;
    const Names given = in_registers(loop);
    Names held;
    for (const Store& store : loop.stores) {
      held.push_back(line_values_[store.place.buffer] = fill("held$0", {held_count_++}));
      w_.add("$0 $1 = 0;", {w_.type(loop.body[store.value].dtype), held.back()});
    }
    w_.add(is_last ? "if (is_live && lane == 0) {" : "if (is_live) {");
    LoopBody body(w_, loop, w_.split("own_line", loop.sizes), {}, given);
    for (size_t s = 0; s < held.size(); ++s) {
      const Store& store = loop.stores[s];
      const Array to = body.array(store.place, loop.body[store.value].dtype);
      w_.add("$0 = $1;\nif (lane == 0) $2",
             {held[s], body.value(store.value), to.store(body.offset(store.place), held[s])});
    }
    w_.add("}");
  }

  StepCode& step_;
  Writer w_;
  Rows::Sharing sharing_;
  std::map<BufferId, std::string> line_values_;
  int64_t held_count_ = 0;
};

}  // namespace

void add_rows(StepCode& step, const Rows& rows, const PartialSums& result) {
  const std::vector<Stage>& stages = rows.stages();
  const Rows::Sharing sharing = rows.share(step);
  std::vector<Total> totals = totals_of(stages[0].loop, 0);
  RowWriter first(step, sharing);
  first.reduce(stages[0], totals, result);
  if (sharing.split.parts == 1) {
    first.follow(stages, totals);
    return first.finish("reduce", std::ssize(stages) - 1);
  }
  first.store_parts(totals, rows.lines());
  first.finish("reduce parts", 0);
  RowWriter second(step, {LineSplit(step.target, rows.lines(), sharing.split.parts, true, false), 1, 1});
  second.join_parts(totals);
  second.follow(stages, totals);
  second.finish("join parts", std::ssize(stages) - 1);
}

}  // namespace weft::gpu
