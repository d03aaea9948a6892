#pragma once

#include <optional>
#include <string>

#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/loops/space.h"
#include "runtime/lowering.h"

namespace weft::cpu {

// A PostOps whose operands have no addresses yet.
class PostOpsPlan {
 public:
  // Takes what a kernel can do from the start of an epilogue. The loop's Result then means the finished value.
  static std::optional<PostOpsPlan> take_from(LoopSpace& epilogue, PostOpSupport post_op_support);

  PostOps in(const Frame& frame) const;
  const std::string& description() const { return description_; }

 private:
  class Matcher;

  Place bias_;
  Place addend_;
  PostOps numbers_;
  std::string description_;
};

}  // namespace weft::cpu
