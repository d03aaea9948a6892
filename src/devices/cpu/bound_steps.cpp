#include "devices/cpu/bound_steps.h"

#include <atomic>
#include <cstring>
#include <optional>

#include "core/element.h"
#include "core/memory.h"
#include "devices/cpu/sliding.h"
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

void launch(const BoundKernel& bound, const KernelCall& call, Sink* sink, const Frame& frame,
            const PrefetchRanges& later = {}) {
  if (!bound.kernel) {
    return run_reference(call.primitive, tensors_of(call.inputs, frame), tensors_of(call.outputs, frame), frame.seed);
  }
  const std::vector<void*> inputs = addresses_of(call.inputs, frame);
  const std::vector<void*> outputs = addresses_of(call.outputs, frame);
  bound.kernel->run({inputs, outputs, frame.address(bound.packed, 0, DType::U8), sink, frame.threads, later});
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

void add_to(void* total, const void* part, DType dtype, Range range) {
  visit_compute_type(dtype, [&]<class T>(T) {
    for (int64_t i = range.begin; i < range.end; ++i) static_cast<T*>(total)[i] += static_cast<const T*>(part)[i];
  });
}

int64_t gradient_bytes(const KernelCall& call) {
  return byte_count(call.outputs[0].access.sizes(), call.outputs[0].dtype);
}

// What the lanes of one run share. Each lane has totals of its own, so it does not matter which thread takes it.
class PipelineRun {
 public:
  PipelineRun(const BoundPipeline& pipeline, const Frame& frame)
      : pipeline_(pipeline), frame_(frame), stages_(pipeline.cuts[0].kernels.size()) {
    for (size_t i = 0; i < stages_.size(); ++i) {
      const BoundKernel& kernel = pipeline.cuts[0].kernels[i];
      if (kernel.epilogue) {
        stages_[i].epilogue.emplace(*kernel.epilogue, frame, std::max(pipeline.lanes, frame.threads.count()));
      }
      if (sums_over_batch(kernel.call)) stages_[i].gradients.resize(pipeline.lanes);
    }
    for (size_t loop = 0; loop < pipeline.loops.size(); ++loop) find_operands(loop);
  }

  // Runs lanes until there are none left.
  void work(const Threads& threads) {
    std::vector<void*> addresses(frame_.buffers.begin(), frame_.buffers.end());
    const Frame frame{addresses, threads, frame_.seed};
    std::vector<Storage> rooms;
    rooms.reserve(carried_.size());
    for (const LoopOperand& operand : carried_) rooms.push_back(allocate_scratch(most_bytes(operand)));
    for (int lane = next_lane_++; lane < pipeline_.lanes; lane = next_lane_++) {
      const Range pieces = pieces_of(lane);
      for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
        // The steps address the whole tensor, so it is placed for this piece to fall on the room.
        for (size_t i = 0; i < rooms.size(); ++i) {
          const LoopOperand& operand = carried_[i];
          addresses[operand.buffer] =
              static_cast<char*>(rooms[i].get()) - elements_of(operand.loop, piece).begin * size_of(operand.dtype);
        }
        for (size_t loop = 0; loop < pipeline_.loops.size(); ++loop) {
          run_loop_piece(*pipeline_.loops[loop], frame, elements_of(loop, piece));
        }
        for (size_t i = 0; i < stages_.size(); ++i) {
          run_kernel(i, lane, piece, frame, addresses,
                     piece + 1 < pieces.end ? to_fetch(piece + 1, i) : PrefetchRanges{});
        }
      }
    }
  }

  void finish() {
    for (size_t i = 0; i < stages_.size(); ++i) {
      if (stages_[i].epilogue) stages_[i].epilogue->finish();
      if (!stages_[i].gradients.empty()) add_lanes(stages_[i].gradients, pipeline_.cuts[0].kernels[i].call.outputs[0]);
    }
  }

 private:
  struct Stage {
    std::optional<EpilogueRun> epilogue;
    std::vector<Storage> gradients;  // each lane's sum
  };

  // One that the loop goes through in step.
  struct LoopOperand {
    size_t loop;
    BufferId buffer;
    int64_t offset;
    DType dtype;
  };

  void find_operands(size_t index) {
    const Loop& loop = pipeline_.loops[index]->space.loop;
    for (const Store& store : loop.stores)
      carried_.push_back({index, store.place.buffer, 0, loop.body[store.value].dtype});
    for (const Instruction& load : loop.body) {
      if (load.kind == Instruction::Kind::Load && load.place.strides == loop.stores[0].place.strides &&
          streamed_.size() < std::tuple_size_v<PrefetchRanges>) {
        streamed_.push_back({index, load.place.buffer, load.place.offset, load.dtype});
      }
    }
  }

  // A piece is one cut of one turn.
  Range pieces_of(int lane) const {
    const Range turns = share(pipeline_.turns, pipeline_.lanes, lane);
    return {turns.begin * std::ssize(pipeline_.cuts), turns.end * std::ssize(pipeline_.cuts)};
  }
  int64_t turn_of(int64_t piece) const { return piece / std::ssize(pipeline_.cuts); }
  const BoundPipeline::Cut& cut_of(int64_t piece) const { return pipeline_.cuts[piece % std::ssize(pipeline_.cuts)]; }

  Range elements_of(size_t loop, int64_t piece) const {
    const LoopSpace& space = pipeline_.loops[loop]->space;
    const int64_t first = space.rows * space.columns / pipeline_.turns * turn_of(piece);
    const Range within = cut_of(piece).loops[loop];
    return {first + within.begin, first + within.end};
  }

  int64_t most_bytes(const LoopOperand& operand) const {
    int64_t most = 0;
    for (const BoundPipeline::Cut& cut : pipeline_.cuts) most = std::max(most, cut.loops[operand.loop].size());
    return most * size_of(operand.dtype);
  }

  // One kernel's share of what the loops read for a piece. That of a whole turn would not stay in the cache.
  PrefetchRanges to_fetch(int64_t piece, size_t kernel) const {
    PrefetchRanges stretches;
    for (size_t i = 0; i < streamed_.size() && pipeline_.cuts.size() > 1; ++i) {
      const auto& [loop, buffer, offset, dtype] = streamed_[i];
      const Range elements = elements_of(loop, piece);
      const PrefetchRange whole{frame_.address(buffer, offset + elements.begin, dtype), 1,
                                elements.size() * size_of(dtype)};
      stretches[i] = whole.share(std::ssize(stages_), static_cast<int64_t>(kernel));
    }
    return stretches;
  }

  void run_kernel(size_t index, int lane, int64_t piece, const Frame& frame, std::vector<void*>& addresses,
                  const PrefetchRanges& later) {
    const BoundKernel& bound = cut_of(piece).kernels[index];
    const int64_t turn = turn_of(piece);
    Stage& stage = stages_[index];
    KernelCall call = bound.call;
    auto stride = bound.turn_strides.begin();
    for_each_batched(call, [&](Operand& operand) { operand.access.offset += turn * *stride++; });
    if (stage.epilogue) {
      EpilogueSink sink(*stage.epilogue,
                        bound.epilogue->program().space.rows / pipeline_.turns * turn + bound.first_row, lane);
      return launch(bound, call, &sink, frame, later);
    }
    if (stage.gradients.empty()) return launch(bound, call, nullptr, frame, later);
    const Operand& gradient = call.outputs[0];
    const Storage part = allocate_scratch(gradient_bytes(call));
    addresses[gradient.buffer] = part.get();
    launch(bound, call, nullptr, frame, later);
    if (Storage& total = stage.gradients[lane]; total) {
      add_to(total.get(), part.get(), gradient.dtype, {0, element_count(gradient.access.sizes())});
    } else {
      total = part;
    }
  }

  void add_lanes(const std::vector<Storage>& lanes, const Operand& gradient) const {
    const int64_t count = element_count(gradient.access.sizes());
    const int parts = parts_for(static_cast<double>(count * std::ssize(lanes)), frame_.threads.count());
    char* const total = static_cast<char*>(frame_.buffers[gradient.buffer]);
    frame_.threads.run(parts, [&](int part) {
      const Range mine = share(count, parts, part, kAlignment);
      const int64_t skipped = mine.begin * size_of(gradient.dtype);
      std::memcpy(total + skipped, static_cast<char*>(lanes[0].get()) + skipped, mine.size() * size_of(gradient.dtype));
      for (const Storage& lane : std::span(lanes).subspan(1)) add_to(total, lane.get(), gradient.dtype, mine);
    });
  }

  const BoundPipeline& pipeline_;
  const Frame& frame_;
  std::vector<Stage> stages_;
  std::vector<LoopOperand> carried_;
  std::vector<LoopOperand> streamed_;
  std::atomic<int> next_lane_ = 0;
};

}  // namespace

void BoundKernel::run(const Frame& frame) const {
  if (!epilogue) return launch(*this, call, nullptr, frame);
  EpilogueRun run(*epilogue, frame, frame.threads.count());
  EpilogueSink sink(run);
  launch(*this, call, &sink, frame);
  run.finish();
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
  static const Threads* const one_thread = make_thread_pool(1).release();
  PipelineRun run(*this, frame);
  frame.threads.run(std::min(lanes, frame.threads.count()),
                    [&](int /*part*/) { run.work(lanes > 1 ? *one_thread : frame.threads); });
  run.finish();
}

}  // namespace weft::cpu
