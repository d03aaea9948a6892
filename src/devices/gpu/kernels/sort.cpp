// A merge sort in which each element finds its own place: by counting in a short run, and then by a binary search of
// the run that its own is merged with. Values are first turned into integers of the same order, so all dtypes share it.
#include <limits>

#include "devices/gpu/kernels/kernels.h"
#include "devices/gpu/kernels/lines.h"

namespace weft::gpu {
namespace {

constexpr int64_t kCountedShift = 6;

// Gives a thread to each `position` of each `line`, whose elements begin at `start`.
void thread_for_each_key(Writer& w, int64_t lines, int64_t length) {
  w.declare_split(w.threads(lines * length), {{"line", lines}, {"position", length}});
  w.reach(length, 4);
  w.name("length", length);
  w.add("const I start = line * length;");
}

void move_key(Writer& w, const SortedKeys& to, const std::string& position) {
  w.add(w.array(to.keys).store("start + place", "key"));
  w.add(w.array(to.positions).store("start + place", position));
}

void sort_runs(StepCode& step, const Operand& from, const SortedKeys& to, const Dims& sizes) {
  Writer w(step);
  thread_for_each_key(w, sizes[0], sizes[1]);
  const Array keys = w.array(from);
  w.add(R"(const i64 key = $0;
const I first = position >> $2 << $2, end = lesser(first + (1 << $2), length);
I place = first;
for (I other = first; other < end; ++other) {
const i64 rival = $1;
place += rival < key || (rival == key && other < position);
})",
        {keys.load("start + position"), keys.load("start + other"), kCountedShift});
  move_key(w, to, "position");
  w.finish("sort runs");
}

void merge_runs(StepCode& step, const SortedKeys& from, const SortedKeys& to, const Dims& sizes, int64_t width) {
  Writer w(step);
  thread_for_each_key(w, sizes[0], sizes[1]);
  w.name("width", width);
  const Array keys = w.array(from.keys);
  w.add(R"(const i64 key = $0;
const bool is_second = (position & width) != 0;
const I other_run = lesser((position & ~(width - 1)) ^ width, length);
I low = other_run, high = lesser(other_run + width, length);
while (low < high) {
const I middle = (low + high) >> 1;
const i64 rival = $1;
if (rival < key || (is_second && rival == key)) low = middle + 1; else high = middle;
}
const I place = (position & ~width) + (low - other_run);)",
        {keys.load("start + position"), keys.load("start + middle")});
  move_key(w, to, w.array(from.positions).load("start + position"));
  w.finish("merge");
}

// Zeros are equal whatever their sign, and so are all NaNs.
std::string key_of(Writer& w, const std::string& value, DType dtype) {
  if (w.compute(dtype) == DType::I64) return value;
  const bool is_wide = w.compute(dtype) == DType::F64;
  const std::string bits = w.let("i64", is_wide ? "bits_of_double($0)" : "(i64)bits_of_float($0) << 32", {value});
  const std::string magnitude = w.let("i64", "$0 & HIGHEST_I64", {bits});
  return w.let("i64", "isnan($0) ? HIGHEST_I64 : $1 < 0 ? -$2 : $2", {value, bits, magnitude});
}

}  // namespace

SortedKeys sort_keys(StepCode& step, const Operand& keys) {
  const Dims sizes = keys.access.sizes();
  const DType position_type = sizes[1] <= std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64;
  SortedKeys sorted{step.scratch(DType::I64, sizes), step.scratch(position_type, sizes)};
  sort_runs(step, keys, sorted, sizes);
  if (sizes[1] <= 1 << kCountedShift) return sorted;
  SortedKeys spare{keys, step.scratch(position_type, sizes)};
  for (int64_t width = 1 << kCountedShift; width < sizes[1]; width *= 2) {
    merge_runs(step, sorted, spare, sizes, width);
    std::swap(sorted, spare);
  }
  return sorted;
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::Sort& sort) {
  const auto lines_of = [&](const Operand& operand) { return as_lines(operand, sort.axis, call.inputs[0]); };
  const Operand from = lines_of(call.inputs[0]);
  const Dims sizes = from.access.sizes();
  const Operand keys = step.scratch(DType::I64, sizes);
  {
    Writer w(step);
    thread_for_each_key(w, sizes[0], sizes[1]);
    const Array values = w.array(from);
    const std::string value = w.let(values.type, values.load(line_offset(w, from, "line", "position")));
    const std::string key = fill("$0 ^ $1", {key_of(w, value, from.dtype), w.size(sort.descending ? -1 : 0)});
    w.add(w.array(keys).store("start + position", key));
    w.finish("sort keys");
  }
  const SortedKeys sorted = sort_keys(step, keys);

  const Operand values = lines_of(call.outputs[0]);
  const Operand positions = lines_of(call.outputs[1]);
  Writer w(step);
  thread_for_each_key(w, sizes[0], values.access.sizes()[1]);
  const Array order = w.array(sorted.positions);
  w.add("const I source = (I)$0;",
        {order.load(fill("line * $0 + $1 + position", {w.size(sizes[1]), w.size(sort.first)}))});
  if (values.buffer != kNoBuffer) {
    const auto arrays = w.arrays_to_copy(values, from);
    const std::string value = arrays.second.load(line_offset(w, from, "line", "source"));
    w.add(arrays.first.store(line_offset(w, values, "line", "position"), value));
  }
  if (positions.buffer != kNoBuffer) {
    const Array to = w.array(positions);
    w.add(to.store(line_offset(w, positions, "line", "position"), "source"));
  }
  w.finish("sorted values");
}

}  // namespace weft::gpu
