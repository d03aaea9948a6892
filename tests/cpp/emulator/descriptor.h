// A descriptor of either library, which keeps each attribute's bytes.
#pragma once

#include <cstring>

#include "emulator/emulator.h"
#include "support/random_tensor.h"

namespace weft::emulator {

inline constexpr int64_t kWorkspaceBytes = 512;

struct Descriptor {
  int type = 0;
  std::map<int, std::vector<char>> attributes;
  bool is_final = false;

  template <class T>
  std::vector<T> all(int attribute) const {
    const auto found = attributes.find(attribute);
    if (found == attributes.end()) return {};
    std::vector<T> values(found->second.size() / sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    std::memcpy(values.data(), found->second.data(), found->second.size());
    return values;
  }
  template <class T>
  T one(int attribute, T otherwise = {}) const {
    if (!attributes.contains(attribute)) return otherwise;
    // NOLINTNEXTLINE(bugprone-sizeof-expression)
    require(attributes.at(attribute).size() == sizeof(T), "attribute ", attribute, " has the wrong size");
    return all<T>(attribute).at(0);
  }
  const Descriptor& linked(int attribute) const {
    const auto* other = static_cast<const Descriptor*>(all<Handle>(attribute).at(0));
    require(other->is_final, "the descriptor in attribute ", attribute, " is not final");
    return *other;
  }
};

inline Descriptor& at(Handle handle) { return *static_cast<Descriptor*>(handle); }

inline Status make_descriptor(Handle* made, int type = 0) {
  *made = new Descriptor{type};
  return 0;
}

inline Status destroy_descriptor(Handle handle) {
  delete &at(handle);
  return 0;
}

inline Status set_bytes(Handle handle, int attribute, const void* value, size_t bytes) {
  at(handle).attributes[attribute].assign(static_cast<const char*>(value), static_cast<const char*>(value) + bytes);
  return 0;
}

inline Tensor tensor_at(const void* data, DType dtype, Layout layout, int64_t alignment) {
  require(reinterpret_cast<uintptr_t>(data) % alignment == 0, "a tensor lacks the alignment that was promised");
  require(is_allocated(data, test::extent(layout).end * size_of(dtype)), "a tensor leaves its allocation");
  return {dtype, std::move(layout), const_cast<void*>(data)};
}

}  // namespace weft::emulator
