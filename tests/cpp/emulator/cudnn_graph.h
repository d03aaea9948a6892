// One of cuDNN's graphs of operations: whether its manual offers an engine for it, and what it computes.
#pragma once

#include "emulator/descriptor.h"

namespace weft::emulator {

struct GraphTensor {
  explicit GraphTensor(const Descriptor& described);

  int64_t id;
  DType dtype;
  Layout layout;
  int64_t alignment;
  bool is_virtual;
  bool is_number;
};

struct GraphOperation {
  explicit GraphOperation(const Descriptor& described);

  bool is_convolution() const;

  int kind;
  const Descriptor* settings = nullptr;
  int mode = -1;                     // of a pointwise operation or a reduction
  std::vector<GraphTensor> tensors;  // x, the weight and y for a convolution, and otherwise the inputs and the output
};

using GraphOperations = std::vector<GraphOperation>;

GraphOperations operations_of(const Descriptor& graph);

// A lone convolution, or the fused flash attention of the manual's "Graph API", within the limits that it gives.
bool has_engine(const GraphOperations& operations);

// With `uses_tensor_cores`, a float32 convolution rounds its factors to TF32.
void run_graph(const GraphOperations& operations, const Descriptor& pack, bool uses_tensor_cores);

}  // namespace weft::emulator
