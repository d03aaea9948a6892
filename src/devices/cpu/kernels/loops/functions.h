// This target's LoopFunctions, and the parts that its files share.
#pragma once

#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/loops/functions.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

const LoopFunctions& loop_functions();
ElementOp::Loop find_chain(std::string_view name);
std::vector<std::string_view> chain_names();
TileReducer find_reducer(prim::Reduction kind, DType compute);
ColumnReducer find_column_reducer(prim::Reduction kind);

// These propagate NaN, which Highway's Max and Min do not promise.
HWY_INLINE Vec<float> maximum(Vec<float> a, Vec<float> b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), b, a);
}
HWY_INLINE Vec<float> minimum(Vec<float> a, Vec<float> b) {
  return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
