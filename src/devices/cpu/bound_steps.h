// Steps with their CPU code, ready to run alone or in a pipeline.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "devices/cpu/epilogue/epilogue.h"
#include "passes/step.h"

namespace weft::cpu {

struct PackedKernel {
  std::shared_ptr<const Kernel> kernel;  // null for the reference kernel
  BufferId packed = kNoBuffer;           // its weight, if it wants that packed
};

// One convolution's kernels, by ConvRows::shape().
using KernelsByRows = std::map<std::array<int64_t, 3>, PackedKernel>;

struct BoundKernel : PackedKernel {
  KernelCall call;
  std::shared_ptr<const Epilogue> epilogue;
  std::vector<int64_t> turn_strides;  // how far each operand with a batch axis moves in a turn
  int64_t first_row = 0;              // of the result, within a turn

  // Cuts the call down to the first of so many shares of its batch.
  void keep_first_turn(int64_t turns);
  void run(const Frame& frame) const;
};

struct BoundPipeline {
  // A part of each turn. There is one, unless the images are cut into runs of rows.
  struct Cut {
    std::vector<Range> loops;  // the elements that each makes, within the turn
    std::vector<BoundKernel> kernels;
  };

  int64_t turns;
  int lanes;
  std::vector<std::shared_ptr<const LoopProgram>> loops;
  std::vector<Cut> cuts;

  void run(const Frame& frame) const;
};

}  // namespace weft::cpu
