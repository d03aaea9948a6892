#include "devices/gpu/kernels/kernels.h"

#include "core/error.h"

namespace weft::gpu {

void add_call(StepCode& step, const KernelCall& call, const std::optional<Loop>& epilogue) {
  std::visit(
      [&]<class P>(const P& primitive) {
        if constexpr (std::is_same_v<P, prim::MatMul>) {
          add_matmul(step, call, epilogue);
        } else if constexpr (std::is_same_v<P, prim::QuantizedMatMul>) {
          add_quantized_matmul(step, call, primitive.activations, epilogue);
        } else if constexpr (std::is_same_v<P, prim::Conv>) {
          add_conv(step, call, primitive.geometry, epilogue);
        } else if constexpr (std::is_same_v<P, prim::ConvInputGrad>) {
          add_conv_input_grad(step, call, primitive.geometry, epilogue);
        } else if constexpr (std::is_same_v<P, prim::ConvWeightGrad>) {
          add_conv_weight_grad(step, call, primitive.geometry);
        } else if constexpr (requires { add_kernel(step, call, primitive); }) {
          add_kernel(step, call, primitive);
        } else {
          fail(ErrorKind::Unsupported, "there is no GPU kernel for ", primitive_name(call.primitive));
        }
      },
      call.primitive);
}

}  // namespace weft::gpu
