#pragma once

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// Declares how many of `all` rows or keys are live: the 0-dim `count` brought into range, or all if it is null.
inline void declare_live_count(Writer& w, std::string_view variable, const Operand* count, int64_t all) {
  if (count == nullptr) return w.name(variable, all);
  const std::string given = w.let("i64", "$0", {w.load(*count, {})});
  w.add("const I $0 = $1 < 0 ? 0 : $1 < $2 ? (I)$1 : $2;", {variable, given, w.size(all)});
}

}  // namespace weft::gpu
