// Loops with reductions. Each thread combines some of a line and a tree joins the group's threads. If a line is split
// between groups, a second kernel joins their accumulators. The order is fixed, so results repeat bit for bit.
#include <algorithm>

#include "devices/gpu/kernels/accumulator.h"
#include "devices/gpu/kernels/lines.h"
#include "devices/gpu/kernels/loop_body.h"

namespace weft::gpu {
namespace {

class Reducer {
 public:
  Reducer(StepCode& step, Loop loop) : step_(step), loop_(std::move(loop)) {
    const Dims order = memory_order(loop_);
    const Dims output_strides = find_reduction(loop_)->place.strides;
    std::vector<Dims> groups(2);
    for (const int64_t d : order) groups[output_strides[d] == 0 ? 1 : 0].push_back(d);
    runs_inward_ = order.empty() || output_strides[order.back()] == 0;
    const std::vector<Dims> sizes = regroup(loop_, groups);
    kept_ = sizes[0];
    reduced_ = sizes[1];
    for (const Store& store : loop_.stores) {
      if (!store.reduction || index_of(store) < std::ssize(reductions_)) continue;
      reductions_.push_back({*store.reduction, store.value, loop_.body[store.value].dtype});
    }
  }

  void add(const PartialSums& result) {
    const LineSplit split(step_.target, element_count(kept_), element_count(reduced_), runs_inward_);
    add_first_stage(split, result);
    if (split.parts > 1) add_second_stage(LineSplit(step_.target, split.lines, split.parts, true, false));
  }

 private:
  struct Reduction {
    prim::Reduction kind;
    int value;
    DType dtype;
    Operand partial{};  // [lines, parts, fields]
  };

  static std::string accumulator_name(int64_t index) { return fill("total$0", {index}); }

  int64_t index_of(const Store& store) const {
    const auto serves = [&](const Reduction& a) { return a.kind == store.reduction && a.value == store.value; };
    return std::ranges::find_if(reductions_, serves) - reductions_.begin();
  }

  // Calls visit(the reduction, its Accumulator, its name).
  template <class Visit>
  void for_each_accumulator(Writer& w, const Visit& visit) {
    for (int64_t i = 0; i < std::ssize(reductions_); ++i) {
      visit(reductions_[i], Accumulator(w, reductions_[i].kind, reductions_[i].dtype), accumulator_name(i));
    }
  }

  // Opens the thread's loop, in which `start` is the first of `positions`, and gives the coordinates of its line.
  Names open_chain(Writer& w, const LineSplit& split, int64_t positions) {
    split.declare(w);
    Names at = w.split("line", kept_);
    for_each_accumulator(w, [&](const Reduction&, const Accumulator& accumulator, const std::string& name) {
      w.add("$0 $1 = $2;", {accumulator.type(), name, accumulator.empty()});
    });
    w.add("for (I start = line < lines ? first + lane : end; start < end; start += $0 * lanes) {", {positions});
    return at;
  }

  // Leaves one thread for each line, with the accumulators.
  void close_chain(Writer& w) {
    w.add("}");
    for_each_accumulator(w, [&](const Reduction&, const Accumulator& accumulator, const std::string& name) {
      const std::string shared = accumulator.shared();
      w.add("$0[THREAD] = $1;\nBARRIER;\nfor (I gap = lanes >> 1; gap > 0; gap >>= 1) {\nif (lane < gap) {",
            {shared, name});
      const std::string sum = accumulator.combined(shared + "[THREAD]", shared + "[THREAD + gap * lane_step]");
      w.add("$0[THREAD] = $2;\n}\nBARRIER;\n}\n$1 = $0[THREAD];", {shared, name, sum});
    });
    w.add("if (lane != 0 || line >= lines) return;");
  }

  void store_outputs(Writer& w, const Names& line) {
    for (const Store& store : loop_.stores) {
      if (!store.reduction) continue;
      const DType dtype = loop_.body[store.value].dtype;
      const Array to = w.array(operand_at(loop_, store.place, dtype));
      const std::string value =
          Accumulator(w, *store.reduction, dtype).output(accumulator_name(index_of(store)), store.output);
      w.add(to.store(loop_offset(w, line, store.place.strides), value));
    }
  }

  void add_first_stage(const LineSplit& split, const PartialSums& result) {
    Writer w(step_);
    const Names line = open_chain(w, split, positions_per_thread(step_.target, loop_));
    std::vector<bool> is_added(reductions_.size());
    write_positions(w, loop_, result, line, "lanes", "end", [&](const Store& store, const std::string& value) {
      const int64_t i = index_of(store);
      if (is_added[i]) return;
      is_added[i] = true;
      const Accumulator accumulator(w, reductions_[i].kind, reductions_[i].dtype);
      w.add("$0 = $1;", {accumulator_name(i), accumulator.combined(accumulator_name(i), accumulator.of(value))});
    });
    close_chain(w);
    if (split.parts == 1) {
      store_outputs(w, line);
      return w.finish("reduce");
    }
    for_each_accumulator(w, [&](Reduction& reduction, const Accumulator& accumulator, const std::string& name) {
      const Names fields = accumulator.fields();
      reduction.partial = step_.scratch(reduction.dtype, {split.lines, split.parts, std::ssize(fields)});
      const Array partial = w.array(reduction.partial);
      for (int64_t f = 0; f < std::ssize(fields); ++f) {
        w.add(partial.store(fill("(line * parts + part) * $0 + $1", {std::ssize(fields), f}), name + fields[f]));
      }
    });
    w.finish("reduce parts");
  }

  void add_second_stage(const LineSplit& split) {
    Writer w(step_);
    const Names line = open_chain(w, split, 1);
    for_each_accumulator(w, [&](const Reduction& reduction, const Accumulator& accumulator, const std::string& name) {
      const Names fields = accumulator.fields();
      const Array partial = w.array(reduction.partial);
      w.add("{\n$0 term;", {accumulator.type()});
      for (int64_t f = 0; f < std::ssize(fields); ++f) {
        w.add("term$0 = $1;",
              {fields[f], partial.load(fill("(line * end + start) * $0 + $1", {std::ssize(fields), f}))});
      }
      w.add("$0 = $1;\n}", {name, accumulator.combined(name, "term")});
    });
    close_chain(w);
    store_outputs(w, line);
    w.finish("join parts");
  }

  StepCode& step_;
  Loop loop_;  // with the kept axes first
  bool runs_inward_ = false;
  Dims kept_;
  Dims reduced_;
  std::vector<Reduction> reductions_;
};

}  // namespace

void add_reduction(StepCode& step, Loop loop, const PartialSums& result) { Reducer(step, std::move(loop)).add(result); }

}  // namespace weft::gpu
