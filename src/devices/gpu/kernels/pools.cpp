// Pools have a thread for each output, and their gradients one for each input, which visits the windows that hold it.
#include "devices/gpu/kernels/kernels.h"

namespace weft::gpu {
namespace {

// Both ends are names; the second is past the last.
using Bounds = std::pair<std::string, std::string>;

// Axes are numbered as in [N, C, D, H, W].
class Windows {
 public:
  Windows(Writer& w, const prim::PoolWindow& window, const Operand& x, const Operand& y)
      : w_(w), window_(window), x_(x.access.sizes()), y_(y.access.sizes()) {
    for (size_t d = 2; d < 5; ++d) {
      w.reach(y_[d] + 1, window.adaptive ? x_[d] + 1 : window.stride[d - 2]);
      w.reach(2, x_[d] + extent(d) + window.stride[d - 2]);
    }
    w.reach(plane_size());
  }

  int64_t plane_size() const { return x_[2] * x_[3] * x_[4]; }
  bool is_flat(size_t d) const { return x_[d] == 1 && y_[d] == 1 && (window_.adaptive || window_.padding[d - 2] == 0); }

  std::string position_in_plane(const Names& at) { return w_.offset({at[2], at[3], at[4]}, {x_[3] * x_[4], x_[4], 1}); }

  // The inputs that an output's window spans, padding included.
  Bounds span_of(size_t d, const std::string& output) {
    if (window_.adaptive) return share_of(output, y_[d], x_[d]);
    std::string first =
        w_.let("I", "$0 * $1 - $2", {output, w_.size(window_.stride[d - 2]), w_.size(window_.padding[d - 2])});
    return {first, w_.let("I", "$0 + $1", {first, w_.size(extent(d))})};
  }

  // Opens loops over the members of an output's window, and gives their coordinates.
  Names open_members(Names at) {
    for (size_t d = 2; d < 5; ++d) {
      if (is_flat(d)) continue;
      const Bounds span = span_of(d, at[d]);
      at[d] = fill("input$0", {static_cast<int64_t>(d)});
      open_loop(at[d], {span.first, w_.let("I", "lesser($0, $1)", {span.second, w_.size(x_[d])})},
                w_.size(dilation(d)));
      w_.add("if ($0 < 0) continue;", {at[d]});
    }
    return at;
  }

  // Opens loops over the outputs whose windows hold an input, or over all of its plane if `everywhere` is true.
  Names open_holders(Names at, const std::string& everywhere, bool minds_dilation) {
    for (size_t d = 2; d < 5; ++d) {
      if (is_flat(d)) continue;
      const std::string input = at[d];
      const Bounds holders = holders_of(d, input);
      at[d] = fill("output$0", {static_cast<int64_t>(d)});
      open_loop(at[d],
                {w_.let("I", "$0 ? 0 : $1", {everywhere, holders.first}),
                 w_.let("I", "$0 ? $2 : lesser($1, $2)", {everywhere, holders.second, w_.size(y_[d])})},
                "1");
      if (minds_dilation && dilation(d) > 1) {
        w_.add("if (($0 - $1) % $2 != 0) continue;", {input, span_of(d, at[d]).first, w_.size(dilation(d))});
      }
    }
    return at;
  }

  void close() {
    for (; open_loops_ > 0; --open_loops_) w_.add("}");
  }

 private:
  int64_t dilation(size_t d) const { return window_.adaptive ? 1 : window_.dilation[d - 2]; }
  int64_t extent(size_t d) const { return (window_.kernel[d - 2] - 1) * dilation(d) + 1; }

  // From floor(i * to / from) to ceil((i + 1) * to / from).
  Bounds share_of(const std::string& index, int64_t from, int64_t to) {
    const std::string scaled = w_.let("I", "$0 * $1", {index, w_.size(to)});
    return {w_.quotient(scaled, from), w_.quotient(fill("$0 + $1", {scaled, w_.size(to + from - 1)}), from)};
  }

  Bounds holders_of(size_t d, const std::string& input) {
    if (window_.adaptive) return share_of(input, x_[d], y_[d]);
    const int64_t stride = window_.stride[d - 2];
    const std::string ahead = w_.let("I", "$0 + $1", {input, w_.size(window_.padding[d - 2] + stride)});
    return {w_.quotient(fill("greater($0 - $1, 0)", {ahead, w_.size(extent(d))}), stride), w_.quotient(ahead, stride)};
  }

  void open_loop(const std::string& variable, const Bounds& bounds, const std::string& step) {
    w_.add("for (I $0 = $1; $0 < $2; $0 += $3) {", {variable, bounds.first, bounds.second, step});
    ++open_loops_;
  }

  Writer& w_;
  const prim::PoolWindow& window_;
  Dims x_;
  Dims y_;
  int open_loops_ = 0;
};

// Gives a word that is not 0 if a position lies outside its own window, which only a caller's own indices can.
Operand check_positions(StepCode& step, const prim::PoolWindow& window, const Operand& positions, const Operand& dx) {
  Operand strays = step.scratch(DType::I32, {});
  add_loop(step, {{}, {{.kind = Instruction::Kind::Constant, .dtype = DType::I32}}, {{0, {strays.buffer}}}});

  Writer w(step);
  const Names at = w.thread_for_each(positions.access.layout());
  Windows windows(w, window, dx, positions);
  w.name("plane", windows.plane_size());
  w.add("const i64 position = $0;\nif (position < 0 || position >= plane) {\n$1\nreturn;\n}",
        {w.load(positions, at), w.report(Fault::PlaneIndex, "position", "plane")});
  const Dims sizes = dx.access.sizes();
  const Names input = w.split(w.let("I", "(I)position"), {1, 1, sizes[2], sizes[3], sizes[4]});
  Names outside;
  for (size_t d = 2; d < 5; ++d) {
    if (windows.is_flat(d)) continue;
    const Bounds span = windows.span_of(d, at[d]);
    outside.push_back(fill("$0 < $1 || $0 >= $2", {input[d], span.first, span.second}));
  }
  w.add("if ($0) claim($1, 1);", {join(outside, " || ", "false"), w.pointer(strays, "int")});
  w.finish("check positions");
  return strays;
}

}  // namespace

void add_kernel(StepCode& step, const KernelCall& call, const prim::MaxPool& pool) {
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[call.outputs[0].buffer != kNoBuffer ? 0 : 1];
  Writer w(step);
  const Names at = w.thread_for_each(y.access.layout());
  Windows windows(w, pool.window, x, y);
  w.add("$0 best = 0;\nI best_position = -1;", {w.type(x.dtype)});
  const Names member = windows.open_members(at);
  w.add(R"(const $0 value = $1;
if (best_position < 0 || value > best || value != value) {
best = value;
best_position = $2;
})",
        {w.type(x.dtype), w.load(x, member), windows.position_in_plane(member)});
  windows.close();
  w.store(call.outputs[0], at, "best");
  w.store(call.outputs[1], at, "best_position");
  w.finish("max pool");
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::MaxPoolBackward& pool) {
  const Operand& dy = call.inputs[0];
  const Operand& dx = call.outputs[0];
  const Operand strays = check_positions(step, pool.window, call.inputs[1], dx);
  Writer w(step);
  const Names at = w.thread_for_each(dx.access.layout());
  Windows windows(w, pool.window, dx, dy);
  w.add("$0 total = 0;\nconst I position = $1;\nconst bool has_strays = $2 != 0;",
        {w.type(dx.dtype), windows.position_in_plane(at), w.load(strays, {})});
  const Names holder = windows.open_holders(at, "has_strays", false);
  w.add("if ($0 == position) total += $1;", {w.load(call.inputs[1], holder), w.load(dy, holder)});
  windows.close();
  w.store(dx, at, "total");
  w.finish("max pool gradient");
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::SumPool& pool) {
  const Operand& y = call.outputs[0];
  Writer w(step);
  const Names at = w.thread_for_each(y.access.layout());
  Windows windows(w, pool.window, call.inputs[0], y);
  w.add("$0 total = 0;", {w.type(y.dtype)});
  const Names member = windows.open_members(at);
  w.add("total = $0;", {w.apply("add", y.dtype, {"total", w.load(call.inputs[0], member)})});
  windows.close();
  w.store(y, at, "total");
  w.finish("sum pool");
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::SumPoolBackward& pool) {
  const Operand& dx = call.outputs[0];
  Writer w(step);
  const Names at = w.thread_for_each(dx.access.layout());
  Windows windows(w, pool.window, dx, call.inputs[0]);
  w.add("$0 total = 0;", {w.type(dx.dtype)});
  const Names holder = windows.open_holders(at, "false", true);
  w.add("total += $0;", {w.load(call.inputs[0], holder)});
  windows.close();
  w.store(dx, at, "total");
  w.finish("sum pool gradient");
}

}  // namespace weft::gpu
