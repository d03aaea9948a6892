// A loop's work at one position, for the kernels that decide which thread gets which.
#pragma once

#include <functional>

#include "devices/gpu/kernels/kernels.h"
#include "devices/gpu/kernels/loop_axes.h"

namespace weft::gpu {

// Gives the value of a Result instruction, from its offset.
using ResultReader = std::function<std::string(const std::string& offset)>;
ResultReader sum_of_parts(Writer& w, const PartialSums& sums);

// How the loop handles elements of this dtype: a copy moves their bits, whatever they mean.
ElementForm form_in(const Writer& w, const Loop& loop, DType dtype);

class LoopBody {
 public:
  // Writes the instructions, but for those whose values are `given`.
  LoopBody(Writer& w, const Loop& loop, Names at, const ResultReader& result, Names given = {});

  const std::string& value(int instruction);
  const std::string& offset(const Place& place);
  Array array(const Place& place, DType dtype);

 private:
  std::string compute(const Instruction& instruction, const ResultReader& result);

  Writer& w_;
  const Loop& loop_;
  Names at_;
  std::vector<std::optional<HostValue>> on_host_;
  Names values_;
  std::map<Dims, std::string> offsets_;
};

// A GPU thread reads for several positions before it writes any, to have enough reads in flight.
int64_t positions_per_thread(const Target& target, const Loop& loop);

// The thread's positions are `step` apart, from the variable `start`, and before `end`. Each is split into the
// coordinates that follow `outer`. It writes the stores, but leaves the terms of reductions in held_values().
void write_positions(Writer& w, const Loop& loop, const PartialSums& result, const Names& outer, std::string_view step,
                     std::string_view end, const Names& given = {});

// An array with a store's value at each of the thread's positions.
inline std::string held_values(int64_t store) { return fill("values$0", {store}); }

// As Writer::offset, but strides of 0 and 1 go into the text, where they save most.
std::string loop_offset(Writer& w, const Names& at, const Dims& strides);

}  // namespace weft::gpu
