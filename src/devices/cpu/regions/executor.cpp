#include "devices/cpu/regions/executor.h"

#include <algorithm>
#include <cstring>

#include "core/element.h"
#include "devices/cpu/regions/tiles.h"

namespace weft::cpu {
namespace {

struct CompiledRegion {
  // An operand that a loop goes through in the order in which it runs.
  struct Streamed {
    size_t stage;
    Stream stream;
  };

  TileWalker walker;
  std::vector<CompiledStep> stages{};
  std::vector<int64_t> window_bytes{};  // the most of each local buffer
  std::vector<Streamed> streamed{};
  int64_t kernels = 0;
};

void add_to(void* sum, const void* terms, DType dtype, Range range) {
  visit_compute_type(dtype, [&]<class T>(T) {
    for (int64_t i = range.begin; i < range.end; ++i) static_cast<T*>(sum)[i] += static_cast<const T*>(terms)[i];
  });
}

// Whether each slice of a loop has outputs of its own in the loop's reductions.
bool reduces_by_slice(const LoopProgram& program, int64_t slices) {
  if (program.accumulator_stream < 0) return false;
  const Dims& sizes = program.space.loop.sizes;
  const Dims& strides = program.streams[program.accumulator_stream].place.strides;
  int64_t kept = 1;
  for (size_t d = 0; d < sizes.size() && (strides[d] != 0 || sizes[d] == 1); ++d) kept *= sizes[d];
  return kept % slices == 0;
}

class RegionRun {
 public:
  RegionRun(const CompiledRegion& region, const Frame& frame)
      : region_(region), tiling_(region.walker.tiling()), frame_(frame), stages_(region.stages.size()) {
    for (size_t i = 0; i < stages_.size(); ++i) {
      const CompiledStep& step = region.stages[i];
      Stage& stage = stages_[i];
      stage.stores_by_slice = step.loop && reduces_by_slice(*step.loop, tiling_.slices);
      if (const LoopProgram* const program = step.program()) {
        stage.loop.emplace(*program, std::max(tiling_.tasks, kMostPartsPerThread * tiling_.threads_per_task),
                           frame.threads.count(), stage.stores_by_slice);
      }
      if (is_any_of<prim::ConvWeightGrad>(step.call.primitive)) stage.gradients.resize(tiling_.tasks);
    }
  }

  void run() {
    frame_.threads.run(tiling_.tasks, [&](int task) { run_task(task); });
    for (size_t i = 0; i < stages_.size(); ++i) {
      Stage& stage = stages_[i];
      if (stage.loop && !stage.stores_by_slice) stage.loop->finish(frame_);
      if (!stage.gradients.empty()) add_gradients(stage.gradients, region_.stages[i].call.outputs[0]);
    }
  }

 private:
  struct Stage {
    std::optional<LoopRun> loop;  // its own, or its epilogue
    bool stores_by_slice = false;
    std::vector<Storage> gradients;  // each task's sum
  };

  struct Window {
    Storage memory;
    Range bytes{};

    // Keeps what the two have in common. Stages address the whole buffer, so this gives where that would begin.
    void* slide_to(Range next) {
      char* const first = static_cast<char*>(memory.get());
      if (next.begin > bytes.begin && next.begin < bytes.end) {
        std::memmove(first, first + (next.begin - bytes.begin), std::min(bytes.end, next.end) - next.begin);
      }
      bytes = next;
      return first - next.begin;
    }
  };

  void run_task(int task) {
    std::vector<void*> addresses(frame_.buffers.begin(), frame_.buffers.end());
    Frame frame{addresses, tiling_.threads_per_task > 1 ? frame_.threads : calling_thread(), frame_.seed};
    std::vector<Window> windows;
    windows.reserve(region_.window_bytes.size());
    for (const int64_t bytes : region_.window_bytes) windows.push_back({allocate_scratch(bytes)});

    region_.walker.for_each_tile(task, [&](const Tile& tile, const Tile* next) {
      ++frame.version;
      for (size_t i = 0; i < windows.size(); ++i) {
        const TileWalker::Local& local = region_.walker.locals()[i];
        addresses[local.buffer] = windows[i].slide_to(region_.walker.window(local, tile));
      }
      int64_t kernel = 0;
      for (size_t i = 0; i < stages_.size(); ++i) {
        if (tile.pieces[i].elements.size() == 0) continue;
        if (region_.stages[i].loop) {
          run_loop_piece(i, task, tile, frame);
        } else {
          run_kernel_piece(i, task, tile, frame, addresses, to_prefetch(next, kernel++));
        }
      }
    });
    for (Stage& stage : stages_) {
      if (stage.loop) stage.loop->retire(task);
    }
  }

  void run_loop_piece(size_t index, int task, const Tile& tile, const Frame& frame) {
    Stage& stage = stages_[index];
    LoopRun& loop = stage.loop.value();
    loop.run_elements(task, frame, tile.pieces[index].elements);
    if (!stage.stores_by_slice) return;
    const int64_t each = region_.stages[index].loop->accumulator_count / tiling_.slices;
    loop.store_reductions(task, frame, {tile.slices.begin * each, tile.slices.end * each});
  }

  void run_kernel_piece(size_t index, int task, const Tile& tile, const Frame& frame, std::vector<void*>& addresses,
                        const PrefetchRanges& later) {
    const CompiledStep& step = region_.stages[index];
    const Piece& piece = tile.pieces[index];
    Stage& stage = stages_[index];
    std::array<int64_t, 3> offsets{};
    for (size_t i = 0; i < step.call.inputs.size() + step.call.outputs.size(); ++i) {
      const Role role = role_of(step.call, i);
      if (role == Role::Weight) continue;
      const Operand& image = step.operand(i);
      offsets.at(i) = axis_offset(image.access.axes[0], tile.slices.begin * (extent(image, 0) / tiling_.slices)) +
                      axis_offset(image.access.axes[kHeightAxis], piece.rows.of(role).begin);
    }
    const auto launch = [&](Sink* sink) { step.launch(piece.rows.shape(), frame, sink, offsets, later); };
    if (stage.loop) {
      EpilogueSink sink(*step.epilogue, *stage.loop, frame, piece.elements.begin / step.program()->space.columns, task);
      return launch(&sink);
    }
    if (stage.gradients.empty()) return launch(nullptr);
    const Operand& gradient = step.call.outputs[0];
    const Storage terms = allocate_scratch(bytes_of(gradient));
    addresses[gradient.buffer] = terms.get();
    launch(nullptr);
    if (Storage& sum = stage.gradients[task]; sum) {
      add_to(sum.get(), terms.get(), gradient.dtype, {0, element_count(gradient.access.sizes())});
    } else {
      sum = terms;
    }
  }

  // One kernel's share of what the loops read for the next tile.
  PrefetchRanges to_prefetch(const Tile* next, int64_t kernel) const {
    PrefetchRanges ranges;
    for (size_t i = 0; next != nullptr && i < std::min(region_.streamed.size(), ranges.size()); ++i) {
      const auto& [stage, stream] = region_.streamed[i];
      const Range elements = next->pieces[stage].elements;
      const PrefetchRange whole{frame_.address(stream.place.buffer, stream.place.offset + elements.begin, stream.dtype),
                                1, elements.size() * size_of(stream.dtype)};
      ranges[i] = whole.share(region_.kernels, kernel);
    }
    return ranges;
  }

  void add_gradients(std::vector<Storage>& sums, const Operand& gradient) const {
    std::erase(sums, nullptr);
    const int64_t count = element_count(gradient.access.sizes());
    const int64_t size = size_of(gradient.dtype);
    const int parts = parts_for(static_cast<double>(count * std::ssize(sums)), frame_.threads.count());
    char* const total = static_cast<char*>(frame_.buffers[gradient.buffer]);
    frame_.threads.run(parts, [&](int part) {
      const Range mine = share(count, parts, part, kAlignment);
      std::memcpy(total + mine.begin * size, static_cast<char*>(sums[0].get()) + mine.begin * size, mine.size() * size);
      for (const Storage& sum : std::span(sums).subspan(1)) add_to(total, sum.get(), gradient.dtype, mine);
    });
  }

  const CompiledRegion& region_;
  const Tiling& tiling_;
  const Frame& frame_;
  std::vector<Stage> stages_;
};

void find_streamed(CompiledRegion& region, size_t stage) {
  const LoopProgram& program = *region.stages[stage].loop;
  const Place& order = program.space.loop.stores[0].place;
  for (const Stream& stream : program.streams) {
    if (stream.place.strides == order.strides && loads_from(program.space.loop, stream.place.buffer) &&
        stream.place.buffer != kNoBuffer) {
      region.streamed.push_back({stage, stream});
    }
  }
}

}  // namespace

Task compile_region(const Schedule& schedule, const Region& region, StepCompiler& compiler) {
  const Tiling& tiling = region.tiling;
  CompiledRegion compiled{TileWalker(schedule, region)};
  const TileWalker& walker = compiled.walker;
  compiled.window_bytes.resize(walker.locals().size());
  std::vector<StepCompiler::Launches> launches(region.steps.size());
  walker.for_each_shape([&](const Tile& tile) {
    for (size_t i = 0; i < walker.locals().size(); ++i) {
      compiled.window_bytes[i] = std::max(compiled.window_bytes[i], walker.window(walker.locals()[i], tile).size());
    }
    for (size_t i = 0; i < launches.size(); ++i) {
      const std::optional<KernelCall>& call = schedule.steps[region.steps[i]].call;
      const Piece& piece = tile.pieces[i];
      if (!call || piece.elements.size() == 0 || launches[i].contains(piece.rows.shape())) continue;
      launches[i].emplace(piece.rows.shape(), first_slice_of(*call, tiling.slices, piece.rows));
    }
  });

  const int64_t tiles = ceil_div(tiling.slices * tiling.height,
                                 std::min(tiling.tile, tiling.has_halos() ? tiling.height : tiling.slices));
  Task task{.origin = schedule.steps[region.steps.back()].origin, .description = text("region (", tiles, " tiles): ")};
  for (size_t i = 0; i < region.steps.size(); ++i) {
    const Step& step = schedule.steps[region.steps[i]];
    if (i > 0) task.description += "; ";
    if (step.donation) task.donation = step.donation;
    compiled.stages.push_back(compiler.compile(step, tiling.threads_per_task, task, launches[i]));
    compiled.kernels += step.call ? 1 : 0;
    // What a loop reads for whole images would not stay in the cache.
    if (!step.call && tiling.has_halos()) find_streamed(compiled, i);
  }
  for (const BufferId buffer : region.local_buffers) {
    std::erase(task.use.reads, buffer);
    std::erase(task.use.writes, buffer);
  }
  task.run = [compiled = std::move(compiled)](const Frame& frame) { RegionRun(compiled, frame).run(); };
  return task;
}

}  // namespace weft::cpu
