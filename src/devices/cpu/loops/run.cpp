#include "devices/cpu/loops/run.h"

#include <utility>

#include "core/memory.h"
#include "core/random.h"
#include "devices/cpu/loops/accumulator_memory.h"

namespace weft::cpu {

// What a thread knows about an op's value.
struct ValueState {
  const void* at;
  const void* source;  // that a repeated read last came from
  TileShape shape;
};

struct StreamState {
  char* base;
  int64_t offset;  // of the segment, in elements
};

// The start of a part's memory. The states, the slots and the running columns follow.
struct alignas(kAlignment) PartHeader {
  int64_t frame_version = -1;
  // The accumulators that the running columns belong to.
  int64_t running_offset = 0;
  TileShape running{};
};

namespace {

using Kind = TileOp::Kind;

// Threads cut a row at its multiples.
constexpr int64_t kShareQuantum = 32;

double operations_in(const LoopProgram& program, int64_t elements) {
  const size_t passes = program.ops.size() + program.stores.size() + 2 * program.reductions.size();
  return static_cast<double>(elements) * static_cast<double>(passes);
}

int64_t running_floats(const LoopProgram& program) { return kRunningPlanes * program.running_plane; }

int64_t state_bytes(const LoopProgram& program) {
  const size_t bytes =
      sizeof(PartHeader) + program.ops.size() * sizeof(ValueState) + program.streams.size() * sizeof(StreamState);
  return round_up(static_cast<int64_t>(bytes), kAlignment);
}

}  // namespace

class LoopRun::Worker {
 public:
  Worker(const LoopProgram& program, const Part& part)
      : program_(program),
        functions_(*program.functions),
        accumulators_(part.accumulators),
        header_(*static_cast<PartHeader*>(part.scratch.get())),
        values_(reinterpret_cast<ValueState*>(&header_ + 1)),
        streams_(reinterpret_cast<StreamState*>(values_ + program.ops.size())),
        slots_(static_cast<char*>(part.scratch.get()) + state_bytes(program)),
        running_(reinterpret_cast<float*>(slots_ + program.slot_count * program.slot_bytes)) {}

  void start() {
    for (size_t i = 0; i < program_.ops.size(); ++i) {
      const TileOp& op = program_.ops[i];
      values_[i] = {op.slot < 0 ? static_cast<const void*>(&op.bits) : slot(op), nullptr, {}};
      if (op.kind == Kind::Fill) functions_.read(&op.bits, op.dtype, 0, 0, slot(op), {1, program_.slot_size});
    }
  }

  void bind(const Frame& frame) {
    seed_ = frame.seed;
    if (std::exchange(header_.frame_version, frame.version) == frame.version) return;
    for (size_t s = 0; s < program_.streams.size(); ++s) {
      streams_[s].base = static_cast<char*>(frame.address(program_.streams[s].place.buffer, 0, DType::U8));
    }
    for (size_t i = 0; i < program_.ops.size(); ++i) values_[i].source = nullptr;
  }

  // A segment lies within the last row axis and the last column axis, so each operand has two strides over it.
  void run_segment(int64_t row, int64_t column, TileShape segment, const char* result, int64_t result_stride) {
    locate(row, column);
    result_ = result;
    result_stride_ = result_stride;
    const TileShape tile = program_.tile_shape(segment, result_stride);
    if (program_.running_plane > 0) {
      const int64_t offset = streams_[program_.accumulator_stream].offset;
      if (offset != header_.running_offset || segment.columns != header_.running.columns) flush_running();
      header_.running_offset = offset;
      header_.running.columns = segment.columns;
    }
    for (row_ = 0; row_ < segment.rows; row_ += tile.rows) {
      const int64_t rows = std::min(tile.rows, segment.rows - row_);
      if (header_.running.rows + rows > kMostRowsToReduce) flush_running();
      for (column_ = 0; column_ < segment.columns; column_ += tile.columns) {
        run_tile({rows, std::min(tile.columns, segment.columns - column_)});
      }
      if (program_.running_plane > 0) header_.running.rows += rows;
    }
  }

  void flush_running() {
    if (header_.running.rows == 0) return;
    for_each_reduction(
        header_.running_offset, 0,
        [&](const TileReduction& reduction, const Accumulators& accumulators, const RunningColumns& running) {
          if (reduction.by_columns.flush != nullptr)
            reduction.by_columns.flush(running, header_.running.columns, accumulators);
        });
    header_.running.rows = 0;
  }

 private:
  char* slot(const TileOp& op) const { return slots_ + op.slot * program_.slot_bytes; }

  void locate(int64_t row, int64_t column) {
    const std::vector<Stream>& streams = program_.streams;
    const Dims& sizes = program_.space.loop.sizes;
    for (size_t s = 0; s < streams.size(); ++s) streams_[s].offset = streams[s].place.offset;
    for (size_t d = sizes.size(); d-- > 0;) {
      int64_t& rest = d < program_.space.row_axes ? row : column;
      if (rest == 0) continue;
      const int64_t index = rest % sizes[d];
      rest /= sizes[d];
      for (size_t s = 0; s < streams.size(); ++s) streams_[s].offset += index * streams[s].place.strides[d];
    }
  }

  int64_t offset(int s) const {
    const Stream& stream = program_.streams[s];
    return streams_[s].offset + row_ * stream.row + column_ * stream.column;
  }

  char* address(int s) const { return streams_[s].base + offset(s) * size_of(program_.streams[s].dtype); }

  const void* read(const TileOp& op, ValueState& value, TileShape shape) const {
    const Stream& stream = program_.streams[op.stream];
    const char* const from = address(op.stream);
    if (stream.is_flat(shape)) return from;
    if (op.kind == Kind::ReadRepeated) {
      if (value.source == from && value.shape.columns == shape.columns && value.shape.rows >= shape.rows)
        return slot(op);
      value.source = from;
      value.shape = shape;
    }
    functions_.read(from, stream.dtype, stream.row, stream.column, slot(op), shape);
    return slot(op);
  }

  const void* read_result(const TileOp& op, TileShape shape) const {
    const char* const from = result_ + (row_ * result_stride_ + column_) * size_of(op.dtype);
    if (shape.rows == 1 || result_stride_ == shape.columns) return from;
    functions_.read(from, op.dtype, result_stride_, 1, slot(op), shape);
    return slot(op);
  }

  // Indices and random numbers, along the longer side of the tile if it is a line.
  const void* generate(const TileOp& op, TileShape shape) const {
    const Stream& stream = program_.streams[op.stream];
    const int64_t step = shape.columns == 1 ? stream.row : stream.column;
    if (stream.row == shape.columns * step) shape = {1, shape.count()};
    const uint64_t key = op.kind == Kind::Random ? stream_key(seed_, op.bits) : 0;
    for (int64_t r = 0; r < shape.rows; ++r) {
      const int64_t first = offset(op.stream) + r * stream.row;
      if (op.kind == Kind::Random) {
        functions_.random(key, first, step, reinterpret_cast<float*>(slot(op)) + r * shape.columns, shape.columns);
      } else {
        functions_.indices(first, step, reinterpret_cast<int64_t*>(slot(op)) + r * shape.columns, shape.columns);
      }
    }
    return slot(op);
  }

  const void* call(const TileOp& op, TileShape shape) const {
    std::array<const void*, kMostChainInputs> args;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int a = 0; a < op.arg_count; ++a) args[a] = values_[op.args[a]].at;
    char* const out = op.stream >= 0 && program_.streams[op.stream].is_flat(shape) ? address(op.stream) : slot(op);
    op.function(out, args.data(), shape.count());
    return out;
  }

  template <class Visit>
  void for_each_reduction(int64_t accumulator_offset, int64_t column, const Visit& visit) const {
    const Stream& stream = program_.streams[program_.accumulator_stream];
    char* accumulators = accumulators_ + accumulator_offset * size_of(stream.dtype);
    float* running = running_ + (program_.running_plane > 0 ? column : 0);
    for (const TileReduction& reduction : program_.reductions) {
      visit(reduction, Accumulators{accumulators, stream.row, stream.column, program_.accumulator_count},
            RunningColumns{running, program_.running_plane, header_.running.rows});
      accumulators += accumulator_bytes(program_, reduction);
      running += running_floats(program_);
    }
  }

  void run_tile(TileShape shape) {
    ValueState* value = values_;
    for (const TileOp& op : program_.ops) {
      switch (op.kind) {
        case Kind::Single:
        case Kind::Fill:
          break;
        case Kind::ReadSingle:
          value->at = address(op.stream);
          break;
        case Kind::Read:
        case Kind::ReadRepeated:
          value->at = read(op, *value, shape);
          break;
        case Kind::Result:
          value->at = read_result(op, shape);
          break;
        case Kind::Index:
        case Kind::Random:
          value->at = generate(op, shape);
          break;
        case Kind::Call:
          value->at = call(op, shape);
          break;
      }
      ++value;
    }
    if (program_.accumulator_stream >= 0) {
      for_each_reduction(
          offset(program_.accumulator_stream), column_,
          [&](const TileReduction& reduction, const Accumulators& accumulators, const RunningColumns& running) {
            const void* const tile = values_[reduction.value].at;
            if (reduction.by_columns.add == nullptr) return reduction.reducer(tile, shape, accumulators);
            reduction.by_columns.add(static_cast<const float*>(tile), shape, running);
          });
    }
    for (const TileStore& store : program_.stores) {
      const Stream& stream = program_.streams[store.stream];
      const void* const tile = values_[store.value].at;
      char* const to = address(store.stream);
      if (tile != to) functions_.write(tile, shape.columns, to, stream.dtype, stream.row, stream.column, shape);
    }
  }

  const LoopProgram& program_;
  const LoopFunctions& functions_;
  uint64_t seed_ = 0;
  char* accumulators_;
  PartHeader& header_;
  ValueState* values_;
  StreamState* streams_;
  char* slots_;
  float* running_;
  const char* result_ = nullptr;
  int64_t result_stride_ = 0;
  int64_t row_ = 0;  // of the tile within its segment
  int64_t column_ = 0;
};

LoopRun::LoopRun(const LoopProgram& program, int parts, int threads, bool shares_accumulators)
    : program_(program),
      shares_accumulators_(shares_accumulators),
      parts_in_block_(shares_accumulators ? 1 : std::min(parts, threads)),
      block_(program.reductions.empty() ? nullptr : allocate(parts_in_block_ * accumulator_bytes(program))),
      parts_(parts) {
  if (shares_accumulators) clear_accumulators(program, static_cast<char*>(block_.get()));
}

LoopRun::Worker LoopRun::worker_of(int part, const Frame& frame) {
  Part& own = parts_[part];
  const bool is_new = !own.scratch;
  if (is_new) {
    if (shares_accumulators_) own.accumulators = static_cast<char*>(block_.get());
    if (block_ && own.accumulators == nullptr) {
      const int64_t bytes = accumulator_bytes(program_);
      if (part >= parts_in_block_) own.own_accumulators = allocate(bytes);
      own.accumulators = own.own_accumulators ? static_cast<char*>(own.own_accumulators.get())
                                              : static_cast<char*>(block_.get()) + part * bytes;
      clear_accumulators(program_, own.accumulators);
    }
    own.scratch = allocate_scratch(state_bytes(program_) + program_.slot_count * program_.slot_bytes +
                                   std::ssize(program_.reductions) * running_floats(program_) * int64_t{sizeof(float)});
    new (own.scratch.get()) PartHeader;
  }
  Worker worker(program_, own);
  if (is_new) worker.start();
  worker.bind(frame);
  return worker;
}

void LoopRun::run_block(int part, const Frame& frame, Range rows, Range columns, const void* result,
                        int64_t result_stride) {
  if (rows.size() <= 0 || columns.size() <= 0) return;
  Worker worker = worker_of(part, frame);
  const Dims& sizes = program_.space.loop.sizes;
  const auto rest_of_axis = [](int64_t at, Range range, int64_t size) {
    return std::min(range.end - at, size - at % size);
  };
  TileShape segment{};
  for (int64_t row = rows.begin; row < rows.end; row += segment.rows) {
    segment.rows = rest_of_axis(row, rows, sizes[program_.space.row_axes - 1]);
    for (int64_t column = columns.begin; column < columns.end; column += segment.columns) {
      segment.columns = rest_of_axis(column, columns, sizes.back());
      const int64_t skipped = result == nullptr ? 0 : (row - rows.begin) * result_stride + column - columns.begin;
      worker.run_segment(row, column, segment, static_cast<const char*>(result) + skipped * program_.result_bytes,
                         result_stride);
    }
  }
}

void LoopRun::run_elements(int first_part, const Frame& frame, Range elements) {
  const int64_t width = program_.space.columns;
  const int parts =
      shares_accumulators_ ? 1 : parts_for(operations_in(program_, elements.size()), frame.threads.count());
  frame.threads.run(parts, [&](int part) {
    const Range mine = share(elements.size(), parts, part, elements.size() / width >= parts ? width : kShareQuantum);
    for (int64_t at = elements.begin + mine.begin, end = elements.begin + mine.end; at < end;) {
      const int64_t rows = at % width == 0 ? std::max<int64_t>((end - at) / width, 1) : 1;
      const Range columns{at % width, std::min(width, at % width + end - at)};
      run_block(first_part + part, frame, {at / width, at / width + rows}, columns);
      at += rows * columns.size();
    }
  });
}

void LoopRun::store_reductions(int part, const Frame& frame, Range outputs) {
  worker_of(part, frame).flush_running();
  store_accumulators(program_, std::array{static_cast<char*>(block_.get())}, outputs, frame);
}

void LoopRun::retire(int part) {
  if (!parts_[part].scratch) return;
  Worker(program_, parts_[part]).flush_running();
  parts_[part].scratch.reset();
}

PrefetchRanges LoopRun::ranges_to_prefetch(const Frame& frame, Range rows, Range columns, BufferId known) const {
  PrefetchRanges ranges;
  auto next = ranges.begin();
  const Dims& sizes = program_.space.loop.sizes;
  for (const auto& [place, dtype, row_stride, column_stride] : program_.streams) {
    if (place.buffer == kNoBuffer || place.buffer == known || column_stride != 1 || row_stride == 0) continue;
    int64_t offset = place.offset;
    int64_t row = rows.begin;
    int64_t column = columns.begin;
    for (size_t d = sizes.size(); d-- > 0;) {
      int64_t& rest = d < program_.space.row_axes ? row : column;
      offset += rest % sizes[d] * place.strides[d];
      rest /= sizes[d];
    }
    const void* const first = frame.address(place.buffer, offset, dtype);
    // An output may be written over an input.
    if (std::ranges::count(ranges, first, &PrefetchRange::first) > 0) continue;
    const bool is_written = std::ranges::any_of(program_.stores, [&, buffer = place.buffer](const TileStore& store) {
      return program_.streams[store.stream].place.buffer == buffer;
    });
    *next = {first, rows.size(), std::min(columns.size(), sizes.back()) * size_of(dtype), row_stride * size_of(dtype),
             is_written};
    if (++next == ranges.end()) break;
  }
  return ranges;
}

void LoopRun::finish(const Frame& frame) {
  if (program_.reductions.empty()) return;
  std::vector<char*> accumulators;
  for (int part = 0; part < std::ssize(parts_); ++part) {
    retire(part);
    char* const own = parts_[part].accumulators;
    if (own != nullptr && (accumulators.empty() || !shares_accumulators_)) accumulators.push_back(own);
  }
  constexpr double kOperationsToMerge = 64;  // mostly to fetch it from another core
  const int64_t count = program_.accumulator_count;
  const int parts =
      parts_for(kOperationsToMerge * static_cast<double>(count * std::ssize(accumulators)), frame.threads.count());
  frame.threads.run(parts, [&](int part) {
    store_accumulators(program_, accumulators, share(count, parts, part, kAlignment / 8), frame);
  });
}

void run_loop(const LoopProgram& program, const Frame& frame) {
  const LoopSpace& space = program.space;
  const int parts = parts_for(operations_in(program, space.rows * space.columns), frame.threads.count(),
                              program.reductions.empty() ? kMostPartsPerThread : 1);
  const auto splits_evenly = [&](int64_t count) { return count % parts == 0 || count >= int64_t{8} * parts; };

  bool by_rows = splits_evenly(space.rows) || space.columns < 4 * kShareQuantum * parts;
  bool shares_accumulators = false;
  int64_t row_quantum = 1;
  if (program.accumulator_stream >= 0) {
    const Stream& accumulators = program.streams[program.accumulator_stream];
    const int64_t kept_rows =
        accumulators.column == 0 ? program.accumulator_count : program.accumulator_count / space.columns;
    const bool many_kept_columns =
        accumulators.column != 0 && space.columns >= std::max(space.rows, 4 * kShareQuantum * parts);
    shares_accumulators = splits_evenly(kept_rows) || many_kept_columns;
    if (shares_accumulators) by_rows = splits_evenly(kept_rows);
    if (shares_accumulators) row_quantum = space.rows / kept_rows;
  }

  LoopRun run(program, parts, parts, shares_accumulators);
  frame.threads.run(parts, [&](int part) {
    run.run_block(part, frame, by_rows ? share(space.rows, parts, part, row_quantum) : Range{0, space.rows},
                  by_rows ? Range{0, space.columns} : share(space.columns, parts, part, kShareQuantum));
    run.retire(part);
  });
  run.finish(frame);
}

}  // namespace weft::cpu
