#pragma once

#include "devices/cpu/epilogue/post_ops_plan.h"
#include "devices/cpu/kernel.h"
#include "devices/cpu/loops/run.h"

namespace weft::cpu {

// The loop that takes a product's result.
class Epilogue {
 public:
  Epilogue(LoopSpace space, DType compute, PostOpSupport post_op_support, const LoopFunctions& functions,
           bool joins_chains);

  const LoopProgram& program() const { return program_; }
  std::string description() const;

 private:
  friend class EpilogueSink;

  // An output that is a row-major matrix of the result's type, so that the kernel can work in it.
  struct Destination {
    BufferId buffer = kNoBuffer;
    int64_t offset = 0;
    int64_t stride = 0;
    bool holds_result = false;  // the loop has no store for it
  };

  static Destination take_destination(LoopSpace& space, DType compute);

  DType compute_;
  std::optional<PostOpsPlan> post_ops_;
  Destination destination_;
  LoopProgram program_;
};

// Takes the result of one launch. In a region that counts its rows from `first_row` and its parts from `task`, and
// the parts go on into the next tile.
class EpilogueSink final : public Sink {
 public:
  // `run` is of the epilogue's program.
  EpilogueSink(const Epilogue& epilogue, LoopRun& run, const Frame& frame, int64_t first_row = 0,
               std::optional<int> task = {});

  void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) override;
  void end_part(int part) override {
    if (!task_) run_.retire(part);
  }
  PrefetchRanges ranges_to_prefetch(Range rows, Range columns) const override;

 private:
  Range in_whole(Range rows) const { return {first_row_ + rows.begin, first_row_ + rows.end}; }

  const Epilogue& epilogue_;
  LoopRun& run_;
  const Frame& frame_;
  int64_t first_row_;
  std::optional<int> task_;
};

}  // namespace weft::cpu
