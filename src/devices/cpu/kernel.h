// What the CPU device asks of a tuned kernel.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/access.h"
#include "core/threads.h"
#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/prefetch.h"
#include "graph/primitives.h"

namespace weft::cpu {

// The access's offset is zero: it has been added to the pointer. Only MatMul gets accesses that are not simple.
// Inputs may have any strides, zero and negative too, and are aligned only to their element.
struct OperandSpec {
  DType dtype;
  Access access;
  bool is_wanted = true;  // for one of several outputs
};

// Null unless it is a convolution or one of its gradients.
inline const prim::ConvGeometry* conv_geometry(const Primitive& primitive) {
  if (const auto* const conv = std::get_if<prim::Conv>(&primitive)) return &conv->geometry;
  if (const auto* const gradient = std::get_if<prim::ConvInputGrad>(&primitive)) return &gradient->geometry;
  const auto* const gradient = std::get_if<prim::ConvWeightGrad>(&primitive);
  return gradient != nullptr ? &gradient->geometry : nullptr;
}

// Null unless it is pooling or one of its gradients.
inline const prim::PoolWindow* pool_window(const Primitive& primitive) {
  const auto window_of = [](const auto& any) -> const prim::PoolWindow* {
    if constexpr (requires { any.window; }) return &any.window;
    return nullptr;
  };
  return std::visit(window_of, primitive);
}

struct KernelRequest {
  Primitive primitive;
  std::vector<OperandSpec> inputs;
  std::vector<OperandSpec> outputs;  // for a kernel that writes to a sink, only the dtype and sizes count
  bool weight_is_constant = false;   // input 1 never changes, so packing it costs nothing
  int threads = 1;
  bool allows_winograd = true;
  bool allows_compression = true;
};

// Takes the result of MatMul, Conv or ConvInputGrad block by block, while it is in cache, and runs the fused epilogue
// on it. The result is a matrix of the compute type: [batch * M, N], or [N * D * H * W, C].
class Sink {
 public:
  virtual ~Sink() = default;

  // Each element is handed over once. `block` points at the first, and may be overwritten. `part` is below
  // kMostPartsPerThread * KernelRequest::threads, and is 0 for one thread. It is used by one thread at a time. Which
  // part gets which block, and in what order, must not vary between runs, as sums in the epilogue depend on it. Blocks
  // of whole rows, 4 KB to 100 KB, are the fastest.
  virtual void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) = 0;

  // The part has handed over its last block. Its thread tidies up now, so that no one thread has to for all.
  virtual void end_part(int /*part*/) {}

  // What accept() will read and write for this block, other than the block and its destination.
  virtual PrefetchRanges ranges_to_prefetch(Range /*rows*/, Range /*columns*/) const { return {}; }

  // If not null, element (r, c) is best built at destination + r * destination_stride + c, which saves accept() a copy.
  // The kernel may also keep partial sums there.
  void* destination = nullptr;
  int64_t destination_stride = 0;
  // What the kernel must do to each element before it hands it over. It never asks more than Kernel::post_op_support().
  std::optional<PostOps> post_ops;
};

struct Launch {
  std::span<void* const> inputs;
  std::span<void* const> outputs;  // null where one of several outputs is not wanted
  const void* packed;              // what pack() wrote; input 1 may then be gone
  Sink* sink;
  const Threads& threads;
  PrefetchRanges later{};  // that the caller reads next, each one row; a kernel may prefetch them while it works
  const int64_t* row_count = nullptr;  // of a product that has one

  int64_t live_rows(int64_t all) const { return row_count != nullptr ? std::clamp<int64_t>(*row_count, 0, all) : all; }

  // As Threads::run(), for parts that hand blocks to the sink.
  void run_parts(int parts, const auto& work) const {
    threads.run(parts, [&](int part) {
      work(part);
      if (sink != nullptr) sink->end_part(part);
    });
  }
};

// Immutable once made, and run by several callers at once. Each part uses allocate_scratch(). No temporary may be a
// whole activation in another layout, and a kernel holds no table that grows with its tensors' element count.
// Results repeat bit for bit for the same request.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual void run(const Launch& launch) const = 0;
  // The algorithm, for profiles.
  virtual std::string name() const = 0;
  virtual PostOpSupport post_op_support() const { return PostOpSupport::None; }

  // A kernel may want input 1 packed first. That is a step of its own, so frozen weights are packed once.
  virtual int64_t packed_bytes() const { return 0; }
  virtual void pack(const void* /*weight*/, void* /*packed*/, const Threads& /*threads*/) const {}
  // Kernels that give the same text for the same weight operand can read each other's packing.
  virtual std::string packed_format() const { return {}; }
};

// Gives null for a request that it does not take. The next factory is then asked, and the last takes all.
using KernelFactory = std::unique_ptr<Kernel> (*)(const KernelRequest& request);

}  // namespace weft::cpu
