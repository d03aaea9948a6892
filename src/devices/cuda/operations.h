// What to ask of cuDNN for a convolution or for attention. Nothing here calls the library.
#pragma once

#include "devices/cuda/cudnn_api.h"
#include "devices/cuda/results.h"

namespace weft::cuda::dnn {

// Virtual, and so never in memory, unless it is an operand or a number.
struct Value {
  int type = kFloat32;
  Layout layout;
  int operand = -1;
  std::optional<float> number{};
};

struct Operation {
  int kind;                 // such as kMatmulOp
  std::vector<int> values;  // x, the weight and y for a convolution, and otherwise the inputs and then the output
  int compute_type = kFloat32;
  int mode = 0;       // of a pointwise operation or a reduction
  int64_t axis = -1;  // for kIndex
};

struct Operations {
  std::vector<Operand> operands;
  std::vector<Value> values;
  std::vector<Operation> list;
  Dims stride, padding, dilation;  // of a convolution
  bool may_use_tensor_cores = true;
  std::string name = "cuDNN";
  std::optional<Loop> after;

  int add(Value value);
  // With its real strides. An axis of size 1 gets the stride that it would have in this order of axes.
  int add(const Operand& operand, const Dims& order);
};

int tensor_type(DType dtype);

// These raise Unsupported, with the reason, for what cuDNN is known not to take. The best convolution comes first.
std::vector<Operations> describe_convolutions(const gpu::Offer& offer, NarrowOutputs& outputs);
void expect_attention(const KernelCall& call);
// For a call that expect_attention has passed, and whose masks are rewritten.
Operations describe_attention(const gpu::Offer& offer, NarrowOutputs& outputs);

// Whether an engine with these numerical notes keeps what the docs promise of results.
bool is_acceptable(std::span<const int> notes, bool may_use_tensor_cores);

}  // namespace weft::cuda::dnn
