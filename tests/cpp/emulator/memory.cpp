#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <span>

#include "emulator/emulator.h"
#include "support/random_tensor.h"

namespace weft::emulator {
namespace {

// It is also the size of the poisoned zone on each side.
constexpr int64_t kAlignment = 256;

using Bytes = std::span<const uint8_t>;

class Allocations {
 public:
  void add(Bytes bytes) {
    const std::lock_guard lock(mutex_);
    by_start_[bytes.data()] = bytes;
  }

  void remove(const uint8_t* start) {
    const std::lock_guard lock(mutex_);
    by_start_.erase(start);
  }

  std::optional<Bytes> around(const void* address) {
    const std::lock_guard lock(mutex_);
    auto found = by_start_.upper_bound(static_cast<const uint8_t*>(address));
    if (found == by_start_.begin()) return std::nullopt;
    const Bytes bytes = (--found)->second;
    return address <= bytes.data() + bytes.size() ? std::optional(bytes) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<const uint8_t*, Bytes> by_start_;
};

Allocations& allocations() {
  static auto* const only = new Allocations;
  return *only;
}

}  // namespace

Storage allocate(int64_t bytes) {
  const int64_t whole = round_up(bytes, kAlignment) + 2 * kAlignment;
  auto* const memory = static_cast<uint8_t*>(std::aligned_alloc(kAlignment, whole));
  if (memory == nullptr) fail(ErrorKind::Memory, "the host has no ", bytes, " bytes");
  std::memset(memory, test::kPoison, whole);
  allocations().add(Bytes(memory + kAlignment, bytes));
  return {memory + kAlignment, [memory](uint8_t* start) {
            allocations().remove(start);
            std::free(memory);
          }};
}

bool is_allocated(const void* first, int64_t bytes) {
  const std::optional<Bytes> found = allocations().around(first);
  return found && static_cast<const uint8_t*>(first) + bytes <= found->data() + found->size();
}

bool is_overrun(const void* address) {
  const Bytes bytes = allocations().around(address).value();
  const auto is_written = [](const uint8_t* zone) {
    return std::count(zone, zone + kAlignment, test::kPoison) < kAlignment;
  };
  return is_written(bytes.data() - kAlignment) || is_written(bytes.data() + bytes.size());
}

}  // namespace weft::emulator
