#include "api/writes.h"

#include "api/internals.h"
#include "devices/devices.h"
#include "devices/transfer.h"

namespace weft::v1::detail {
namespace {

// Only the host's memory can be exposed. An axis that repeats one element still does so in the copy.
weft::Tensor private_copy(weft::Tensor tensor) {
  const Layout given = tensor.layout;
  for (size_t axis = 0; axis < given.sizes.size(); ++axis) {
    if (given.strides[axis] == 0 && given.sizes[axis] > 1) tensor.layout.sizes[axis] = 1;
  }
  weft::Tensor copy = cpu_device().empty(tensor.dtype, Layout::dense(tensor.sizes(), order_of(tensor.layout)));
  transfer(cpu_device(), copy, cpu_device(), tensor, current_threads().get());
  for (size_t axis = 0; axis < given.sizes.size(); ++axis) {
    if (copy.sizes()[axis] != given.sizes[axis]) copy.layout.strides[axis] = 0;
  }
  copy.layout.sizes = given.sizes;
  return copy;
}

}  // namespace

void Writes::expose() {
  if (may_miss_) return;
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<weft::Tensor>& guarded : guarded_) {
    if (const auto tensor = guarded.lock()) *tensor = private_copy(*tensor);
  }
  guarded_.clear();
  may_miss_ = true;
}

std::shared_ptr<weft::Tensor> Writes::guard(const weft::Tensor& tensor) {
  std::unique_lock lock(mutex_);
  if (may_miss_) {
    lock.unlock();
    return std::make_shared<weft::Tensor>(private_copy(tensor));
  }
  if (guarded_.size() == guarded_.capacity()) std::erase_if(guarded_, [](const auto& old) { return old.expired(); });
  auto guarded = std::make_shared<weft::Tensor>(tensor);
  guarded_.push_back(guarded);
  return guarded;
}

weft::Tensor Writes::read(const std::shared_ptr<weft::Tensor>& guarded) {
  const std::scoped_lock lock(mutex_);
  return *guarded;
}

}  // namespace weft::v1::detail
