#include "devices/gpu/kernels/lines.h"

#include <algorithm>
#include <bit>

namespace weft::gpu {
namespace {

// This many neighbouring threads read whole cache lines.
constexpr int64_t kCoalescedThreads = 32;
// Accumulators are kept in the compute type, so no thread adds more than this many terms in a row.
constexpr int64_t kLongestChain = 256;
constexpr int64_t kShortestChain = 16;
constexpr int64_t kShortestChainOfVectors = 4;

int64_t power_of_two_from(int64_t count) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))); }

int64_t log_two(int64_t power) { return std::countr_zero(static_cast<uint64_t>(power)); }

}  // namespace

Operand as_lines(const Operand& operand, int64_t axis, const Operand& leader) {
  Axis lines;
  for (const int64_t d : axes_by_stride(leader.access.layout().strides)) {
    if (d == axis) continue;
    for (const Run& run : operand.access.axes[d]) append_run(lines, run);
  }
  return {operand.buffer, operand.dtype, {{lines, operand.access.axes[axis]}, operand.access.offset}};
}

std::string line_offset(Writer& w, const Operand& lines, const std::string& line, const std::string& position) {
  return fill("$0 + $1", {w.offset(line, lines.access.axes[0]), w.offset(position, lines.access.axes[1])});
}

LineSplit::LineSplit(const Target& target, int64_t line_count, int64_t line_length, bool runs_inward, bool may_split,
                     int64_t vector_width)
    : lines(line_count), length(line_length), is_inward(runs_inward) {
  const int64_t threads = target.group_size();
  const int64_t shortest = vector_width > 1 ? kShortestChainOfVectors : kShortestChain;
  if (is_inward) {
    lanes = std::max(kCoalescedThreads, power_of_two_from(length / shortest));
  } else if (lines < threads * target.busy_groups()) {
    lanes = threads / std::min(kCoalescedThreads, power_of_two_from(lines));
  }
  lanes = std::clamp<int64_t>(lanes, 1, std::min(threads, power_of_two_from(length)));

  const int64_t chain = ceil_div(length, lanes);
  if (may_split) {
    const int64_t to_fill_device = target.busy_groups() / ceil_div(lines, threads / lanes);
    parts = std::max(ceil_div(chain, kLongestChain), std::min(to_fill_device, chain / shortest));
  }
  part_length = ceil_div(chain, parts) * lanes;
  parts = ceil_div(length, part_length);
}

void LineSplit::declare(Writer& w) const {
  const int64_t lines_in_group = w.target().group_size() / lanes;
  const int64_t blocks = ceil_div(lines, lines_in_group);
  w.reach(length + part_length);
  w.name("lines", lines);
  w.name("parts", parts);
  w.name("lanes", lanes);
  w.name("lane_shift", is_inward ? 0 : log_two(lines_in_group));
  w.add(R"(const I part = $0;
const I lane_step = 1 << lane_shift, lane = THREAD >> lane_shift & (lanes - 1);
const I line = (GROUP - part * $1) * $2 + (THREAD >> $3 & ($2 - 1));
const I first = part * $4, end = lesser(first + $4, $5);)",
        {w.quotient(w.groups(blocks * parts), blocks), w.size(blocks), w.size(lines_in_group),
         w.size(is_inward ? log_two(lanes) : 0), w.size(part_length), w.size(length)});
}

}  // namespace weft::gpu
