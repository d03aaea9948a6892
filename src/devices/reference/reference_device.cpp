// It uses none of the passes that fuse or lay out, so that it can judge them.
#include <algorithm>

#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "ops/reference.h"
#include "passes/fold.h"
#include "runtime/device.h"
#include "runtime/lowering.h"

namespace weft {
namespace {

constexpr int64_t kBytesPerOperand = 256;

// Operands with one stride to an axis, as the tensors that reference kernels take.
std::vector<Tensor> tensors_of(const std::vector<Operand>& operands, const Frame& frame) {
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size());
  for (const auto& [buffer, dtype, access] : operands) {
    tensors.push_back({dtype, access.layout(), frame.address(buffer, access.offset, dtype)});
  }
  return tensors;
}

// An op gives this device a routine only if it has no other primitives. PyTorch's results are then the only check.
void run_routine(const Primitive& routine, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  cpu::KernelRequest request{routine};
  std::vector<void*> addresses;
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const Tensor& tensor : *tensors) {
      (tensors == &inputs ? request.inputs : request.outputs).push_back({tensor.dtype, Access::of(tensor.layout)});
      addresses.push_back(tensor.data);
    }
  }
  const std::span<void*> all = addresses;
  cpu::make_kernel(cpu_targets().back(), request)
      ->run({all.first(inputs.size()), all.subspan(inputs.size()), nullptr, nullptr, calling_thread()});
}

Task make_task(const Primitive& primitive, const std::vector<Operand>& inputs, const std::vector<Operand>& outputs,
               std::string origin) {
  Task task{.origin = std::move(origin), .description = std::string(primitive_name(primitive))};
  for (const Operand& input : inputs) task.use.read(input.buffer);
  for (const Operand& output : outputs) task.use.write(output.buffer);
  task.bytes_held = kBytesPerOperand * (std::ssize(inputs) + std::ssize(outputs));
  task.run = [=](const Frame& frame) {
    const std::vector<Tensor> in = tensors_of(inputs, frame);
    const std::vector<Tensor> out = tensors_of(outputs, frame);
    if (std::holds_alternative<prim::Routine>(primitive)) return run_routine(primitive, in, out);
    if (std::holds_alternative<prim::Scatter>(primitive)) copy_elements(in[0], out[0]);
    run_reference(primitive, in, out, frame.seed);
  };
  return task;
}

class ReferenceDevice final : public Device {
 public:
  std::string name() const override { return "reference"; }
  std::string description() const override { return "the plain kernel of each primitive, on one CPU thread"; }

  Lowering lower(Problem& problem, int /*threads*/) const override {
    remove_dead_code(problem);
    const Program& program = problem.program;
    Lowering lowering{Buffers(problem)};
    std::vector<Operand> values(program.value_count());
    for (const Node& node : program.nodes()) {
      if (const auto* input = node.as<prim::Input>()) {
        values[node.outputs[0]] = input_operand(problem, input->index);
        continue;
      }
      const bool runs =
          std::ranges::any_of(node.outputs, [&](ValueId output) { return count_of(program, output) > 0; });
      std::vector<Operand> inputs;
      std::vector<Operand> outputs;
      for (const ValueId input : node.inputs) inputs.push_back(values[input]);
      for (const ValueId output : node.outputs) {
        const auto& [dtype, sizes] = program.type(output);
        values[output] = lowering.buffers.add_temporary(output, dtype, Layout::contiguous(sizes), false);
        outputs.push_back(values[output]);
      }
      if (!runs) continue;
      lowering.tasks.push_back(make_task(node.primitive, inputs, outputs, program.origin(node.outputs[0])));
      lowering.tasks.back().graph_nodes = {program.graph_node(node.outputs[0])};
    }

    std::vector<Task> overwrites;
    for (size_t i = 0; i < problem.outputs.size(); ++i) {
      const auto& [value, order, input, directly] = problem.outputs[i];
      const auto& [dtype, sizes] = program.type(value);
      lowering.buffers.add_output(i, dtype, Layout::dense(sizes, order.value_or(identity_order(sizes.size()))));
      if (element_count(sizes) == 0) continue;
      const Operand output = lowering.buffers.outputs()[i].operand();
      lowering.tasks.push_back(make_task(prim::Reshape{}, {values[value]}, {output}, "copy_"));
      if (input) overwrites.push_back(make_task(prim::Reshape{}, {output}, {input_operand(problem, *input)}, "copy_"));
    }
    lowering.tasks.insert(lowering.tasks.end(), overwrites.begin(), overwrites.end());
    return lowering;
  }
};

}  // namespace

const Device& reference_device() {
  static const ReferenceDevice device;
  return device;
}

}  // namespace weft
