#pragma once

#include "devices/gpu/codegen/dialect.h"

namespace weft::opencl {

inline constexpr gpu::Dialect kDialect{
    .header = R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef char i8; typedef uchar u8; typedef short i16; typedef ushort u16;
typedef int i32; typedef uint u32; typedef long i64; typedef ulong u64;
)",
    .kernel_signature = "__kernel __attribute__((reqd_work_group_size($2, 1, 1))) void $0($1)",
    .function_qualifier = "static inline",
    .global_qualifier = "__global",
    .local_qualifier = "__local",
    .thread_index = "get_local_id(0)",
    .group_index = "get_group_id(0)",
    .barrier = "barrier(CLK_LOCAL_MEM_FENCE)",
    // OpenCL 1.2 has no subgroups, so each thread is one.
    .subgroup_size = 1,
    .subgroup_shuffle_xor = "($0)",
    .float_of_bits = "as_float($0)",
    .bits_of_float = "as_uint($0)",
    .double_of_bits = "as_double($0)",
    .bits_of_double = "as_long($0)",
    .high_product = "mul_hi($0, $1)",
    .dot_bytes =
        "(($2) + (i8)($0) * (i8)($1) + (i8)(($0) >> 8) * (i8)(($1) >> 8) + (i8)(($0) >> 16) * (i8)(($1) >> 16) + "
        "(i8)(($0) >> 24) * (i8)(($1) >> 24))",
    .compare_and_swap = "atomic_cmpxchg($0, $1, $2)",
    // These need no extension.
    .widen_half = "value = vload_half(0, (const __private half*)&bits);",
    .narrow_half = "vstore_half_rte(value, 0, (__private half*)&bits);"};

}  // namespace weft::opencl
