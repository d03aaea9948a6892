// The tuned kernels of one vector target. Each is a KernelFactory.
#pragma once

#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/simd.h"

namespace weft::cpu::HWY_NAMESPACE {

[[gnu::weak]] std::unique_ptr<Kernel> make_matmul(const KernelRequest& request);
// These three are asked in this order for Conv, ConvInputGrad and ConvWeightGrad.
[[gnu::weak]] std::unique_ptr<Kernel> make_depthwise(const KernelRequest& request);
[[gnu::weak]] std::unique_ptr<Kernel> make_winograd(const KernelRequest& request);
[[gnu::weak]] std::unique_ptr<Kernel> make_conv(const KernelRequest& request);
// Attention and AttentionBackward.
[[gnu::weak]] std::unique_ptr<Kernel> make_attention(const KernelRequest& request);
// MaxPool, SumPool and their gradients.
[[gnu::weak]] std::unique_ptr<Kernel> make_pool(const KernelRequest& request);
// Gather and Scatter.
[[gnu::weak]] std::unique_ptr<Kernel> make_indexing(const KernelRequest& request);

}  // namespace weft::cpu::HWY_NAMESPACE
