#pragma once

#include "devices/cpu/kernel.h"
#include "devices/cpu/tile_run.h"

namespace weft::cpu {

// The loop that takes a product's result.
class Epilogue {
 public:
  Epilogue(TileSpace space, DType lane, const TileFunctions& functions);

  const TileProgram& program() const { return program_; }

 private:
  friend class EpilogueRun;

  // An output that is a row-major matrix of the result's type, so that the kernel can work in it.
  struct Home {
    BufferId buffer = kNoBuffer;
    int64_t offset = 0;
    int64_t stride = 0;
    bool holds_result = false;  // the loop has no store for it
  };

  static Home take_home(TileSpace& space, DType lane);

  DType lane_;
  Home home_;
  TileProgram program_;
};

// One run of an epilogue, which one launch of a kernel feeds, or several in turn.
class EpilogueRun final : public Sink {
 public:
  EpilogueRun(const Epilogue& epilogue, const Frame& frame);

  // The next launch makes one of `turns` equal shares of the rows, and counts them from zero.
  void start_turn(int64_t turn, int64_t turns);
  void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) override;
  Stretches foresee(Range rows, Range columns) const override;
  void finish() { run_.finish(); }

 private:
  Range in_whole(Range rows) const { return {first_row_ + rows.begin, first_row_ + rows.end}; }

  const Epilogue& epilogue_;
  const Frame& frame_;
  TileRun run_;
  int64_t first_row_ = 0;
};

}  // namespace weft::cpu
