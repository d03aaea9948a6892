#include "ops/reference/dense.h"

#include <cstring>

#include "core/element.h"
#include "ops/reference.h"

namespace weft {
namespace reference {

void for_each_row(const Dims& sizes, const std::vector<Dims>& strides,
                  const std::function<void(const Dims&, int64_t, const Dims&)>& row) {
  if (element_count(sizes) == 0) return;
  Dims offsets(strides.size());
  Dims steps(strides.size());
  size_t rank = sizes.size();
  while (rank > 0 && sizes[rank - 1] == 1) --rank;
  if (rank == 0) return row(offsets, 1, steps);
  for (size_t k = 0; k < strides.size(); ++k) steps[k] = strides[k][rank - 1];

  Dims position(rank - 1);
  for (bool more = true; more;) {
    row(offsets, sizes[rank - 1], steps);
    more = false;
    for (size_t axis = rank - 1; !more && axis-- > 0;) {
      more = position[axis] + 1 < sizes[axis];
      const int64_t move = more ? 1 : -position[axis];
      position[axis] += move;
      for (size_t k = 0; k < strides.size(); ++k) offsets[k] += move * strides[k][axis];
    }
  }
}

namespace {

using RowCopy = void (*)(const void* from, int64_t from_step, void* to, int64_t to_step, int64_t length);

template <class From, class To>
void convert_row(const void* from, int64_t from_step, void* to, int64_t to_step, int64_t length) {
  for (int64_t i = 0; i < length; ++i) {
    static_cast<To*>(to)[i * to_step] = convert<To>(static_cast<const From*>(from)[i * from_step]);
  }
}

template <int64_t kBytes>
void copy_row(const void* from, int64_t from_step, void* to, int64_t to_step, int64_t length) {
  for (int64_t i = 0; i < length; ++i) {
    std::memmove(static_cast<char*>(to) + i * to_step * kBytes, static_cast<const char*>(from) + i * from_step * kBytes,
                 kBytes);
  }
}

RowCopy row_copy(DType from, DType to) {
  if (from == to) {
    constexpr std::array<RowCopy, 5> kCopies{copy_row<1>, copy_row<2>, copy_row<4>, copy_row<8>, copy_row<16>};
    return kCopies[std::countr_zero(static_cast<uint64_t>(size_of(from)))];
  }
  return visit_dtype(from, [to]<class From>(From) {
    return visit_dtype(to, []<class To>(To) -> RowCopy { return convert_row<From, To>; });
  });
}

}  // namespace

void convert_elements(const Tensor& from, const Tensor& to) {
  const RowCopy copy = row_copy(from.dtype, to.dtype);
  for_each_row(to.sizes(), {from.strides(), to.strides()}, [&](const Dims& at, int64_t length, const Dims& steps) {
    copy(static_cast<const char*>(from.data) + at[0] * size_of(from.dtype), steps[0],
         static_cast<char*>(to.data) + at[1] * size_of(to.dtype), steps[1], length);
  });
}

}  // namespace reference

void copy_elements(const Tensor& from, const Tensor& to) { reference::convert_elements(from, to); }

}  // namespace weft
