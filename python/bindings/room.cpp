#include "room.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "devices/transfer.h"
#include "ops/reference/dense.h"

namespace weft::python {
namespace {

// The deleter of a buffer with room, which is where its state is kept. The GIL guards it.
struct Room {
  Storage buffer;
  int64_t bytes;
  int64_t used;

  void operator()(void* /*data*/) { buffer.reset(); }
};

// Not through the engine, which would build a plan for each length.
void copy_rows(const Tensor& from, const Tensor& to) {
  const int64_t size = size_of(from.dtype);
  reference::for_each_row(
      from.sizes(), {from.strides(), to.strides()}, [&](const Dims& at, int64_t length, const Dims& steps) {
        const int64_t run = steps[0] == 1 && steps[1] == 1 ? length : 1;
        for (int64_t i = 0; i < length; i += run) {
          std::memcpy(static_cast<char*>(to.data) + (at[1] + i * steps[1]) * size,
                      static_cast<const char*>(from.data) + (at[0] + i * steps[0]) * size, run * size);
        }
      });
}

}  // namespace

Tensor with_room(const Device& device, const Tensor& tensor, int64_t axis, int64_t length, int64_t capacity) {
  Dims order = identity_order(tensor.sizes().size());
  std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
  Dims sizes = tensor.sizes();
  const int64_t old_length = std::exchange(sizes[axis], capacity);
  Tensor whole{tensor.dtype, Layout::dense(sizes, order), tensor.data, exported_storage(tensor.data)};
  const int64_t bytes = byte_count(sizes, tensor.dtype);

  Room* room = std::get_deleter<Room>(whole.storage);
  bool fits = room != nullptr && room->bytes >= bytes && room->used == bytes / capacity * old_length;
  for (size_t d = 0; fits && d < sizes.size(); ++d)
    fits = tensor.sizes()[d] == 1 || tensor.strides()[d] == whole.strides()[d];
  if (!fits) {
    const Storage buffer = device.allocate(bytes);
    whole.data = buffer.get();
    whole.storage = Storage(whole.data, Room{buffer, bytes, 0});
    room = std::get_deleter<Room>(whole.storage);
    const Tensor beginning{tensor.dtype, {tensor.sizes(), whole.strides()}, whole.data};
    device.is_host() ? copy_rows(tensor, beginning) : transfer(device, beginning, device, tensor);
  }
  room->used = bytes / capacity * length;
  return whole;
}

bool has_room(const void* data) { return std::get_deleter<Room>(exported_storage(data)) != nullptr; }

bool shares_room(nb::handle tensor) {
  dlpack::View view{};
  if (exchange().view_from_object(tensor.ptr(), &view) != 0) throw nb::python_error();
  return exported_storage(view.data).use_count() > 2;
}

}  // namespace weft::python
