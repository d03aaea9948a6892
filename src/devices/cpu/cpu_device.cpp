// Gives each step of a schedule its CPU code.
#include <map>

#include "core/error.h"
#include "devices/cpu/epilogue.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "devices/reference/operand_tensor.h"
#include "ops/reference.h"
#include "passes/schedule.h"

namespace weft::cpu {
namespace {

constexpr int64_t kBytesPerKernel = 2048;
constexpr int64_t kBytesPerInstruction = 448;

std::vector<void*> addresses_of(const std::vector<Operand>& operands, const Frame& frame) {
  std::vector<void*> addresses;
  addresses.reserve(operands.size());
  for (const Operand& operand : operands)
    addresses.push_back(frame.address(operand.buffer, operand.access.offset, operand.dtype));
  return addresses;
}

std::vector<OperandSpec> specs_of(const std::vector<Operand>& operands) {
  std::vector<OperandSpec> specs;
  specs.reserve(operands.size());
  for (const Operand& operand : operands) specs.push_back({operand.dtype, {operand.access.axes}});
  return specs;
}

// (A B)' = B' A'
void transpose_product(KernelCall& call) {
  std::swap(call.inputs[0], call.inputs[1]);
  for (Operand* operand : {call.inputs.data(), &call.inputs[1], call.outputs.data()}) {
    std::iter_swap(operand->access.axes.end() - 2, operand->access.axes.end() - 1);
  }
}

class Lowerer {
 public:
  Lowerer(std::string_view target_name, Buffers buffers, int threads)
      : target_name_(target_name),
        target_(find_target(target_name)),
        threads_(threads),
        lowering_{std::move(buffers)} {}

  Lowering run(std::vector<Step>& steps) {
    for (Step& step : steps) {
      Task task{.handover = step.handover,
                .constant = step.constant,
                .origin = step.origin,
                .description = step.summary(),
                .flops = step.flops(),
                .bytes_moved = step.bytes_moved()};
      if (step.loop) task.bytes_held = kBytesPerInstruction * std::ssize(step.loop->body);
      lowering_.layout_copies += step.is_layout_copy() ? 1 : 0;
      if (step.call) {
        lower_kernel(step, *step.call, task);
      } else if (step.loop) {
        lower_loop(*step.loop, task);
      }
      const BufferUse use = step.use();
      for (const BufferId buffer : use.reads) task.use.read(buffer);
      task.use.writes = use.writes;
      lowering_.tasks.push_back(std::move(task));
    }
    return std::move(lowering_);
  }

 private:
  bool is_constant(const Operand& operand) const {
    return operand.buffer != kNoBuffer && lowering_.buffers[operand.buffer].constant;
  }

  void lower_loop(const Loop& loop, Task& task) const {
    const auto program = std::make_shared<const TileProgram>(
        TileSpace::for_loop(loop), task.handover ? task.handover->to : kNoBuffer, target_.tile_functions());
    task.description += text(" | ", program->description);
    task.run = [program](const Frame& frame) { run_loop(*program, frame); };
  }

  void lower_kernel(const Step& step, KernelCall& call, Task& task) {
    std::shared_ptr<const Epilogue> epilogue;
    if (step.loop) {
      const ResultShape shape = result_shape(call);
      const bool transposed = std::holds_alternative<prim::MatMul>(call.primitive) && !is_constant(call.inputs[1]) &&
                              stores_transpose(*step.loop, shape);
      if (transposed) transpose_product(call);
      epilogue = std::make_shared<const Epilogue>(TileSpace::for_epilogue(*step.loop, shape, transposed),
                                                  call.outputs[0].dtype, target_.tile_functions());
    }
    const bool constant_weight = call.inputs.size() > 1 && is_constant(call.inputs[1]) && !step.constant;
    const std::shared_ptr<const Kernel> kernel =
        target_.make_kernel({call.primitive, specs_of(call.inputs), specs_of(call.outputs), constant_weight, threads_});
    task.bytes_held += kBytesPerKernel;
    if (!kernel) {
      if (epilogue) fail(ErrorKind::Unsupported, step.origin, ": no kernel takes ", task.description);
      task.run = [call](const Frame& frame) {
        run_reference(call.primitive, tensors_of(call.inputs, frame), tensors_of(call.outputs, frame), frame.seed);
      };
      return;
    }

    task.description += text(" (", kernel->name(), ")", epilogue ? " | " + epilogue->program().description : "");
    BufferId packed = kNoBuffer;
    if (kernel->packed_bytes() > 0) {
      packed = add_packing(kernel, call.inputs[1], step.origin);
      task.use.read(packed);
      call.inputs[1].buffer = kNoBuffer;
    }
    task.run = [kernel, epilogue, packed, inputs = call.inputs, outputs = call.outputs](const Frame& frame) {
      const std::vector<void*> in = addresses_of(inputs, frame);
      const std::vector<void*> out = addresses_of(outputs, frame);
      const Launch launch{in, out, frame.address(packed, 0, DType::U8), nullptr, frame.threads};
      epilogue ? epilogue->run(*kernel, launch, frame) : kernel->run(launch);
    };
  }

  BufferId add_packing(const std::shared_ptr<const Kernel>& kernel, const Operand& weight, const std::string& origin) {
    const Buffer source = lowering_.buffers[weight.buffer];
    Buffer buffer{BufferRole::Temporary, kernel->packed_bytes(), source.constant, source.value};
    if (source.constant) {
      buffer.format = text(target_name_, " ", kernel->packed_format(), " of ", source.format, " at ", weight.access);
      const auto [known, is_new] =
          packed_constants_.emplace(std::pair{weight.buffer, buffer.format}, lowering_.buffers.count());
      if (!is_new) return known->second;
    }
    const BufferId packed = lowering_.buffers.add(buffer);
    Task task{.use = {{weight.buffer}, {packed}},
              .constant = source.constant,
              .origin = origin,
              .description = text("pack ", weight.access.sizes(), " (", kernel->name(), ")"),
              .bytes_moved = static_cast<double>(buffer.bytes + byte_count(weight.access.sizes(), weight.dtype))};
    task.run = [kernel, weight, packed](const Frame& frame) {
      kernel->pack(frame.address(weight.buffer, weight.access.offset, weight.dtype), frame.buffers[packed],
                   frame.threads);
    };
    lowering_.tasks.push_back(std::move(task));
    return packed;
  }

  std::string_view target_name_;
  const Target& target_;
  int threads_;
  Lowering lowering_;
  std::map<std::pair<BufferId, std::string>, BufferId> packed_constants_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::string target) : target_(std::move(target)) {}

  Lowering lower(Problem& problem, int threads) const override {
    Schedule schedule = make_schedule(problem);
    return Lowerer(target_, std::move(schedule.buffers), threads).run(schedule.steps);
  }

 private:
  std::string target_;
};

}  // namespace
}  // namespace weft::cpu

namespace weft {

const Device& cpu_device(std::string_view target) {
  static const auto* const devices = [] {
    auto* all = new std::map<std::string, cpu::CpuDevice, std::less<>>;  // never destroyed: plans point at them
    for (const std::string& name : cpu_targets()) all->emplace(name, name);
    return all;
  }();
  cpu::find_target(target);
  return devices->find(target)->second;
}

const Device& cpu_device() {
  static const Device& best = cpu_device(cpu_targets().empty() ? "any" : cpu_targets().front());
  return best;
}

}  // namespace weft
