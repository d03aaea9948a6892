#include "devices/cpu/epilogue.h"

namespace weft::cpu {

class Epilogue::LoopSink final : public Sink {
 public:
  LoopSink(const Epilogue& epilogue, const Frame& frame)
      : epilogue_(epilogue), run_(epilogue.program_, frame, frame.threads.count(), false) {
    home = frame.address(epilogue.home_.buffer, epilogue.home_.offset, epilogue.lane_);
    home_stride = epilogue.home_.stride;
  }

  void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) override {
    const TileProgram& program = epilogue_.program_;
    if (epilogue_.home_.holds_result) {
      void* const place =
          static_cast<char*>(home) + (rows.begin * home_stride + columns.begin) * size_of(epilogue_.lane_);
      if (block != place) {
        program.functions->write(block, row_stride, place, epilogue_.lane_, home_stride, 1,
                                 {rows.size(), columns.size()});
      }
    }
    if (!program.ops.empty()) run_.run_block(part, rows, columns, block, row_stride);
  }

  Stretches foresee(Range rows, Range columns) const override {
    return run_.foresee(rows, columns, epilogue_.home_.buffer);
  }

  void finish() { run_.finish(); }

 private:
  const Epilogue& epilogue_;
  TileRun run_;
};

Epilogue::Epilogue(TileSpace space, DType lane, const TileFunctions& functions)
    : lane_(lane), home_(take_home(space, lane)), program_(std::move(space), home_.buffer, functions) {}

Epilogue::Home Epilogue::take_home(TileSpace& space, DType lane) {
  Loop& loop = space.loop;
  Home home;
  for (auto store = loop.stores.begin(); store != loop.stores.end(); ++store) {
    Axis rows;
    Axis columns;
    for (size_t d = 0; d < loop.sizes.size(); ++d) {
      append_run(d < space.row_axes ? rows : columns, {loop.sizes[d], store->place.strides[d]});
    }
    const int64_t stride = rows.empty() ? space.columns : rows[0].stride;
    const bool row_major =
        rows.size() <= 1 && stride >= space.columns && (columns.empty() || columns == Axis{{space.columns, 1}});
    if (store->reduction || loop.body[store->value].dtype != lane || !row_major) continue;
    home = {store->place.buffer, store->place.offset, stride,
            loop.body[store->value].kind == Instruction::Kind::Result};
    if (home.holds_result) {
      loop.stores.erase(store);
      break;
    }
  }
  return home;
}

void Epilogue::run(const Kernel& kernel, Launch launch, const Frame& frame) const {
  LoopSink sink(*this, frame);
  launch.sink = &sink;
  kernel.run(launch);
  sink.finish();
}

}  // namespace weft::cpu
