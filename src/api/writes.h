#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/tensor.h"

namespace weft::v1::detail {

// How often some memory has been written. Safe under threads.
class Writes : public std::atomic<uint64_t> {
 public:
  // Whether the caller has had a pointer to write through, so that the count may be too low.
  bool may_miss() const { return may_miss_; }
  // Call it before the caller gets such a pointer.
  void expose();

  // Guards a tensor in this memory against writes that are not counted: it becomes a copy once the memory is exposed.
  std::shared_ptr<weft::Tensor> guard(const weft::Tensor& tensor);
  weft::Tensor read(const std::shared_ptr<weft::Tensor>& guarded);

 private:
  std::atomic<bool> may_miss_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<weft::Tensor>> guarded_;
};

}  // namespace weft::v1::detail
