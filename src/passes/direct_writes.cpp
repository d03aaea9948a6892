#include "passes/direct_writes.h"

#include <algorithm>

namespace weft {
namespace {

bool reads(const Step& step, BufferId buffer) { return std::ranges::count(step.use().reads, buffer) > 0; }

bool writes(const Step& step, BufferId buffer) { return std::ranges::count(step.use().writes, buffer) > 0; }

bool lie_alike(const Place& a, const Place& b) { return a.offset == b.offset && a.strides == b.strides; }

// As a scatter or slice_scatter begins.
bool copies_in_place(const Step& step, BufferId input) {
  return !step.call && step.loop && step.loop->is_copy() && step.loop->body[0].place.buffer == input &&
         lie_alike(step.loop->body[0].place, step.loop->stores[0].place);
}

// Whether the step reads each element of `input` only to make the one of `output` that lies in its place.
bool reads_just_before_writing(const Step& step, BufferId input, BufferId output) {
  const auto is_operand = [&](const Operand& operand) { return operand.buffer == input || operand.buffer == output; };
  if (!step.loop || (step.call && std::ranges::any_of(step.call->inputs, is_operand))) return false;
  const Loop& loop = *step.loop;
  return std::ranges::all_of(loop.stores, [&](const Store& store) {
    if (store.place.buffer == output) {
      return !store.reduction && std::ranges::all_of(loop.body, [&](const Instruction& load) {
        return load.place.buffer != input || lie_alike(load.place, store.place);
      });
    }
    // A device may store a loaded value from where it lies, which could by then be overwritten.
    int source = store.value;
    while (loop.body[source].kind == Instruction::Kind::Cast) source = loop.body[source].args[0];
    return store.reduction || loop.body[source].place.buffer != input;
  });
}

}  // namespace

bool write_directly(const Problem& problem, size_t output, Schedule& schedule) {
  const std::optional<int> target = problem.outputs[output].overwrites_input;
  if (!target || std::ranges::count(problem.outputs, target, &ProblemOutput::overwrites_input) > 1) return false;
  const BufferId input = *target;
  const BufferId buffer = schedule.buffers.outputs()[output].buffer;
  std::vector<Step>& steps = schedule.steps;
  const auto next_writer = [&](size_t from) {
    while (from < steps.size() && !writes(steps[from], buffer)) ++from;
    return from;
  };

  const size_t opening = next_writer(0);
  const bool skips_opening = opening < steps.size() && copies_in_place(steps[opening], input);
  const size_t writer = skips_opening ? next_writer(opening + 1) : opening;
  for (size_t i = writer; i < steps.size(); ++i) {
    if (reads(steps[i], input) && (i != writer || !reads_just_before_writing(steps[i], input, buffer))) return false;
  }
  if (skips_opening) steps.erase(steps.begin() + static_cast<std::ptrdiff_t>(opening));
  return true;
}

void move_into_inputs(Schedule& schedule, std::span<const Donation> writes) {
  std::vector<BufferId> input_of(schedule.buffers.count(), kNoBuffer);
  for (const auto& [input, output] : writes) input_of[output] = input;
  const auto rename = [&](BufferId& buffer) {
    if (buffer != kNoBuffer && input_of[buffer] != kNoBuffer) buffer = input_of[buffer];
  };
  for (Step& step : schedule.steps) {
    if (step.loop) {
      for (Place* place : step.loop->places()) rename(place->buffer);
    }
    if (!step.call) continue;
    for (auto* operands : {&step.call->inputs, &step.call->outputs}) {
      for (Operand& operand : *operands) rename(operand.buffer);
    }
  }
}

}  // namespace weft
