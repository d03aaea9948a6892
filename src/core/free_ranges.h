#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace weft {

// The free parts of [0, size), for address-ordered first fit. Taking and giving back cost O(log n) in their number.
class FreeRanges {
 public:
  explicit FreeRanges(int64_t size);
  FreeRanges(FreeRanges&&) noexcept;
  ~FreeRanges();

  // The lowest offset at which `length` is free, which must be positive.
  std::optional<int64_t> take(int64_t length);
  // Joins the range to the free ones that it touches.
  void give_back(int64_t offset, int64_t length);

  int64_t longest() const;
  // From the lowest offset up.
  void for_each(const std::function<void(int64_t offset, int64_t length)>& visit) const;

 private:
  struct Node;

  std::unique_ptr<Node> root_;
  uint64_t nodes_made_ = 0;
};

}  // namespace weft
