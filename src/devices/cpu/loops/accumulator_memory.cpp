#include "devices/cpu/loops/accumulator_memory.h"

#include "core/element.h"
#include "core/memory.h"
#include "devices/cpu/loops/accumulators.h"

namespace weft::cpu {
namespace {

template <class T>
void write_reduction(const LoopProgram& program, const TileReduction& reduction, std::span<char* const> accumulators,
                     int64_t start, Range range, const Frame& frame) {
  const int64_t plane = program.accumulator_count;
  const auto of_part = [&](size_t part) { return reinterpret_cast<AccumulatorOf<T>*>(accumulators[part] + start); };
  AccumulatorOf<T>* const merged = of_part(0);
  const bool is_moments = reduction.kind == prim::Reduction::Moments;
  for (size_t part = 1; part < accumulators.size(); ++part) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (!is_moments) {
        merged[i] = combined(reduction.kind, merged[i], of_part(part)[i]);
      } else if constexpr (!std::is_integral_v<T>) {
        if (const Moments more = Moments::read(of_part(part) + i, plane); more.count > 0)
          more.add_to(merged + i, plane);
      }
    }
  }

  for (const Store& output : reduction.outputs) {
    Axis axis;
    const Dims& sizes = program.space.loop.sizes;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (output.place.strides[d] != 0) append_run(axis, {sizes[d], output.place.strides[d]});
    }
    T* const to = static_cast<T*>(frame.address(output.place.buffer, output.place.offset, reduction.dtype));
    for (int64_t i = range.begin; i < range.end; ++i) {
      AccumulatorOf<T> result = merged[i];
      if constexpr (!std::is_integral_v<T>) {
        if (is_moments) {
          const Moments moments = Moments::read(merged + i, plane);
          result = output.output == 0 ? moments.mean() : moments.squared_deviations();
        }
      }
      to[axis.size() == 1 ? i * axis[0].stride : axis_offset(axis, i)] = static_cast<T>(result);
    }
  }
}

}  // namespace

int64_t accumulator_bytes(const LoopProgram& program) {
  int64_t bytes = 0;
  for (const TileReduction& reduction : program.reductions) bytes += accumulator_bytes(program, reduction);
  return round_up(bytes, kAlignment);
}

void clear_accumulators(const LoopProgram& program, char* accumulators) {
  for (const TileReduction& reduction : program.reductions) {
    const int64_t bytes = accumulator_bytes(program, reduction);
    visit_compute_type(reduction.dtype, [&]<class T>(T) {
      std::fill_n(reinterpret_cast<AccumulatorOf<T>*>(accumulators), bytes / 8,
                  identity_of<AccumulatorOf<T>>(reduction.kind));
    });
    accumulators += bytes;
  }
}

void store_accumulators(const LoopProgram& program, std::span<char* const> accumulators, Range range,
                        const Frame& frame) {
  int64_t start = 0;
  for (const TileReduction& reduction : program.reductions) {
    visit_compute_type(reduction.dtype,
                       [&]<class T>(T) { write_reduction<T>(program, reduction, accumulators, start, range, frame); });
    start += accumulator_bytes(program, reduction);
  }
}

}  // namespace weft::cpu
