// How a kernel reads and writes the elements of each dtype.
#pragma once

#include "core/dtype.h"
#include "devices/gpu/codegen/fill.h"

namespace weft::gpu {

// Offsets are in elements.
struct Array {
  std::string type;  // of what load() gives and store() takes
  std::string load_pattern;
  std::string store_pattern;

  std::string load(Name offset) const { return fill(load_pattern, {offset}); }
  // A statement.
  std::string store(Name offset, Name value) const { return fill(store_pattern, {offset, value}); }
};

// How an element lies in memory, and the patterns that take it ($0) to and from the type that a kernel works in.
struct ElementForm {
  std::string memory_type;
  std::string working_type;
  std::string widen = "$0";
  std::string narrow = "$0";

  // Works in the compute type. Raises Unsupported for a complex dtype.
  static ElementForm of_values(DType dtype);
  // Works on the bits, whatever they mean.
  static ElementForm of_bits(DType dtype);

  // `elements` points at, or is an array of, the memory type.
  Array array(Name elements) const;
};

}  // namespace weft::gpu
