// Gather and Scatter.
#include <cstring>

#include "core/error.h"
#include "ops/reference/kernels.h"

namespace weft::reference {
namespace {

// Calls visit(offset in the table, offset in `values`) for each position of `values`, in row-major order.
template <class Visit>
void for_each_position(const prim::Indexing& indexing, const Layout& table, const Layout& values, Tensors indices,
                       const Visit& visit) {
  std::vector<Dims> strides;
  for (const Tensor& index : indices) strides.push_back(index.strides());
  Dims& walked = strides.emplace_back();
  for (const int64_t axis : indexing.walks) walked.push_back(axis < 0 ? 0 : table.strides[axis]);
  strides.push_back(values.strides);

  const size_t count = indices.size();
  for_each_row(values.sizes, strides, [&](const Dims& at, int64_t length, const Dims& steps) {
    for (int64_t i = 0; i < length; ++i) {
      int64_t offset = at[count] + i * steps[count];
      for (size_t j = 0; j < count; ++j) {
        const int64_t axis = indexing.indexed[j];
        const int64_t size = table.sizes[axis];
        const int64_t index = static_cast<const int64_t*>(indices[j].data)[at[j] + i * steps[j]];
        if (index >= size || index < (indexing.wraps_negative ? -size : 0)) {
          fail(ErrorKind::Index, "index ", index, " is out of range for an axis of size ", size);
        }
        offset += (index < 0 ? index + size : index) * table.strides[axis];
      }
      visit(offset, at[count + 1] + i * steps[count + 1]);
    }
  });
}

char* element(const Tensor& tensor, int64_t offset) {
  return static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype);
}

}  // namespace

void run(const prim::Gather& gather, Tensors in, Tensors out) {
  for_each_position(gather.indexing, in[0].layout, out[0].layout, in.subspan(1), [&](int64_t from, int64_t to) {
    std::memcpy(element(out[0], to), element(in[0], from), size_of(out[0].dtype));
  });
}

void run(const prim::Scatter& scatter, Tensors in, Tensors out) {
  if (scatter.combine == prim::Combine::Replace) {
    for_each_position(scatter.indexing, out[0].layout, in[1].layout, in.subspan(2), [&](int64_t to, int64_t from) {
      std::memcpy(element(out[0], to), element(in[1], from), size_of(out[0].dtype));
    });
    return;
  }
  constexpr std::array kKinds{Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min};
  const Reduction kind = kKinds[static_cast<size_t>(scatter.combine) - static_cast<size_t>(prim::Combine::Add)];
  with_wide_type(out[0].dtype, [&]<class T>(T) {
    const Dense<T> table(out[0]);
    const Dense<T> updates(in[1]);
    for_each_position(scatter.indexing, table.tensor().layout, updates.tensor().layout, in.subspan(2),
                      [&](int64_t to, int64_t from) { table[to] = combine(kind, table[to], updates[from]); });
    table.store(out[0]);
  });
}

}  // namespace weft::reference
