#include "runtime/verify_tasks.h"

#include <algorithm>

#include "passes/verify/invalid_plan.h"

namespace weft {

void verify_tasks(const Lowering& lowering, std::span<const Lifetimes> lifetimes) {
  enum class State : uint8_t { Absent, Taken, Written, Gone };
  const Buffers& buffers = lowering.buffers;
  std::vector<State> states(buffers.count());
  for (BufferId id = 0; id < buffers.count() && buffers[id].role == BufferRole::Input; ++id)
    states[id] = State::Written;

  const auto verify_task = [&](const Task& task, const Lifetimes& own) {
    for (const BufferId id : own.begin) {
      verify(states[id] == State::Absent, "takes buffer ", id, " a second time");
      states[id] = State::Taken;
    }
    for (const BufferId id : task.use.writes) {
      verify(states[id] == State::Taken || states[id] == State::Written, "writes buffer ", id, ", which is not held");
      states[id] = State::Written;
    }
    for (const BufferId id : task.use.reads) {
      verify(states[id] == State::Written, "reads buffer ", id,
             states[id] == State::Gone ? " after it is freed or donated" : ", which no task has written");
      verify(buffers[id].constant || !task.constant, "runs only once, but reads buffer ", id, ", which changes");
    }
    if (task.donation) {
      const auto [from, to] = *task.donation;
      verify(states[from] == State::Written && buffers[from].bytes >= buffers[to].bytes, "takes over buffer ", from,
             ", which is not held or is too small");
      states[from] = State::Gone;
    }
    for (const BufferId id : own.end) states[id] = State::Gone;
  };
  for (size_t i = 0; i < lowering.tasks.size(); ++i) {
    const Task& task = lowering.tasks[i];
    verify_at([&] { return text("task ", i, " (", task.description, ")"); }, [&] { verify_task(task, lifetimes[i]); });
  }
}

}  // namespace weft
