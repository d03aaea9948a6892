// Running sums, products and extremes. As in PyTorch, floats accumulate in float64.
#include <array>
#include <cmath>

#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kWidestScan = 512;

template <class T>
using Running = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

template <class T, class Combine>
void scan_line(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t length, Running<T> total) {
  for (int64_t i = 0; i < length; ++i) {
    total = Combine()(total, static_cast<Running<T>>(from[i * from_step]));
    to[i * to_step] = static_cast<T>(total);
  }
}

template <class T, class Combine>
void scan_side_by_side(const Lines::Tile& tile, int64_t length, Running<T> start) {
  std::array<Running<T>, kWidestScan> totals;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const int64_t width = tile.width;
  std::fill_n(totals.begin(), width, start);
  const auto [from_step, to_step] = std::array{tile.of[0].across, tile.of[1].across};
  for (int64_t i = 0; i < length; ++i) {
    const T* const from = static_cast<const T*>(tile.of[0].data) + i * tile.of[0].along;
    T* const to = static_cast<T*>(tile.of[1].data) + i * tile.of[1].along;
    WEFT_INDEPENDENT
    for (int64_t j = 0; j < width; ++j) {
      totals[j] = Combine()(totals[j], static_cast<Running<T>>(from[j * from_step]));
      to[j * to_step] = static_cast<T>(totals[j]);
    }
  }
}

// Each thread first sums its stretch, which tells the later ones where they start.
template <class T>
void sum_long_line(const Lines::Tile& tile, int64_t length, Running<T> start, int parts, const Threads& threads) {
  const T* const from = static_cast<const T*>(tile.of[0].data);
  const int64_t step = tile.of[0].along;
  std::vector<Running<T>> starts(parts, start);
  threads.run(parts - 1, [&](int part) HWY_ATTR {
    const Range range = share(length, parts, part);
    std::array<Running<T>, 16> sums;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    sums.fill(start);
    int64_t i = range.begin;
    for (; i + std::ssize(sums) <= range.end; i += std::ssize(sums)) {
      for (int64_t j = 0; j < std::ssize(sums); ++j) sums[j] += static_cast<Running<T>>(from[(i + j) * step]);
    }
    for (; i < range.end; ++i) sums[0] += static_cast<Running<T>>(from[i * step]);
    for (const Running<T> sum : sums) starts[part + 1] += sum;
  });
  for (int part = 1; part < parts; ++part) starts[part] += starts[part - 1];
  threads.run(parts, [&](int part) HWY_ATTR {
    const Range range = share(length, parts, part);
    scan_line<T, std::plus<>>(from + range.begin * step, step,
                              static_cast<T*>(tile.of[1].data) + range.begin * tile.of[1].along, tile.of[1].along,
                              range.size(), starts[part]);
  });
}

template <class T, class Combine>
void scan_lines(const RoutineCall& call, int64_t axis, Running<T> start) {
  const Lines lines({call.in.data(), call.out.data()}, axis);
  const int64_t length = call.in[0].sizes()[axis];
  const int parts = parts_for(static_cast<double>(length), call.threads.count());
  if (std::is_same_v<Combine, std::plus<>> && lines.count() == 1 && parts > 1) {
    return sum_long_line<T>(lines.tile(0, 1), length, start, parts, call.threads);
  }
  const bool side_by_side = lines.lie_side_by_side();
  const int64_t width = lines.width_for(side_by_side ? kLanes<T> : 1, kWidestScan, call.threads.count());
  call.share_out(lines.tile_count(width), 4.0 * static_cast<double>(width * length), [&](Range tiles) HWY_ATTR {
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Lines::Tile tile = lines.tile(index, width);
      if (side_by_side) scan_side_by_side<T, Combine>(tile, length, start);
      for (int64_t j = 0; !side_by_side && j < tile.width; ++j) {
        scan_line<T, Combine>(static_cast<const T*>(tile.of[0].data) + j * tile.of[0].across, tile.of[0].along,
                              static_cast<T*>(tile.of[1].data) + j * tile.of[1].across, tile.of[1].along, length,
                              start);
      }
    }
  });
}

// Lines that lie side by side are taken a few steps at a time, so that each cache line is used whole.
template <class T, class Beats>
void extremes_of_tile(const Lines::Tile& tile, int64_t length, int64_t stretch) {
  const auto [x, values, positions, unused] = tile.of;
  std::array<int64_t, kWidestScan> winners;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::fill_n(winners.begin(), tile.width, 0);
  T spare_value{};
  int64_t spare_position = 0;
  const int64_t value_step = values.data != nullptr ? values.along : 0;
  const int64_t position_step = positions.data != nullptr ? positions.along : 0;
  for (int64_t first = 0; first < length; first += stretch) {
    for (int64_t j = 0; j < tile.width; ++j) {
      const T* const from = static_cast<const T*>(x.data) + j * x.across;
      T* const to = values.data != nullptr ? static_cast<T*>(values.data) + j * values.across : &spare_value;
      int64_t* const where =
          positions.data != nullptr ? static_cast<int64_t*>(positions.data) + j * positions.across : &spare_position;
      int64_t winner = winners[j];
      T best = from[winner * x.along];
      for (int64_t i = first, end = std::min(length, first + stretch); i < end; ++i) {
        if (const T value = from[i * x.along]; HWY_UNLIKELY(Beats()(value, best) || std::isnan(value))) {
          asm volatile("");  // a choice without a branch would make each step wait for the last
          best = value;
          winner = i;
        }
        to[i * value_step] = best;
        where[i * position_step] = winner;
      }
      winners[j] = winner;
    }
  }
}

}  // namespace

void run_scan(const RoutineCall& call) {
  const auto& scan = std::get<prim::Scan>(call.primitive);
  visit_compute_type(call.in[0].dtype, [&]<class T>(T) HWY_ATTR {
    // Adding to -0 changes nothing, not even a zero's sign.
    scan.kind == prim::Reduction::Sum ? scan_lines<T, std::plus<>>(call, scan.axis, -Running<T>{})
                                      : scan_lines<T, std::multiplies<>>(call, scan.axis, 1);
  });
}

void run_running_extreme(const RoutineCall& call) {
  const Lines lines({call.in.data(), call.out.data(), &call.out[1]}, call.option(0));
  const int64_t length = call.in[0].sizes()[call.option(0)];
  const int64_t width = lines.width_for(1, kWidestScan, call.threads.count());
  const auto run_tile = visit_compute_type(call.in[0].dtype, [&]<class T>(T) {
    return call.option(1) != 0 ? extremes_of_tile<T, std::greater_equal<>> : extremes_of_tile<T, std::less_equal<>>;
  });
  call.share_out(lines.tile_count(width), 8.0 * static_cast<double>(width * length), [&](Range tiles) {
    for (int64_t index = tiles.begin; index < tiles.end; ++index)
      run_tile(lines.tile(index, width), length, lines.lie_side_by_side() ? 4 : length);
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
