// What the public types hold. In weft::v1, Tensor and Device are the public ones, and the engine's are spelled out.
#pragma once

#include <atomic>
#include <optional>

#include "api/writes.h"
#include "core/access.h"
#include "core/error.h"
#include "core/tensor.h"
#include "core/threads.h"
#include "graph/graph.h"
#include "graph/program.h"
#include "runtime/device.h"
#include "weft/ops.h"

namespace weft::v1::detail {

// One step from a tensor to a view of it.
struct View {
  std::string op;
  GraphArg::List args;           // those after the tensor
  std::optional<AffineMap> map;  // none for a reshape
  Dims source_sizes;
  Dims sizes;
};

// A tensor is `base` seen through `views`. Outside a trace, views that strides can express are folded into the base.
struct TensorData {
  const weft::Device* device = nullptr;
  weft::Tensor base;  // only a dtype and sizes if it is traced
  std::vector<View> views;
  std::shared_ptr<Writes> writes;
  bool read_only = false;
  uint64_t trace = 0;  // that it is a value of, if any
  int root = -1;       // its base, in that trace

  const Dims& sizes() const { return views.empty() ? base.sizes() : views.back().sizes; }
  TensorType type() const { return {base.dtype, sizes()}; }
};

}  // namespace weft::v1::detail

namespace weft::v1 {

struct Tensor::Impl {
  detail::TensorData data;
  uint64_t made_in = 0;  // the trace that was open then
  // How often a handle was pointed away from it. That handle may be a variable that a compiled function captures.
  std::atomic<uint64_t> rebinds = 0;
};

}  // namespace weft::v1

namespace weft::v1::detail {

struct Internals {
  using Impl = Tensor::Impl;
  using Literal = Arg::Literal;

  static const std::shared_ptr<Impl>& impl(const Tensor& tensor) { return tensor.impl_; }
  // Assignment that does not count as a rebind.
  static void point(Tensor& tensor, std::shared_ptr<Impl> impl) { tensor.impl_ = std::move(impl); }

  static const weft::Device& engine(const Device& device) { return *static_cast<const weft::Device*>(device.engine_); }
  static Device device(const weft::Device& engine) { return Device(&engine); }

  static const auto& value(const Arg& arg) { return arg.value_; }

  static Scalar scalar(const Number& number) {
    if (number.dtype_ == DType::F64) return number.real_;
    return number.dtype_ == DType::Bool ? Scalar(number.integer_ != 0) : Scalar(number.integer_);
  }
  static uint64_t trace(const Number& number) { return number.trace_; }
  static NodeRef node(const Number& number) { return {number.node_}; }
  static void stand_for(Number& number, uint64_t trace, NodeRef node) {
    number.trace_ = trace;
    number.node_ = node.node;
  }
};

// Raises if the tensor is undefined. `op` is for the error.
const TensorData& data_of(const Tensor& tensor, std::string_view op);
// Also raises if it is a value of a trace.
const TensorData& memory_of(const Tensor& tensor, std::string_view op);

Tensor make_tensor(TensorData data);
// A public tensor on an engine tensor's memory, which nothing else writes.
Tensor adopt(const weft::Device& device, weft::Tensor memory);

// `data` seen through one more view.
TensorData viewed(TensorData data, const View& view);

// Raises if the number overflows the dtype. The op table checks that only for numbers that are built into a plan.
const Number& within_range(const Number& number, DType dtype, std::string_view op);

// The bytes that a tensor's elements lie within.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};
Extent extent_of(const weft::Tensor& tensor);

// The threads to run with, which last as long as the pointer.
std::shared_ptr<const Threads> current_threads();
// Moves the process's generator on.
uint64_t next_seed();

}  // namespace weft::v1::detail
