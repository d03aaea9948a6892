#pragma once

#include <optional>

#include "devices/cpu/kernel.h"
#include "devices/cpu/tile_run.h"

namespace weft::cpu {

// The loop that takes a product's result.
class Epilogue {
 public:
  Epilogue(TileSpace space, DType lane, const TileFunctions& functions);

  // Runs `kernel` into the loop.
  void run(const Kernel& kernel, Launch launch, const Frame& frame) const;
  const TileProgram& program() const { return program_; }

 private:
  // An output that is a row-major matrix of the result's type, so that the kernel can work in it.
  struct Home {
    BufferId buffer = kNoBuffer;
    int64_t offset = 0;
    int64_t stride = 0;
    bool holds_result = false;  // the loop has no store for it
  };
  class LoopSink;

  static Home take_home(TileSpace& space, DType lane);

  DType lane_;
  Home home_;
  TileProgram program_;
};

}  // namespace weft::cpu
