// Leads PyTorch's attention to the table's op, which has the CPU kernel's name and meaning.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "registration.h"

namespace weft::shim {
namespace {

// Keeps nn.TransformerEncoder from making nested tensors, which the device lacks.
bool never_nests(const at::Tensor& /*source*/, const at::Tensor& /*mask*/) { return false; }

}  // namespace

void register_attention(torch::Library& aten) {
  // The CPU's choice reads only sizes, strides and dtypes.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
  aten.impl("_fused_sdp_choice", &at::native::_fused_sdp_choice_cpp);
  aten.impl("_nested_tensor_from_mask_left_aligned", &never_nests);
}

}  // namespace weft::shim
