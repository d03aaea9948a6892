#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace weft::shim {

// Puts change(tensor) in place of each defined tensor in a value. A list is copied, since the caller may share it.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, map_tensors(items.get(i), change));
  return items;
}

}  // namespace weft::shim
