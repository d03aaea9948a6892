// The functions that generated kernels share, written over a dialect.
#pragma once

#include <string>
#include <string_view>

namespace weft::gpu {

// Defines the index type I, quotient(), the conversions between dtypes, and report() for faults.
std::string prelude(bool wide_indices);

// What quotient() takes in place of a divisor.
struct Divisor {
  int64_t factor;
  int64_t shift;
};
Divisor divisor_of(int64_t divisor, bool wide_indices);

// Defines random_float(key, index), which is uniform() of core/random.h.
std::string random_source();

}  // namespace weft::gpu
