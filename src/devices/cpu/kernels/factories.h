// The tuned kernels of one vector target. Each is a KernelFactory.
#pragma once

#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/simd/simd.h"

namespace weft::cpu::HWY_NAMESPACE {

// QuantizedMatMul, and MatMul by a constant of 16 bits.
std::unique_ptr<Kernel> make_panel_product(const KernelRequest& request);
// MatMul of integers, or of many tiny matrices.
std::unique_ptr<Kernel> make_plain_product(const KernelRequest& request);
std::unique_ptr<Kernel> make_matmul(const KernelRequest& request);
// These four are asked in this order for Conv, ConvInputGrad and ConvWeightGrad.
std::unique_ptr<Kernel> make_planar_conv(const KernelRequest& request);
std::unique_ptr<Kernel> make_depthwise(const KernelRequest& request);  // also takes groups that fit in a vector
std::unique_ptr<Kernel> make_winograd(const KernelRequest& request);
std::unique_ptr<Kernel> make_conv(const KernelRequest& request);
// Attention, LiveAttention and AttentionBackward.
std::unique_ptr<Kernel> make_attention(const KernelRequest& request);
// MaxPool, SumPool and their gradients.
std::unique_ptr<Kernel> make_pool(const KernelRequest& request);
std::unique_ptr<Kernel> make_planar_pool(const KernelRequest& request);
bool suits_planar_pool(const KernelRequest& request);
// Gather and Scatter.
std::unique_ptr<Kernel> make_indexing(const KernelRequest& request);

}  // namespace weft::cpu::HWY_NAMESPACE
