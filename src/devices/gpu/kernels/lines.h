// For the kernels that work along lines: reductions, scans and sorts.
#pragma once

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// The operand as [lines, the positions along `axis`], with the lines in the order in which those of `leader` lie.
Operand as_lines(const Operand& operand, int64_t axis, const Operand& leader);
std::string line_offset(Writer& w, const Operand& lines, const std::string& line, const std::string& position);

// A group takes one part of several lines, with `lanes` threads to each.
struct LineSplit {
  // `runs_inward` says that a line's elements, and not the lines, are neighbours in memory. If threads move vectors,
  // the count or the length is in those.
  LineSplit(const Target& target, int64_t line_count, int64_t line_length, bool runs_inward, bool may_split = true,
            int64_t vector_width = 1);

  // Declares the thread's `line`, which may be past `lines`; its `part` of `parts`, from `first` to `end`; and its
  // `lane` of `lanes`, which are `lane_step` threads apart.
  void declare(Writer& w) const;

  int64_t lines;
  int64_t length;
  bool is_inward;
  int64_t lanes = 1;
  int64_t parts = 1;
  int64_t part_length = 1;
};

}  // namespace weft::gpu
