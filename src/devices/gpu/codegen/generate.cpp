#include "devices/gpu/codegen/generate.h"

#include <algorithm>

#include "core/error.h"
#include "devices/gpu/kernels/kernels.h"
#include "passes/schedule.h"

namespace weft::gpu {
namespace {

constexpr int64_t kBytesPerLaunch = 1024;
constexpr int64_t kBytesPerLibraryCall = 8192;

// Float64 that only comes from numbers, positions or random bits, as inside arange, is not the user's, and may be run
// as float32.
void refuse_float64_tensors(const Problem& problem) {
  const Program& program = problem.program;
  const auto refuse_if_float64 = [&](ValueId value) {
    if (program.type(value).dtype != DType::F64 || count_of(program, value) == 0) return;
    const std::string origin = is_any_of<prim::Input>(program.producer(value)) ? "" : program.origin(value) + ": ";
    fail(ErrorKind::Unsupported, origin, "got a float64 tensor of sizes ", program.type(value).sizes,
         ", but this device has no float64; use float32");
  };
  std::vector<bool> from_tensor(program.value_count());
  for (const Node& node : program.nodes()) {
    const auto* input = node.as<prim::Input>();
    const bool reads_tensor = input != nullptr
                                  ? !problem.inputs[input->index].is_number
                                  : std::ranges::any_of(node.inputs, [&](ValueId v) { return from_tensor[v]; });
    for (const ValueId output : node.outputs) {
      from_tensor[output] = reads_tensor;
      if (reads_tensor) refuse_if_float64(output);
    }
  }
  for (const ProblemOutput& output : problem.outputs) refuse_if_float64(output.value);
}

// The names of the kernels are left for the caller to add.
Task task_for(const Step& step, const HostValues& host, Lowering& lowering) {
  Task task{.donation = step.donation, .constant = step.constant, .origin = step.origin};
  lowering.account(step, task);
  const BufferUse use = step.use();
  for (const BufferId buffer : use.reads) {
    const HostValue* number = host.find(buffer);
    for (const BufferId read : number != nullptr ? number->inputs() : std::vector{buffer}) task.use.read(read);
  }
  task.use.writes = use.writes;
  return task;
}

void keep_kernels(const StepCode& code, const std::string& refusal, Task& task) {
  task.description += fill(" ($0$1)", {join(code.kernel_names, ", "), refusal});
  task.bytes_held = kBytesPerLaunch * std::ssize(code.launches);
  for (const BufferId buffer : code.scratch_buffers) task.use.write(buffer);
}

Loop narrowing_loop(const Narrowing& narrowing) {
  Loop loop = copy_step(narrowing.wide, narrowing.narrow, {}).loop.value();
  loop.body.push_back({.kind = Instruction::Kind::Cast, .dtype = narrowing.narrow.dtype, .args = {0}});
  loop.stores[0].value = 1;
  return loop;
}

// `own` holds the step's generated kernels, which must leave their results where the library does.
LibraryRoute route_through(LibraryStep taken, BufferId first_new, StepCode& own, Task& task) {
  for (const Narrowing& narrowing : taken.narrowings) {
    add_loop(own, narrowing_loop(narrowing));
    own.scratch_buffers.push_back(narrowing.wide.buffer);
    std::erase(task.use.writes, narrowing.wide.buffer);
    task.use.write(narrowing.narrow.buffer);
  }
  for (const Operand& operand : taken.operands) {
    if (operand.buffer >= first_new) task.use.write(operand.buffer);
  }
  LibraryRoute route{.call = std::move(taken.call), .operands = std::move(taken.operands)};
  for (const BufferId buffer : own.scratch_buffers) route.spare_buffers.emplace_back(buffer, own.buffers[buffer].bytes);

  StepCode after{own.target, own.host, own.buffers};
  after.kernel_names.push_back(std::move(taken.name));
  if (taken.after) add_loop(after, std::move(*taken.after));
  keep_kernels(after, "", task);
  route.after = std::move(after.launches);
  task.bytes_held += kBytesPerLibraryCall;
  for (const Launch& launch : own.launches) task.bytes_held += kBytesPerLaunch + std::ssize(launch.source);
  return route;
}

// Adds the kernels, or a library's call, to the task of the first step.
std::optional<LibraryRoute> choose_route(std::span<Step> steps, const Libraries* libraries, Tf32 tf32, StepCode& own,
                                         Task& task) {
  const std::optional<KernelCall>& call = steps[0].call;
  const auto is_number = [&](const Operand& input) { return own.host.find(input.buffer) != nullptr; };
  const BufferId first_new = own.buffers.count();
  std::optional<LibraryStep> taken;
  std::string refusal;
  try {
    if (libraries != nullptr && call && std::ranges::none_of(call->inputs, is_number)) {
      taken = libraries->take({*call, steps[0], steps.subspan(1), own.buffers, tf32});
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
    refusal = text("; ", error.what());
  }
  if (taken) return route_through(std::move(*taken), first_new, own, task);
  keep_kernels(own, refusal, task);
  return std::nullopt;
}

}  // namespace

Generated generate(Problem& problem, const Target& target, const Libraries* libraries, Tf32 tf32) {
  Schedule schedule = order_steps(problem);
  finish_schedule(problem, schedule);
  if (!target.has_float64) refuse_float64_tensors(problem);
  const HostValues host(problem, schedule.buffers, schedule.steps);
  if (libraries != nullptr) libraries->adapt(schedule.steps, schedule.buffers);
  Generated generated{{std::move(schedule.buffers)}};
  Lowering& lowering = generated.lowering;
  for (std::span<Step> steps = schedule.steps; !steps.empty(); steps = steps.subspan(1)) {
    const Step& step = steps[0];
    if (step.loop && step.loop->stores.empty()) continue;
    StepCode code{target, host, lowering.buffers};
    Task task = task_for(step, host, lowering);
    try {
      step.call ? add_call(code, *step.call, step.loop) : add_loop(code, step.loop.value());
      generated.routes.push_back(choose_route(steps, libraries, tf32, code, task));
    } catch (const Error& error) {
      fail(error.kind(), step.origin, ": ", error.what());
    }
    for (size_t i = 0; problem.control.dumps() && i < code.launches.size(); ++i) {
      problem.control.dump(text("task-", lowering.tasks.size(), "-kernel-", i, ".txt"), code.launches[i].source);
    }
    lowering.tasks.push_back(std::move(task));
    generated.launches.push_back(std::move(code.launches));
  }
  return generated;
}

}  // namespace weft::gpu
