#include "devices/cuda/libraries.h"

#include "devices/cuda/attention_masks.h"
#include "devices/cuda/cublas.h"
#include "devices/cuda/cudnn.h"

namespace weft::cuda {
namespace {

// Of the GPU's memory. Repeatable gradients of attention need a workspace as large as its scores.
constexpr int64_t kWorkspaceShare = 16;
// Up to this version, cuDNN's own front end works round a fault in attention's gradients for other numbers of keys.
constexpr size_t kLastWithKeyBlocks = 91500;
constexpr int64_t kKeyBlock = 128;
// cuBLASLt does not say what its ReLU makes of NaN, so it is used only at the compute capability where that was seen.
constexpr int kWhereReluKeepsNan = 90;

template <class Library, class Description>
gpu::LibraryStep first_accepted(const Library& library, std::vector<Description> choices, Buffers& buffers) {
  for (size_t i = 0;; ++i) {
    try {
      return library.prepare(std::move(choices[i]), buffers);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported || i + 1 == choices.size()) throw;
    }
  }
}

class CudaLibraries final : public gpu::Libraries {
 public:
  CudaLibraries(const Context& context, const Parts& parts, int64_t memory_bytes)
      : context_(context), parts_(parts), memory_bytes_(memory_bytes) {}

  void adapt(std::vector<Step>& steps, Buffers& buffers) const override {
    if (parts_.cudnn != nullptr) rewrite_masks(steps, buffers, [&](const Step& step) { return suits_cudnn(step); });
  }

  std::optional<gpu::LibraryStep> take(const gpu::Offer& offer) const override {
    const Primitive& primitive = offer.call.primitive;
    const bool for_cublas =
        is_any_of<prim::MatMul>(primitive) && offer.call.inputs.size() == 2 && parts_.cublas != nullptr;
    const bool for_cudnn =
        is_any_of<prim::Conv, prim::ConvInputGrad, prim::ConvWeightGrad, prim::Attention, prim::AttentionBackward>(
            primitive) &&
        parts_.cudnn != nullptr;
    if (!(for_cublas || for_cudnn) || !is_float(offer.call.inputs[0].dtype)) return std::nullopt;
    try {
      return for_cublas ? with_cublas(offer) : with_cudnn(offer);
    } catch (const Error& error) {
      fail(error.kind(), for_cublas ? "not cuBLASLt: " : "not cuDNN: ", error.what());
    }
  }

 private:
  gpu::LibraryStep with_cublas(const gpu::Offer& offer) const {
    return first_accepted(cublas(), lt::describe_products(offer, context_.capability() == kWhereReluKeepsNan),
                          offer.buffers);
  }

  void expect_attention(const Step& step) const {
    const KernelCall& call = step.call.value();
    dnn::expect_attention(call);
    if (step.constant) fail(ErrorKind::Unsupported, "its result is a constant");
    if (is_any_of<prim::AttentionBackward>(call.primitive) && cudnn().api.cudnnGetVersion() <= kLastWithKeyBlocks &&
        axis_size(call.inputs[2].access.axes[2]) % kKeyBlock != 0) {
      fail(ErrorKind::Unsupported, "up to version 9.15.0 it needs a multiple of ", kKeyBlock, " keys");
    }
    if (const int64_t bytes = rewritten_mask_bytes(call); bytes > cudnn().most_workspace_bytes) {
      fail(ErrorKind::Unsupported, "its mask needs ", bytes, " bytes, expected at most ", cudnn().most_workspace_bytes);
    }
  }

  // The reason is given when the step is offered.
  bool suits_cudnn(const Step& attention) const {
    try {
      expect_attention(attention);
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported) throw;
      return false;
    }
  }

  gpu::LibraryStep with_cudnn(const gpu::Offer& offer) const {
    const bool is_attention = is_any_of<prim::Attention, prim::AttentionBackward>(offer.call.primitive);
    if (is_attention) expect_attention(offer.step);
    NarrowOutputs outputs(offer, offer.call.inputs[0].dtype);
    gpu::LibraryStep taken = first_accepted(cudnn(),
                                            is_attention ? std::vector{dnn::describe_attention(offer, outputs)}
                                                         : dnn::describe_convolutions(offer, outputs),
                                            offer.buffers);
    taken.narrowings = outputs.commit();
    return taken;
  }

  const lt::Cublas& cublas() const {
    const std::lock_guard lock(mutex_);
    if (!cublas_) cublas_ = std::make_unique<lt::Cublas>(context_, parts_.cublas());
    return *cublas_;
  }

  const dnn::Cudnn& cudnn() const {
    const std::lock_guard lock(mutex_);
    if (!cudnn_) cudnn_ = std::make_unique<dnn::Cudnn>(context_, parts_.cudnn(), memory_bytes_ / kWorkspaceShare);
    return *cudnn_;
  }

  const Context& context_;
  Parts parts_;
  int64_t memory_bytes_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<lt::Cublas> cublas_;
  mutable std::unique_ptr<dnn::Cudnn> cudnn_;
};

}  // namespace

std::unique_ptr<gpu::Libraries> make_libraries(const Context& context, const Parts& parts, int64_t memory_bytes) {
  return std::make_unique<CudaLibraries>(context, parts, memory_bytes);
}

}  // namespace weft::cuda
