// All that the kernel generator knows about a device.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "devices/gpu/codegen/dialect.h"

namespace weft::gpu {

inline constexpr const char* kKernelName = "weft_kernel";

struct Target {
  const Dialect* dialect = nullptr;
  int64_t most_threads = 0;  // in a group
  int64_t local_bytes = 0;
  int64_t argument_bytes = 0;
  int64_t compute_units = 0;
  bool has_float64 = false;
  bool is_cpu = false;  // its compiler makes vectors across threads, which unrolling only hinders
  // Kernels that count no further use 32-bit indices. It leaves room to round up to whole groups and tiles.
  int64_t largest_narrow_index = (int64_t{1} << 31) - (1 << 24);

  // Without float64, what little float64 a plan may hold runs as float32.
  DType stored(DType dtype) const { return dtype == DType::F64 && !has_float64 ? DType::F32 : dtype; }
  // Every group is a square of threads.
  int64_t side() const {
    int64_t side = 16;
    while (side > 1 && side * side > most_threads) side /= 2;
    return side;
  }
  int64_t group_size() const { return side() * side(); }
  // About how many groups keep the device busy.
  int64_t busy_groups() const { return 4 * compute_units; }
};

}  // namespace weft::gpu
