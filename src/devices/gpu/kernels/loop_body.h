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
  Array array(const Store& store);
  // Writes the stores that are not reductions.
  void store_all();

 private:
  Array array(const Place& place, DType dtype);
  std::string compute(const Instruction& instruction, const ResultReader& result);

  Writer& w_;
  const Loop& loop_;
  Names at_;
  std::vector<std::optional<HostValue>> on_host_;
  Names values_;
  std::map<Dims, std::string> offsets_;
};

// As Writer::offset, but strides of 0 and 1 go into the text, where they save most.
std::string loop_offset(Writer& w, const Names& at, const Dims& strides);

}  // namespace weft::gpu
