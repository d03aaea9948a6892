// What a device makes of a problem: tasks over buffers.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/threads.h"
#include "passes/buffers.h"

namespace weft {

struct Step;

// What differs from one run of a plan to the next.
struct Frame {
  std::span<void* const> buffers;
  const Threads& threads;
  uint64_t seed;
  int64_t version = 0;  // changes when a buffer moves or gets new contents within a task

  void* address(BufferId buffer, int64_t offset, DType dtype) const {
    return buffer == kNoBuffer ? nullptr : static_cast<char*>(buffers[buffer]) + offset * size_of(dtype);
  }
};

struct Task {
  std::function<void(const Frame&)> run;  // called from several threads at once
  BufferUse use;
  std::optional<Donation> donation;  // the runtime may ignore it
  bool constant = false;
  std::string origin;  // the op to name in an error
  std::string description;
  double flops = 0;
  double bytes_moved = 0;
  int64_t bytes_held = 0;          // about how much memory `run` keeps
  std::vector<int> graph_nodes{};  // whose work it does
  int layout_copies = 0;
  // If set, it does the work of `together` tasks from this one on, none of them constant, and names the op in its
  // errors. It needs all their buffers at once. The runtime may ignore it.
  std::function<void(const Frame&)> run_together{};
  size_t together = 1;
};

struct Lowering {
  Buffers buffers;
  std::vector<Task> tasks;
  int layout_copies = 0;

  // Adds `step` to what profiles, errors and counters say of `task`, which runs it.
  void account(const Step& step, Task& task);
};

}  // namespace weft
