#pragma once

#include "devices/cpu/finish_plan.h"
#include "devices/cpu/kernel.h"
#include "devices/cpu/tile_run.h"

namespace weft::cpu {

// The loop that takes a product's result.
class Epilogue {
 public:
  Epilogue(TileSpace space, DType lane, Finishing finishing, const TileFunctions& functions, bool joins_chains);

  const TileProgram& program() const { return program_; }
  std::string description() const;

 private:
  friend class EpilogueSink;

  // An output that is a row-major matrix of the result's type, so that the kernel can work in it.
  struct Home {
    BufferId buffer = kNoBuffer;
    int64_t offset = 0;
    int64_t stride = 0;
    bool holds_result = false;  // the loop has no store for it
  };

  static Home take_home(TileSpace& space, DType lane);

  DType lane_;
  std::optional<FinishPlan> finish_;
  Home home_;
  TileProgram program_;
};

// One run of an epilogue, which one launch of a kernel feeds, or several.
class EpilogueRun {
 public:
  EpilogueRun(const Epilogue& epilogue, const Frame& frame, int parts)
      : epilogue_(epilogue), frame_(frame), run_(epilogue.program(), frame, parts, false) {}

  void finish() { run_.finish(); }

 private:
  friend class EpilogueSink;

  const Epilogue& epilogue_;
  const Frame& frame_;
  TileRun run_;
};

// Takes the result of one launch, which counts its rows and its parts from these.
class EpilogueSink final : public Sink {
 public:
  explicit EpilogueSink(EpilogueRun& run, int64_t first_row = 0, int first_part = 0);

  void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) override;
  Stretches foresee(Range rows, Range columns) const override;

 private:
  Range in_whole(Range rows) const { return {first_row_ + rows.begin, first_row_ + rows.end}; }

  const Epilogue& epilogue_;
  TileRun& run_;
  int64_t first_row_;
  int first_part_;
};

}  // namespace weft::cpu
