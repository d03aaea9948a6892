// The part of the DLPack 1.x binary interface that is needed to exchange tensors, for those who lack its header.
#pragma once

#include <cstdint>
#include <optional>

#include "core/dtype.h"

namespace weft::dlpack {

struct Version {
  uint32_t major_number = 1;
  uint32_t minor_number = 0;
};

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kExtension = 12;  // PyTorch's PrivateUse1

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes = 1;

  static constexpr DataType of(DType dtype) {
    return {dtype_info(dtype).dlpack_code, static_cast<uint8_t>(dtype_info(dtype).bits)};
  }
  // Nothing if Weft lacks it.
  std::optional<DType> dtype() const {
    for (const DTypeInfo& row : kDTypes) {
      if (of(row.dtype) == *this) return row.dtype;
    }
    return std::nullopt;
  }

  bool operator==(const DataType&) const = default;
};

struct View {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  DataType dtype;
  int64_t* sizes;
  int64_t* strides;
  uint64_t byte_offset;
};

inline constexpr uint64_t kReadOnly = 1;  // a flag

struct Managed {
  Version version;
  void* owner;
  void (*release)(Managed* self);
  uint64_t flags;
  View view;
};

// What Tensor.__dlpack_c_exchange_api__ points to. A function that fails sets a Python error and returns nonzero.
struct Exchange {
  Version version;
  const Exchange* older;
  void* allocate;
  void* managed_from_object;
  int (*object_from_managed)(Managed* tensor, void** object);
  int (*view_from_object)(void* object, View* view);
};

}  // namespace weft::dlpack
