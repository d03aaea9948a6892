#include "devices/cpu/bound_steps.h"

#include <optional>
#include <utility>

#include "core/element.h"
#include "devices/reference/operand_tensor.h"
#include "ops/reference.h"
#include "passes/pipelines.h"

namespace weft::cpu {
namespace {

std::vector<void*> addresses_of(const std::vector<Operand>& operands, const Frame& frame) {
  std::vector<void*> addresses;
  addresses.reserve(operands.size());
  for (const Operand& operand : operands) {
    addresses.push_back(frame.address(operand.buffer, operand.access.offset, operand.dtype));
  }
  return addresses;
}

void launch(const BoundKernel& bound, const KernelCall& call, Sink* sink, const Frame& frame) {
  if (!bound.kernel) {
    return run_reference(call.primitive, tensors_of(call.inputs, frame), tensors_of(call.outputs, frame), frame.seed);
  }
  const std::vector<void*> inputs = addresses_of(call.inputs, frame);
  const std::vector<void*> outputs = addresses_of(call.outputs, frame);
  bound.kernel->run({inputs, outputs, frame.address(bound.packed, 0, DType::U8), sink, frame.threads});
}

bool sums_over_batch(const KernelCall& call) { return is_any_of<prim::ConvWeightGrad>(call.primitive); }

template <class Visit>
void for_each_batched(KernelCall& call, const Visit& visit) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (has_batch_axis(call.primitive, i)) visit(call.inputs[i]);
  }
  if (sums_over_batch(call)) return;
  for (Operand& output : call.outputs) visit(output);
}

void add_to(void* total, const void* part, DType dtype, int64_t count) {
  visit_lane(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(total)[i] += static_cast<const T*>(part)[i];
  });
}

// One kernel's state from turn to turn.
class Stage {
 public:
  Stage(const BoundKernel& bound, const Frame& frame) : bound_(bound), frame_(frame), call_(bound.call) {
    if (bound.epilogue) sink_.emplace(*bound.epilogue, frame);
  }

  // Turns are taken in order.
  void take_turn(int64_t turn, int64_t turns, std::vector<void*>& addresses) {
    auto stride = bound_.turn_strides.begin();
    if (turn > 0) for_each_batched(call_, [&](Operand& operand) { operand.access.offset += *stride++; });
    if (sink_) sink_->start_turn(turn, turns);
    if (turn == 0 || !sums_over_batch(call_)) return launch(bound_, call_, sink_ ? &*sink_ : nullptr, frame_);
    const Operand& gradient = call_.outputs[0];
    const Storage part = allocate(byte_count(gradient.access.sizes(), gradient.dtype));
    void* const total = std::exchange(addresses[gradient.buffer], part.get());
    launch(bound_, call_, nullptr, frame_);
    addresses[gradient.buffer] = total;
    add_to(total, part.get(), gradient.dtype, element_count(gradient.access.sizes()));
  }

  void finish() {
    if (sink_) sink_->finish();
  }

 private:
  const BoundKernel& bound_;
  const Frame& frame_;
  KernelCall call_;
  std::optional<EpilogueRun> sink_;
};

}  // namespace

void BoundKernel::run(const Frame& frame) const {
  if (!epilogue) return launch(*this, call, nullptr, frame);
  EpilogueRun sink(*epilogue, frame);
  launch(*this, call, &sink, frame);
  sink.finish();
}

void BoundKernel::keep_first_turn(int64_t turns) {
  for_each_batched(call, [&](Operand& operand) {
    Axis& batch = operand.access.axes[0];
    const Run turn{batch[0].size / turns, batch[0].stride};
    turn_strides.push_back(turn.size * turn.stride);
    batch = turn.size > 1 ? Axis{turn} : Axis{};
  });
}

void BoundPipeline::run(const Frame& frame) const {
  std::vector<void*> addresses(frame.buffers.begin(), frame.buffers.end());
  const Frame turn_frame{addresses, frame.threads, frame.seed};
  std::vector<std::unique_ptr<Stage>> stages;
  stages.reserve(kernels.size());
  for (const BoundKernel& kernel : kernels) stages.push_back(std::make_unique<Stage>(kernel, turn_frame));
  for (int64_t turn = 0; turn < turns; ++turn) {
    // The steps address the whole tensor, so it is placed for this turn's share to fall on the buffer.
    for (const auto& [buffer, turn_bytes] : buffers) {
      addresses[buffer] = static_cast<char*>(frame.buffers[buffer]) - turn * turn_bytes;
    }
    for (const auto& loop : loops) run_loop_turn(*loop, turn_frame, turn, turns);
    for (const auto& stage : stages) stage->take_turn(turn, turns, addresses);
  }
  for (const auto& stage : stages) stage->finish();
}

}  // namespace weft::cpu
