// Filters along one axis, on a block of lines at a time, and the sums of overlapping patches.
#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/sliding.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// A filter's taps, checked, with those of each output together.
template <class T>
struct TapList {
  TapList(const RoutineCall& call, int64_t length)
      : outputs(call.in[1].sizes()[0]),
        has_weights(call.in.size() > 2),
        ends(outputs),
        taps(element_count(call.in[1].sizes())) {
    const bool skips_zeros = call.option(2) != 0;
    for (int64_t o = 0, count = 0; o < outputs; ends[o++] = count) {
      for (int64_t t = 0; t < call.in[1].sizes()[1]; ++t) {
        taps[count] = {element_of<int64_t>(call.in[1], o, t), has_weights ? element_of<T>(call.in[2], o, t) : T{1}};
        check(taps[count].position >= 0 && taps[count].position < length, "a filter reads past its axis");
        count += skips_zeros && taps[count].weight == 0 ? 0 : 1;
      }
    }
  }

  struct Tap {
    int64_t position;
    T weight;
  };
  std::span<const Tap> of(int64_t output) const {
    return {taps.get() + (output > 0 ? ends[output - 1] : 0), taps.get() + ends[output]};
  }

  int64_t outputs;
  bool has_weights;
  Scratch<int64_t> ends;
  Scratch<Tap> taps;
};

// A row for each position along the lines.
template <class T>
struct LineBlock {
  T* data;
  int64_t pitch;

  T* row(int64_t position) const { return data + position * pitch; }
};

template <class T>
void filter_block(const TapList<T>& list, LineBlock<T> x, LineBlock<T> y, int64_t width) {
  for (int64_t o = 0; o < list.outputs; ++o) {
    const auto taps = list.of(o);
    T* const to = y.row(o);
    if constexpr (std::is_integral_v<T>) {
      std::copy_n(x.row(taps[0].position), width, to);
    } else {
      for_each_stretch<T>(width, [&](auto s) HWY_ATTR {
        auto sum = splat(-T{});
        for (const auto& [position, weight] : taps) sum = hn::MulAdd(s.of(x.row(position)), splat(weight), sum);
        s.put(sum, to);
      });
    }
  }
}

template <class T>
void filter_block_transposed(const TapList<T>& list, LineBlock<T> g, LineBlock<T> sums, int64_t length, int64_t width) {
  for (int64_t i = 0; i < length; ++i) std::fill_n(sums.row(i), width, T{});
  for (int64_t o = 0; o < list.outputs; ++o) {
    for (const auto& [position, weight] : list.of(o)) {
      if constexpr (std::is_floating_point_v<T>) add_scaled(g.row(o), weight, sums.row(position), width);
    }
  }
}

template <class T>
void resample_lines(const RoutineCall& call) {
  const int64_t axis = call.option(0);
  const bool is_transposed = call.option(1) != 0;
  const int64_t from_length = call.in[0].sizes()[axis];
  const int64_t to_length = call.out[0].sizes()[axis];
  const TapList<T> list(call, is_transposed ? to_length : from_length);
  const Lines lines({call.in.data(), call.out.data()}, axis);
  const int64_t room = lines.lie_side_by_side() ? cache_sizes().l2 / 2 : cache_sizes().l1 / 2;
  const int64_t width =
      lines.width_for(kLanes<T>, room / int64_t{sizeof(T)} / (from_length + to_length), call.threads.count());
  call.share_out(
      lines.tile_count(width), 2.0 * static_cast<double>(width * (from_length + to_length)), [&](Range tiles) HWY_ATTR {
        const Scratch<T> staged(width * (from_length + to_length));
        for (int64_t index = tiles.begin; index < tiles.end; ++index) {
          const Lines::Tile tile = lines.tile(index, width);
          const auto block_for = [&](const Lines::Bundle& lying, T* spare) {
            const bool is_in_place = lying.dtype == call.out[0].dtype && (lying.across == 1 || tile.width == 1);
            return is_in_place ? LineBlock<T>{static_cast<T*>(lying.data), lying.along}
                               : LineBlock<T>{spare, tile.width};
          };
          const LineBlock<T> x = block_for(tile.of[0], staged.get());
          const LineBlock<T> y = block_for(tile.of[1], staged.get() + width * from_length);
          if (x.data != tile.of[0].data) read_lines(tile.of[0], x.data, from_length, tile.width);
          is_transposed ? filter_block_transposed(list, x, y, to_length, tile.width)
                        : filter_block(list, x, y, tile.width);
          if (y.data != tile.of[1].data) write_lines(y.data, tile.of[1], to_length, tile.width);
        }
      });
}

template <class T>
void add_patches(const RoutineCall& call, int64_t plane, T* sums, T* patch) {
  using Sum = Wrapping<T>;
  const Tensor& x = call.in[0];
  const Tensor& y = call.out[0];
  const auto [height, width, rows, columns] = std::array{y.sizes()[2], y.sizes()[3], x.sizes()[4], x.sizes()[5]};
  const auto [row_step, step] = std::array{call.option(0), call.option(1)};
  std::fill_n(sums, height * width, T{});
  for (int64_t tap = 0, taps = x.sizes()[2] * x.sizes()[3]; tap < taps; ++tap) {
    const int64_t top = tap / x.sizes()[3] * call.option(4) - call.option(2);
    const int64_t left = tap % x.sizes()[3] * call.option(5) - call.option(3);
    const Range down = steps_inside(top, row_step, height);
    const Range across = steps_inside(left, step, width);
    read_block(batch_entry(x, 4, plane * taps + tap), x.dtype, {x.strides()[4], x.strides()[5]}, patch, columns, rows,
               columns);
    for (int64_t r = down.begin; r < std::min(down.end, rows); ++r) {
      const int64_t first = (top + r * row_step) * width + left;
      const int64_t end = std::min(across.end, columns);
      WEFT_INDEPENDENT
      for (int64_t c = across.begin; c < end; ++c) {
        sums[first + c * step] =
            static_cast<T>(static_cast<Sum>(sums[first + c * step]) + static_cast<Sum>(patch[r * columns + c]));
      }
    }
  }
  write_block(sums, width, batch_entry(y, 2, plane), y.dtype, {y.strides()[2], y.strides()[3]}, height, width);
}

}  // namespace

void run_resample(const RoutineCall& call) {
  visit_compute_type(call.in[0].dtype, [&]<class T>(T) { resample_lines<T>(call); });
}

void run_overlap_add(const RoutineCall& call) {
  const Dims& sizes = call.in[0].sizes();
  const int64_t planes = sizes[0] * sizes[1];
  visit_compute_type(call.in[0].dtype, [&]<class T>(T) {
    call.share_out(planes, static_cast<double>(element_count(sizes)) / static_cast<double>(planes), [&](Range own) {
      const Scratch<T> sums(element_count(call.out[0].sizes()) / planes);
      const Scratch<T> patch(sizes[4] * sizes[5]);
      for (int64_t plane = own.begin; plane < own.end; ++plane) add_patches(call, plane, sums.get(), patch.get());
    });
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
