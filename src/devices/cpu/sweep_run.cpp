#include <deque>

#include "core/memory.h"
#include "devices/cpu/loops/run.h"
#include "devices/cpu/sweeps.h"

namespace weft::cpu {

void BoundSweep::run(const Frame& frame) const {
  const auto parts = static_cast<int>(std::min<int64_t>(frame.threads.count(), sweep.rows));
  std::deque<LoopRun> runs;
  for (size_t i = 0; i < loops.size(); ++i) runs.emplace_back(*loops[i], frame, parts, sweep.totals_by_row[i]);
  frame.threads.run(parts, [&](int part) {
    std::vector<void*> addresses(frame.buffers.begin(), frame.buffers.end());
    const Frame own{addresses, frame.threads, frame.seed};
    std::vector<Storage> rooms;
    rooms.reserve(sweep.carried.size());
    for (const auto& [buffer, row_bytes] : sweep.carried)
      rooms.push_back(allocate_scratch(sweep.block_rows * row_bytes));

    const Range mine = share(sweep.rows, parts, part);
    for (int64_t first = mine.begin; first < mine.end; first += sweep.block_rows) {
      const int64_t end = std::min(mine.end, first + sweep.block_rows);
      const auto block_of = [&](int64_t total) { return Range{total / sweep.rows * first, total / sweep.rows * end}; };
      // The loops address the whole tensor, so it is placed for this block to fall on the room.
      for (size_t i = 0; i < rooms.size(); ++i) {
        addresses[sweep.carried[i].buffer] = static_cast<char*>(rooms[i].get()) - first * sweep.carried[i].row_bytes;
      }
      for (size_t i = 0; i < loops.size(); ++i) {
        runs[i].move_to(part, own);
        runs[i].run_elements(part, block_of(loops[i]->space.rows * loops[i]->space.columns));
        if (sweep.totals_by_row[i]) runs[i].finish_accumulators(part, block_of(loops[i]->accumulator_count), own);
      }
    }
  });
  for (size_t i = 0; i < loops.size(); ++i) {
    if (!sweep.totals_by_row[i]) runs[i].finish();
  }
}

}  // namespace weft::cpu
