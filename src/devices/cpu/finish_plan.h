#pragma once

#include <optional>
#include <string>

#include "devices/cpu/finish.h"
#include "devices/cpu/tile_space.h"
#include "runtime/lowering.h"

namespace weft::cpu {

// A Finish whose operands have no addresses yet.
class FinishPlan {
 public:
  // Takes what a kernel can do from the start of an epilogue. The loop's Result then means the finished value.
  static std::optional<FinishPlan> take_from(TileSpace& epilogue, Finishing finishing);

  Finish in(const Frame& frame) const;
  const std::string& description() const { return description_; }

 private:
  class Matcher;

  Place bias_;
  Place addend_;
  Finish numbers_;
  std::string description_;
};

}  // namespace weft::cpu
