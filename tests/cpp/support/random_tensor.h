// Seeded tensors of any dtype, in the layouts that break careless kernels.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/random.h"
#include "core/tensor.h"
#include "core/threads.h"

namespace weft::test {

// The same sequence with every standard library.
class Rng {
 public:
  explicit Rng(uint64_t seed) : seed_(seed) {}

  // Both ends included.
  int64_t integer(int64_t low, int64_t high) { return low + static_cast<int64_t>(next() % (high - low + 1)); }
  double real(double low, double high) { return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53; }
  bool chance(double probability) { return real(0, 1) < probability; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[next() % choices.size()];
  }
  Dims permutation(size_t rank);

 private:
  uint64_t next() { return threefry(seed_, counter_++); }

  uint64_t seed_;
  uint64_t counter_ = 0;
};

enum class LayoutKind : uint8_t {
  Contiguous,
  ChannelsLast,  // axis 1 is innermost
  Permuted,
  Sliced,    // permuted, with steps, margins and an offset
  Flipped,   // permuted, with some negative strides
  Expanded,  // permuted, with some zero strides
  Any,       // one of the above
};
inline constexpr std::array kLayoutKinds{LayoutKind::Contiguous, LayoutKind::ChannelsLast, LayoutKind::Permuted,
                                         LayoutKind::Sliced,     LayoutKind::Flipped,      LayoutKind::Expanded};

// Integers and bools take whole values, both ends included.
struct ValueRange {
  double low;
  double high;
};

// For outputs: no two elements share memory, so Expanded means Permuted. Every byte, in the gaps too, is kPoison, which
// is NaN in each float dtype.
inline constexpr uint8_t kPoison = 0xff;
Tensor blank_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind = LayoutKind::Any);
// A blank tensor with the same strides.
Tensor blank_like(const Tensor& tensor);

// The gaps hold kPoison. By default floats lie in [-1, 1], signed integers in [-9, 9] and bytes in [0, 9].
Tensor random_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind = LayoutKind::Any);
Tensor random_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind, ValueRange range);

// From the lowest element's offset to just past the highest.
Range extent(const Layout& layout);

// A complex tensor's real (0) or imaginary (1) parts.
Tensor complex_part(const Tensor& tensor, int64_t part);

// Elements in row-major order. Complex tensors give and take their real parts.
Dims element_offsets(const Layout& layout);
std::vector<double> values_of(const Tensor& tensor);
void set_values(const Tensor& tensor, const std::vector<double>& values);
Tensor tensor_of(DType dtype, const Dims& sizes, const std::vector<double>& values);

// Whether the memory between a blank tensor's elements still holds kPoison.
bool gaps_are_untouched(const Tensor& tensor);

// The dtype, sizes and strides, for failure messages.
std::string describe(const Tensor& tensor);

}  // namespace weft::test
