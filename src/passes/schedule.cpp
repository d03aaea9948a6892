#include "passes/schedule.h"

#include <algorithm>

#include "passes/coverage.h"
#include "passes/direct_writes.h"
#include "passes/fold.h"
#include "passes/fuse.h"
#include "passes/make_steps.h"
#include "passes/narrow.h"
#include "passes/plan_memory.h"
#include "passes/stored_values.h"
#include "passes/verify/verify.h"

namespace weft {
namespace {

// The last pass of a kind is always verified.
void after_pass(std::string_view pass, Problem& problem, bool is_last = false) {
  if (problem.control.dumps()) problem.control.dump(text(pass, ".txt"), to_text(problem.program));
  if (!is_last && !problem.control.verifies_each_pass) return;
  verify_at([&] { return text("after ", pass); }, [&] { verify_program(problem); });
}

void after_pass(std::string_view pass, Problem& problem, const Schedule& schedule, bool is_last = false) {
  if (problem.control.dumps()) problem.control.dump(text(pass, ".txt"), to_text(schedule));
  if (!is_last && !problem.control.verifies_each_pass) return;
  verify_at([&] { return text("after ", pass); }, [&] { verify_schedule(problem, schedule); });
}

// Such an output can only be made right in its input: a buffer of its own would have to span the gaps.
bool has_gaps(const Problem& problem, const ProblemOutput& output) {
  if (!output.overwrites_input || !output.writes_directly) return false;
  const Layout& layout = problem.inputs[*output.overwrites_input].layout;
  return element_count(layout.sizes) > 0 &&
         Access::of(layout) != Access::of(Layout::dense(layout.sizes, order_of(layout)));
}

Schedule make_and_fuse(Problem& problem, const FusionHint& hint) {
  const std::vector<bool> constant = constant_values(problem);
  Schedule schedule{Buffers(problem)};
  auto& [buffers, steps] = schedule;
  const Placement placement = choose_layouts(problem, choose_stored_values(problem, constant), constant, buffers);
  steps = make_steps(problem, placement, constant, buffers);
  after_pass("make_steps", problem, schedule);

  const std::vector<bool> kept_apart = hint ? hint(steps, buffers) : std::vector<bool>(buffers.count());
  steps = fuse(std::move(steps), buffers, kept_apart, problem.control.allows(Optimisation::Fuse));
  after_pass("fuse", problem, schedule);
  return schedule;
}

// False if the steps must be ordered again, since an output with gaps needs a buffer after all.
bool write_inputs(Problem& problem, Schedule& schedule) {
  std::vector<Step> copies;
  std::vector<Donation> direct;
  bool holds = true;
  for (size_t i = 0; i < problem.outputs.size(); ++i) {
    ProblemOutput& output = problem.outputs[i];
    if (!output.overwrites_input || count_of(problem.program, output.value) == 0) continue;
    if (output.writes_directly && write_directly(problem, i, schedule)) {
      direct.push_back({*output.overwrites_input, schedule.buffers.outputs()[i].buffer});
      continue;
    }
    holds = holds && !has_gaps(problem, output);
    output.writes_directly = false;
    copies.push_back(
        copy_step(schedule.buffers.outputs()[i].operand(), input_operand(problem, *output.overwrites_input), "copy_"));
    copies.back().add_graph_node(problem.program.graph_node(output.value));
  }
  if (!holds) return false;
  // These come last, so every step sees the old values and an error leaves them as they were.
  schedule.steps.insert(schedule.steps.end(), copies.begin(), copies.end());
  if (direct.empty()) return true;
  // Only now can a read of an old value be told from a read of the new one.
  verify_at([] { return "after direct_writes"; }, [&] { verify_shared_memory(schedule, direct); });
  move_into_inputs(schedule, direct);
  cover(Optimisation::DirectWrites);
  return true;
}

}  // namespace

Schedule order_steps(Problem& problem, const FusionHint& hint) {
  const PassControl& control = problem.control;
  remove_dead_code(problem);
  after_pass("decompose", problem);
  if (control.allows(Optimisation::Fold)) fold(problem);
  after_pass("fold", problem);
  if (control.allows(Optimisation::Narrow)) narrow_values(problem);
  after_pass("narrow", problem, true);

  for (ProblemOutput& output : problem.outputs) output.writes_directly &= control.allows(Optimisation::DirectWrites);
  Schedule schedule = make_and_fuse(problem, hint);
  while (!write_inputs(problem, schedule)) schedule = make_and_fuse(problem, hint);
  after_pass("direct_writes", problem, schedule);
  return schedule;
}

void finish_schedule(Problem& problem, Schedule& schedule) {
  if (problem.control.allows(Optimisation::Donation)) choose_donations(schedule.steps, schedule.buffers);
  after_pass("donation", problem, schedule, true);
}

}  // namespace weft
