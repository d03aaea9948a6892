// A group scans a tile of each line at a time and carries its total on. A line that is split between groups takes three
// steps: the parts' totals, a scan of those, and the parts again, each starting from the total before it.
#include <cstdlib>

#include "devices/gpu/kernels/accumulator.h"
#include "devices/gpu/kernels/kernels.h"
#include "devices/gpu/kernels/lines.h"

namespace weft::gpu {
namespace {

// These operands are [lines, length].
struct ScanPass {
  Operand from;
  std::optional<Operand> to;
  std::optional<Operand> totals;  // of the parts: written if there is no `to`, and otherwise read, scanned
};

void add_scan_pass(StepCode& step, prim::Reduction kind, const LineSplit& split, const ScanPass& pass) {
  Writer w(step);
  split.declare(w);
  const Accumulator total(w, kind, pass.from.dtype);
  const std::string shared = total.shared();
  w.add("$0 carried = $1;", {total.type(), total.empty()});
  if (pass.to && pass.totals) {
    w.add("if (line < lines && part > 0) carried = $0;", {w.array(*pass.totals).load("line * parts + part - 1")});
  }
  w.add(R"(for (I tile = first; tile < end; tile += lanes) {
const I position = tile + lane;
const bool inside = line < lines && position < end;)");
  const Array from = w.array(pass.from);
  w.add(R"($0 running = inside ? $1 : $2;
$3[THREAD] = running;
BARRIER;
for (I gap = 1; gap < lanes; gap *= 2) {
if (lane >= gap) {)",
        {total.type(), from.load(line_offset(w, pass.from, "line", "position")), total.empty(), shared});
  w.add("running = $0;\n}\nBARRIER;\n$1[THREAD] = running;\nBARRIER;\n}",
        {total.combined(shared + "[THREAD - gap * lane_step]", "running"), shared});
  if (pass.to) {
    const Array to = w.array(*pass.to);
    const std::string value = total.combined("carried", "running");
    w.add("if (inside) $0", {to.store(line_offset(w, *pass.to, "line", "position"), value)});
  }
  w.add("carried = $0;\nBARRIER;\n}",
        {total.combined("carried", shared + "[THREAD + (lanes - 1 - lane) * lane_step]")});
  if (!pass.to && pass.totals) {
    w.add("if (line < lines && lane == 0) $0", {w.array(*pass.totals).store("line * parts + part", "carried")});
  }
  w.finish(pass.to ? "scan" : "scan totals");
}

void scan_lines(StepCode& step, prim::Reduction kind, const Operand& from, const Operand& to) {
  const Axis& lines = from.access.axes[0];
  const Axis& along = from.access.axes[1];
  const bool runs_inward = lines.empty() || along.empty() || std::abs(along[0].stride) <= std::abs(lines.back().stride);
  const LineSplit split(step.target, axis_size(lines), axis_size(along), runs_inward);
  std::optional<Operand> totals;
  if (split.parts > 1) {
    totals = step.scratch(from.dtype, {split.lines, split.parts});
    add_scan_pass(step, kind, split, {from, {}, totals});
    scan_lines(step, kind, *totals, *totals);
  }
  add_scan_pass(step, kind, split, {from, to, totals});
}

}  // namespace

void add_kernel(StepCode& step, const KernelCall& call, const prim::Scan& scan) {
  const Operand& from = call.inputs[0];
  scan_lines(step, scan.kind, as_lines(from, scan.axis, from), as_lines(call.outputs[0], scan.axis, from));
}

}  // namespace weft::gpu
