// torch.autocast("weft"), with the policy that PyTorch has for CUDA.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <span>

#include "conversions.h"
#include "ivalues.h"
#include "registration.h"
#include "result_strides.h"
#include "word_lists.h"

// Declared here, since their header includes all of ATen.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace weft::shim {
namespace {

constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastPrivateUse1;

// Each name stands for its overloads that write no argument.
constexpr std::string_view kInLowPrecision =
    "_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu "
    "linear matmul einsum mm mv bmm addmm addmv addr addbmm baddbmm linalg_vecdot linalg_multi_dot chain_matmul "
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell "
    "scaled_dot_product_attention";
constexpr std::string_view kInFloat32 =
    "acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow softplus softmax log_softmax "
    "sum prod cumsum cumprod logsumexp norm linalg_vector_norm linalg_matrix_norm frobenius_norm nuclear_norm renorm "
    "dist pdist cdist cosine_similarity layer_norm native_layer_norm rms_norm group_norm nll_loss nll_loss2d "
    "poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss cosine_embedding_loss hinge_embedding_loss "
    "margin_ranking_loss soft_margin_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa";
constexpr std::string_view kInWidest =
    "addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add";

void call_in(c10::ScalarType dtype, const c10::OperatorHandle& op, c10::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  for (c10::IValue& value : std::span(stack).last(op.schema().arguments().size())) {
    value =
        map_tensors(value, [&](const at::Tensor& x) { return at::autocast::cached_cast(dtype, x, c10::kPrivateUse1); });
  }
  op.callBoxed(stack);
}

void call_in_low_precision(const c10::OperatorHandle& op, c10::Stack* stack) {
  call_in(at::autocast::get_autocast_dtype(c10::kPrivateUse1), op, *stack);
}

void call_in_float32(const c10::OperatorHandle& op, c10::Stack* stack) { call_in(c10::kFloat, op, *stack); }

void call_in_widest(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(c10::kPrivateUse1);
  for (const c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    map_tensors(value, [&](const at::Tensor& x) {
      if (is_on_weft(x) && x.is_floating_point() && x.scalar_type() != c10::kDouble && x.scalar_type() != widest) {
        widest = c10::kFloat;
      }
      return x;
    });
  }
  call_in(widest, op, *stack);
}

}  // namespace

void register_autocast() {
  using torch::CppFunction;
  kernel_library("_", kAutocast).fallback(CppFunction::makeFallthrough());
  torch::Library& aten = kernel_library("aten", kAutocast);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->schema().is_mutable()) continue;
    const std::string base = name.name.substr(name.name.find("::") + 2);
    const auto add = [&](CppFunction&& kernel) { aten.impl(c10::toString(name).c_str(), std::move(kernel)); };
    if (is_listed(kInLowPrecision, base)) add(CppFunction::makeFromBoxedFunction<&call_in_low_precision>());
    if (is_listed(kInFloat32, base)) add(CppFunction::makeFromBoxedFunction<&call_in_float32>());
    if (is_listed(kInWidest, base)) add(CppFunction::makeFromBoxedFunction<&call_in_widest>());
  }
}

}  // namespace weft::shim
