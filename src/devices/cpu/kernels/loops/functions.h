// This target's LoopFunctions, and the parts that its files share.
#pragma once

#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/loops/functions.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

const LoopFunctions& loop_functions();
ElementOp::Loop find_chain(std::string_view name);
std::vector<std::string_view> chain_names();
ElementOp::Loop find_float64_function(std::string_view name);
ElementOp::Loop find_partial_function(std::string_view name, DType tile);
ElementOp::Loop find_integer_function(std::string_view name, DType tile);
TileReducer find_reducer(prim::Reduction kind, DType tile);
ColumnReducer find_column_reducer(prim::Reduction kind);

// Out of line, since every function has one for each operand.
template <class T>
HWY_NOINLINE Vec<T> load_tail(const T* from, int64_t count) {
  return load_first(from, count);
}
template <class T>
HWY_NOINLINE void store_tail(Vec<T> vector, T* to, int64_t count) {
  store_first(vector, to, count);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
