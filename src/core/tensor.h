#pragma once

#include "core/dtype.h"
#include "core/layout.h"
#include "core/memory.h"

namespace weft {

// Storage plus a layout. There is no memory format: the strides say everything.
struct Tensor {
  DType dtype = DType::F32;
  Layout layout;
  void* data = nullptr;  // the element at index zero
  Storage storage;       // keeps `data` alive; empty when the caller does

  // `layout` must be dense.
  static Tensor empty(DType dtype, const Layout& layout) {
    Storage storage = allocate(byte_count(layout.sizes, dtype));
    return {dtype, layout, storage.get(), storage};
  }

  const Dims& sizes() const { return layout.sizes; }
  const Dims& strides() const { return layout.strides; }
};

}  // namespace weft
