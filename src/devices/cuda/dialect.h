#pragma once

#include "devices/gpu/codegen/dialect.h"

namespace weft::cuda {

inline constexpr gpu::Dialect kDialect{
    .header = R"(typedef signed char i8; typedef unsigned char u8; typedef short i16; typedef unsigned short u16;
typedef int i32; typedef unsigned u32; typedef long long i64; typedef unsigned long long u64;
)",
    .kernel_signature = R"(extern "C" __global__ void __launch_bounds__($2) $0($1))",
    .function_qualifier = "static __device__ inline",
    .global_qualifier = "",
    .local_qualifier = "__shared__",
    .thread_index = "threadIdx.x",
    .group_index = "blockIdx.x",
    .barrier = "__syncthreads()",
    .subgroup_size = 32,
    .subgroup_shuffle_xor = "__shfl_xor_sync(0xffffffffu, $0, $1)",
    .float_of_bits = "__uint_as_float($0)",
    .bits_of_float = "__float_as_uint($0)",
    .double_of_bits = "__longlong_as_double($0)",
    .bits_of_double = "__double_as_longlong($0)",
    .high_product = "__umulhi($0, $1)",
    .dot_bytes = "__dp4a((int)($0), (int)($1), $2)",
    .compare_and_swap = "atomicCAS($0, $1, $2)",
    .widen_half = R"(asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));)",
    .narrow_half = R"(asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));)"};

}  // namespace weft::cuda
