#include "devices/gpu/codegen/generate.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "devices/gpu/codegen/batches.h"
#include "devices/gpu/codegen/make_tasks.h"
#include "passes/optimisations.h"
#include "passes/schedule.h"

namespace weft::gpu {
namespace {

constexpr int64_t kBytesPerLaunch = 512;
constexpr int64_t kBytesPerWord = 96;
constexpr int64_t kBytesPerLibraryCall = 8192;

// Float64 that only comes from numbers, positions or random bits, as inside arange, is not the user's, and may be run
// as float32.
void refuse_float64_tensors(const Problem& problem) {
  const Program& program = problem.program;
  const auto refuse_if_float64 = [&](ValueId value) {
    if (program.type(value).dtype != DType::F64 || count_of(program, value) == 0) return;
    const std::string origin = is_any_of<prim::Input>(program.producer(value)) ? "" : program.origin(value) + ": ";
    fail(ErrorKind::Unsupported, origin, "got a float64 tensor, or the parts of a complex128 one, of sizes ",
         program.type(value).sizes, ", but this device has no float64; use float32");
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

void keep(PendingTask pending, PassControl& control, Generated& generated) {
  Task& task = pending.task;
  task.description += fill(" ($0$1)", {join(pending.kernel_names, ", "), pending.refusal});
  for (size_t i = 0; control.dumps() && i < pending.launches.size(); ++i) {
    control.dump(text("task-", generated.lowering.tasks.size(), "-kernel-", i, ".txt"), pending.launches[i].source);
  }
  for (std::vector<Launch>* launches : {&pending.launches, &pending.without_library}) {
    for (Launch& launch : *launches) launch.draft.reset();
  }
  for (const Launch& launch : pending.launches)
    task.bytes_held += kBytesPerLaunch + kBytesPerWord * std::ssize(launch.words);
  if (pending.route) {
    task.bytes_held += kBytesPerLibraryCall;
    for (const Launch& launch : pending.without_library) task.bytes_held += kBytesPerLaunch + std::ssize(launch.source);
    pending.route->after = std::exchange(pending.launches, std::move(pending.without_library));
  }
  generated.lowering.tasks.push_back(std::move(task));
  generated.launches.push_back(std::move(pending.launches));
  generated.routes.push_back(std::move(pending.route));
}

}  // namespace

Generated generate(Problem& problem, const Target& target, const Libraries* libraries, Tf32 tf32) {
  problem.widens_for_free = true;
  Schedule schedule = order_steps(problem);
  finish_schedule(problem, schedule);
  if (!target.has_float64) refuse_float64_tensors(problem);
  const HostValues host(problem, schedule.buffers, schedule.steps);
  if (libraries != nullptr) libraries->adapt(schedule.steps, schedule.buffers);
  Generated generated{{std::move(schedule.buffers)}};
  const TaskSettings settings{target, host, libraries, tf32, problem.control.allows(Optimisation::Rows)};
  std::vector<PendingTask> tasks = make_tasks(schedule.steps, settings, generated.lowering);
  if (problem.control.allows(Optimisation::Batches)) {
    tasks = batch_launches(std::move(tasks), generated.lowering.buffers, target);
  }
  for (PendingTask& pending : tasks) keep(std::move(pending), problem.control, generated);
  return generated;
}

}  // namespace weft::gpu
