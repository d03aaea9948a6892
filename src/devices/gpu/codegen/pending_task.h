// Tasks while they can still be merged.
#pragma once

#include <optional>

#include "devices/gpu/codegen/generate.h"
#include "devices/gpu/kernels/rows.h"

namespace weft::gpu {

struct PendingTask {
  Task task;                     // whose description lacks its kernels
  std::vector<Launch> launches;  // beside a route, those after the library's call
  Names kernel_names;
  std::string refusal;  // of a library
  bool may_fail = false;

  std::optional<LibraryRoute> route;
  std::vector<Launch> without_library;

  // These come after the launches, and are not yet written.
  std::optional<Rows> rows;
  PartialSums sums;

  // Takes over the step's launches and scratch buffers.
  void take(StepCode& code);
  // Takes over the accounts of a task whose work it now does too.
  void absorb(const Task& other);
};

// Tasks in their order, with room for one to move as long as each buffer's reads and writes keep theirs.
class TaskOrder {
 public:
  // Gives its place. Places only rise, and one that a task has left is empty.
  int64_t append(PendingTask pending);
  PendingTask& operator[](int64_t place) { return places_[place].value(); }
  int64_t end() const { return std::ssize(places_); }

  // These give -1 if there is none. The second is the last task that work with this use has to follow.
  int64_t last_writer(BufferId buffer) const { return find(buffer).written; }
  int64_t last_before(const BufferUse& use) const;
  bool can_move_to_end(int64_t place) { return last_before((*this)[place].task.use) <= place; }
  int64_t move_to_end(int64_t place);
  // Call it when a task has taken on more.
  void note_use(int64_t place);

  // Drops the donations that the moves have undone.
  std::vector<PendingTask> finish() &&;

 private:
  struct Last {
    int64_t read = -1;
    int64_t written = -1;
  };

  Last find(BufferId buffer) const { return buffer < std::ssize(last_) ? last_[buffer] : Last{}; }

  std::vector<std::optional<PendingTask>> places_;
  std::vector<Last> last_;
};

}  // namespace weft::gpu
