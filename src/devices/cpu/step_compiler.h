// Gives a step its CPU code: a loop program, or kernels with their packed weights and their epilogue.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <tuple>

#include "devices/cpu/epilogue/epilogue.h"
#include "devices/cpu/targets.h"
#include "passes/step.h"

namespace weft::cpu {

// Tells apart the launches of one step in a region that need different kernels. A step of its own has only {}.
using LaunchShape = std::array<int64_t, 3>;

struct CompiledStep {
  struct PackedKernel {
    std::shared_ptr<const Kernel> kernel;
    BufferId packed = kNoBuffer;  // its weight, if it wants that packed
  };

  std::shared_ptr<const LoopProgram> loop;  // of a step that has no kernel
  KernelCall call{};
  std::map<LaunchShape, PackedKernel> kernels{};
  std::shared_ptr<const Epilogue> epilogue{};

  // The loop or the epilogue, or null.
  const LoopProgram* program() const { return epilogue ? &epilogue->program() : loop.get(); }
  // Operands are numbered through the inputs and then the outputs.
  const Operand& operand(size_t i) const {
    return i < call.inputs.size() ? call.inputs[i] : call.outputs[i - call.inputs.size()];
  }

  // `offsets`, if there are any, move each operand by so many elements.
  void launch(const LaunchShape& shape, const Frame& frame, Sink* sink, std::span<const int64_t> offsets = {},
              const PrefetchRanges& later = {}) const;
  // Runs a step of its own.
  void run(const Frame& frame) const;
};

class StepCompiler {
 public:
  using Launches = std::map<LaunchShape, KernelCall>;

  // Tasks that pack weights are added to `lowering` as they are needed.
  StepCompiler(std::string_view target, const PassControl& control, Lowering& lowering)
      : target_name_(target), target_(find_target(target)), control_(control), lowering_(lowering) {}

  // Adds the step's buffers and description to the task that will run it. In a region, `launches` has the calls that
  // take the place of the step's own.
  CompiledStep compile(const Step& step, int threads, Task& task, Launches launches = {});

 private:
  void add_kernels(const Step& step, int threads, Launches launches, CompiledStep& compiled, Task& task);
  BufferId add_packing(const std::shared_ptr<const Kernel>& kernel, const Operand& weight, const Step& step);
  bool is_constant(const Operand& operand) const {
    return operand.buffer != kNoBuffer && lowering_.buffers[operand.buffer].constant;
  }

  std::string_view target_name_;
  const VectorTarget& target_;
  const PassControl& control_;
  Lowering& lowering_;
  std::map<std::tuple<BufferId, std::string, const Step*>, BufferId> packings_;
};

}  // namespace weft::cpu
