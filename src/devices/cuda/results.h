// A library can only store a tensor through strides. These find it a place, and change the loops that wanted its
// result.
#pragma once

#include <functional>
#include <map>

#include "devices/gpu/library_step.h"

namespace weft::cuda {

// A product with its loop. Its result is [batch, rows, columns] for matrices, and an image for a convolution.
class Epilogue {
 public:
  Epilogue(const KernelCall& call, const Loop& loop);

  const Loop& loop() const { return loop_; }
  const Dims& sizes() const { return positions_.sizes; }
  int result() const { return result_; }

  // The first instruction for which `holds` is true.
  std::optional<int> find(const std::function<bool(const Instruction&)>& holds) const;
  std::optional<int> find_cast(int value, DType dtype) const;
  // One of the loop's places, as a tensor with the result's sizes. Nothing unless each axis has one stride.
  std::optional<Operand> operand_at(const Place& place, DType dtype) const;

  struct Cut {
    Operand stored;            // by the library
    std::optional<Loop> rest;  // which reads it back
  };
  // The ways to have a library store the instruction `value` as `dtype`, best first: where the loop would have, and in
  // a new buffer with this order of axes. None if the loop needs more of the result than that, or would only copy.
  std::vector<Cut> cuts_at(int value, DType dtype, const Dims& order, Buffers& buffers) const;

 private:
  const Loop& loop_;
  Layout positions_;
  int result_;
};

// Kernels with no epilogue leave short floats in float32, for a later loop to round. A library rounds them itself.
class NarrowOutputs {
 public:
  NarrowOutputs(const gpu::Offer& offer, DType dtype) : offer_(offer), dtype_(dtype) {}

  // Where the library is to store an output: right where a later loop would have, if that `suits` it, or else in a new
  // buffer with this order of axes. Raises Unsupported if the output's readers cannot be changed.
  Operand place(const Operand& output, const Dims& order, const std::function<bool(const Operand&)>& suits);
  // Changes the later steps, once the library has accepted.
  std::vector<gpu::Narrowing> commit();

 private:
  std::optional<Operand> only_rounding(const Operand& wide, const std::vector<size_t>& readers) const;

  const gpu::Offer& offer_;
  DType dtype_;
  std::map<size_t, Loop> changed_;  // by their place among the later steps
  std::vector<gpu::Narrowing> narrowings_;
};

}  // namespace weft::cuda
