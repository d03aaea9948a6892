#include "devices/cpu/epilogue.h"

#include "passes/coverage.h"

namespace weft::cpu {

Epilogue::Epilogue(TileSpace space, DType lane, Finishing finishing, const TileFunctions& functions, bool joins_chains)
    : lane_(lane),
      finish_(FinishPlan::take_from(space, finishing)),
      home_(take_home(space, lane)),
      program_(std::move(space), home_.buffer, functions, joins_chains) {
  if (finish_) cover(Optimisation::PostOps);
}

std::string Epilogue::description() const {
  if (!finish_) return program_.description;
  return finish_->description() + (program_.description.empty() ? "" : ", ") + program_.description;
}

Epilogue::Home Epilogue::take_home(TileSpace& space, DType lane) {
  Loop& loop = space.loop;
  Home home;
  for (auto store = loop.stores.begin(); store != loop.stores.end(); ++store) {
    const std::optional<int64_t> apart = space.stride_of_rows(store->place);
    if (!apart) continue;
    const int64_t stride = space.rows == 1 ? space.columns : *apart;
    if (store->reduction || loop.body[store->value].dtype != lane || stride < space.columns ||
        loads_from(loop, store->place.buffer))
      continue;
    home = {store->place.buffer, store->place.offset, stride,
            loop.body[store->value].kind == Instruction::Kind::Result};
    if (home.holds_result) {
      loop.stores.erase(store);
      break;
    }
  }
  return home;
}

EpilogueSink::EpilogueSink(EpilogueRun& run, int64_t first_row, int first_part)
    : epilogue_(run.epilogue_), run_(run.run_), first_row_(first_row), first_part_(first_part) {
  home_stride = epilogue_.home_.stride;
  home = run.frame_.address(epilogue_.home_.buffer, epilogue_.home_.offset + first_row_ * home_stride, epilogue_.lane_);
  if (epilogue_.finish_) finish = epilogue_.finish_->in(run.frame_).from(first_row_, 0);
}

void EpilogueSink::accept(int part, void* block, int64_t row_stride, Range rows, Range columns) {
  const TileProgram& program = epilogue_.program_;
  if (epilogue_.home_.holds_result) {
    void* const place =
        static_cast<char*>(home) + (rows.begin * home_stride + columns.begin) * size_of(epilogue_.lane_);
    if (block != place) {
      program.functions->write(block, row_stride, place, epilogue_.lane_, home_stride, 1,
                               {rows.size(), columns.size()});
    }
  }
  if (!program.ops.empty()) run_.run_block(first_part_ + part, in_whole(rows), columns, block, row_stride);
}

Stretches EpilogueSink::foresee(Range rows, Range columns) const {
  return run_.foresee(in_whole(rows), columns, epilogue_.home_.buffer);
}

}  // namespace weft::cpu
