#include "devices/gpu/codegen/make_tasks.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "passes/coverage.h"

namespace weft::gpu {
namespace {

// How many tasks a loop, or the reduction that it joins, may pass. It bounds how much longer their buffers live.
constexpr int64_t kFurthestMove = 48;

template <class Work>
void naming_errors(const std::string& op, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    fail(error.kind(), op, ": ", error.what());
  }
}

Loop narrowing_loop(const Narrowing& narrowing) {
  Loop loop = copy_step(narrowing.wide, narrowing.narrow, {}).loop.value();
  loop.body.push_back({.kind = Instruction::Kind::Cast, .dtype = narrowing.narrow.dtype, .args = {0}});
  loop.stores[0].value = 1;
  return loop;
}

// Adds to what a task with a route runs when it cannot call its library.
void add_without_library(PendingTask& pending, StepCode& code) {
  write_last_reduction(code);
  std::ranges::move(code.launches, std::back_inserter(pending.without_library));
  for (const BufferId buffer : code.scratch_buffers) {
    pending.route.value().spare_buffers.emplace_back(buffer, code.buffers[buffer].bytes);
  }
}

class TaskMaker {
 public:
  TaskMaker(const TaskSettings& settings, Lowering& lowering) : settings_(settings), lowering_(lowering) {}

  // A library may rewrite the loops of the later steps.
  void add(const Step& step, std::span<Step> later) {
    PendingTask pending = task_for(step);
    if (!step.call && settings_.joins_rows && join_rows(step, pending.task)) return;
    StepCode own = new_code();
    step.call ? add_call(own, *step.call, step.loop) : add_last_loop(own, step.loop.value());
    const BufferId first_new = lowering_.buffers.count();
    std::optional<LibraryStep> taken;
    const auto is_number = [&](const Operand& input) { return settings_.host.find(input.buffer) != nullptr; };
    try {
      if (settings_.libraries != nullptr && step.call && std::ranges::none_of(step.call->inputs, is_number)) {
        taken = settings_.libraries->take({*step.call, step, later, lowering_.buffers, settings_.tf32});
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported) throw;
      pending.refusal = text("; ", error.what());
    }
    taken ? route_through(std::move(*taken), first_new, own, pending) : pending.take(own);
    order_.append(std::move(pending));
  }

  std::vector<PendingTask> finish() && {
    std::vector<PendingTask> tasks;
    for (PendingTask& pending : std::move(order_).finish()) {
      const std::string op = pending.task.origin;
      naming_errors(op, [&] { write_rows(std::move(pending), tasks); });
    }
    return tasks;
  }

 private:
  StepCode new_code() const { return {settings_.target, settings_.host, lowering_.buffers}; }

  PendingTask task_for(const Step& step) {
    PendingTask pending{.task = {.donation = step.donation, .constant = step.constant, .origin = step.origin},
                        .may_fail = step.may_fail};
    lowering_.account(step, pending.task);
    const BufferUse use = step.use();
    for (const BufferId buffer : use.reads) {
      const HostValue* number = settings_.host.find(buffer);
      for (const BufferId read : number != nullptr ? number->inputs() : std::vector{buffer})
        pending.task.use.read(read);
    }
    pending.task.use.writes = use.writes;
    return pending;
  }

  // `own` holds the step's generated kernels, which must leave their results where the library does.
  void route_through(LibraryStep taken, BufferId first_new, StepCode& own, PendingTask& pending) {
    BufferUse& use = pending.task.use;
    write_last_reduction(own);
    for (const Narrowing& narrowing : taken.narrowings) {
      add_loop(own, narrowing_loop(narrowing));
      own.scratch_buffers.push_back(narrowing.wide.buffer);
      std::erase(use.writes, narrowing.wide.buffer);
      use.write(narrowing.narrow.buffer);
    }
    for (const Operand& operand : taken.operands) {
      if (operand.buffer >= first_new) use.write(operand.buffer);
    }
    pending.route = {.call = std::move(taken.call), .operands = std::move(taken.operands)};
    add_without_library(pending, own);

    StepCode after = new_code();
    after.kernel_names.push_back(std::move(taken.name));
    if (taken.after) add_last_loop(after, std::move(*taken.after));
    pending.take(after);
  }

  // Tries the reductions whose results the loop reads, from the latest. One that may fail keeps its own name.
  bool join_rows(const Step& step, const Task& task) {
    if (step.may_fail) return false;
    std::set<int64_t, std::greater<>> writers;
    for (const BufferId buffer : task.use.reads) writers.insert(order_.last_writer(buffer));
    for (int64_t place : writers) {
      if (place < std::max<int64_t>(order_.end() - kFurthestMove, 0)) break;
      std::optional<Rows>& rows = order_[place].rows;
      const bool must_wait = order_.last_before(task.use) > place;
      if (!rows || order_[place].task.constant != task.constant || (must_wait && !order_.can_move_to_end(place)) ||
          !rows->add(new_code(), step.loop.value())) {
        continue;
      }
      const bool can_donate = task.donation && rows->can_donate(*task.donation);
      if (must_wait) place = order_.move_to_end(place);
      PendingTask& joined = order_[place];
      joined.absorb(task);
      if (can_donate && !joined.task.donation && !joined.route) joined.task.donation = task.donation;
      order_.note_use(place);
      if (joined.route) {
        StepCode alone = new_code();
        add_loop(alone, step.loop.value());
        add_without_library(joined, alone);
      }
      cover(Optimisation::Rows);
      return true;
    }
    return false;
  }

  // The kernel that joins a reduction's parts is small, so it becomes a task of its own, which a batch can take.
  void write_rows(PendingTask pending, std::vector<PendingTask>& tasks) {
    StepCode code = new_code();
    if (pending.rows) add_rows(code, *pending.rows, pending.sums);
    const bool splits = code.launches.size() == 2 && !pending.route && !pending.task.constant;
    pending.take(code);
    std::optional<PendingTask> join =
        splits ? std::optional(split_last_launch(pending, code.scratch_buffers)) : std::nullopt;
    tasks.push_back(std::move(pending));
    if (join) tasks.push_back(std::move(*join));
  }

  // Only that launch and the one before use `partials`.
  static PendingTask split_last_launch(PendingTask& whole, const std::vector<BufferId>& partials) {
    const Task& task = whole.task;
    PendingTask last{.task = {.constant = task.constant,
                              .origin = task.origin,
                              .description = task.description,
                              .graph_nodes = task.graph_nodes},
                     .launches = {std::move(whole.launches.back())},
                     .kernel_names = {std::move(whole.kernel_names.back())}};
    whole.launches.pop_back();
    whole.kernel_names.pop_back();
    const auto has = [](const std::vector<BufferId>& all, BufferId one) { return std::ranges::count(all, one) > 0; };
    const auto is_used_before = [&](BufferId id) {
      return std::ranges::any_of(whole.launches, [&](const Launch& launch) { return has(launch.parameters, id); });
    };
    for (const Word& word : last.launches[0].words) {
      const auto* number = std::get_if<word::Number>(&word);
      for (const BufferId id : number != nullptr ? number->value.inputs() : std::vector<BufferId>{})
        last.task.use.read(id);
    }
    for (const BufferId id : last.launches[0].parameters) {
      if (has(partials, id) || has(task.use.reads, id)) last.task.use.read(id);
      if (!has(partials, id) && has(task.use.writes, id)) last.task.use.write(id);
      if (is_used_before(id)) continue;
      std::erase(whole.task.use.reads, id);
      std::erase(whole.task.use.writes, id);
    }
    if (task.donation && has(last.task.use.reads, task.donation->from)) whole.task.donation.reset();
    return last;
  }

  const TaskSettings& settings_;
  Lowering& lowering_;
  TaskOrder order_;
};

}  // namespace

std::vector<PendingTask> make_tasks(std::span<Step> steps, const TaskSettings& settings, Lowering& lowering) {
  TaskMaker maker(settings, lowering);
  for (; !steps.empty(); steps = steps.subspan(1)) {
    const Step& step = steps[0];
    if (step.loop && step.loop->stores.empty()) continue;
    naming_errors(step.origin, [&] { maker.add(step, steps.subspan(1)); });
  }
  return std::move(maker).finish();
}

}  // namespace weft::gpu
