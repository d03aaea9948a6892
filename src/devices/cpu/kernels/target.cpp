// Which factories are asked for each primitive.
#include <initializer_list>

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/targets.h"

namespace weft::cpu::HWY_NAMESPACE {
namespace {

std::unique_ptr<Kernel> first_to_take(const KernelRequest& request, std::initializer_list<KernelFactory> factories) {
  for (const KernelFactory factory : factories) {
    if (std::unique_ptr<Kernel> kernel = factory(request)) return kernel;
  }
  return nullptr;
}

std::unique_ptr<Kernel> choose_kernel(const KernelRequest& request) {
  const Primitive& primitive = request.primitive;
  if (is_matrix_product(primitive)) return first_to_take(request, {make_panel_product, make_matmul});
  if (is_any_of<prim::Conv, prim::ConvInputGrad, prim::ConvWeightGrad>(primitive)) {
    return first_to_take(request, {make_depthwise, make_winograd, make_conv});
  }
  if (is_any_of<prim::Attention, prim::LiveAttention, prim::AttentionBackward>(primitive))
    return first_to_take(request, {make_attention});
  if (is_any_of<prim::MaxPool, prim::MaxPoolBackward, prim::SumPool, prim::SumPoolBackward>(primitive)) {
    return first_to_take(request, {make_pool});
  }
  if (is_any_of<prim::Gather, prim::Scatter>(primitive)) return first_to_take(request, {make_indexing});
  return nullptr;
}

}  // namespace

extern const VectorTarget kTarget;
const VectorTarget kTarget{choose_kernel, loop_functions, micro_kernels, panel_kernels};

}  // namespace weft::cpu::HWY_NAMESPACE
