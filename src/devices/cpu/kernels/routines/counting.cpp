// Searching sorted tables, listing what is true, and counting into bins.
#include <array>
#include <numeric>

#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// Several searches go on at once, without branches, so that their loads overlap.
template <class T, bool kIsRight>
void search_stretch(const Lines::Tile& tile, int64_t line, int64_t length, Range range) {
  constexpr int64_t kAtOnce = 8;
  const auto [values, table, found, unused] = tile.of;
  const T* const entries = static_cast<const T*>(table.data) + line * table.across;
  for (int64_t first = range.begin; first < range.end; first += kAtOnce) {
    std::array<T, kAtOnce> sought{};
    std::array<int64_t, kAtOnce> low{};
    std::array<int64_t, kAtOnce> left{};
    const int64_t count = std::min(kAtOnce, range.end - first);
    for (int64_t j = 0; j < count; ++j)
      sought[j] = static_cast<const T*>(values.data)[line * values.across + (first + j) * values.along];
    left.fill(length);
    for (int64_t most = length; most > 0; most >>= 1) {
      for (int64_t j = 0; j < kAtOnce; ++j) {
        const T entry = entries[std::min(low[j] + (left[j] >> 1), length - 1) * table.along];
        const int64_t goes_up = int64_t{!(kIsRight ? entry > sought[j] : entry >= sought[j])} & int64_t{left[j] > 0};
        low[j] += -goes_up & ((left[j] >> 1) + 1);
        left[j] = (left[j] - goes_up) >> 1;
      }
    }
    for (int64_t j = 0; j < count; ++j)
      static_cast<int64_t*>(found.data)[line * found.across + (first + j) * found.along] = low[j];
  }
}

// Writes from place `next` on, and before `end`. Each position is written, and stays if it is true.
void list_true(const uint8_t* mask, int64_t step, Range range, int64_t* found, int64_t found_step, int64_t next,
               int64_t end) {
  for (int64_t i = range.begin; next < end; ++i) {
    found[next * found_step] = i;
    next += mask[i * step] != 0 ? 1 : 0;
  }
}

template <class T>
void tally_bins(const RoutineCall& call) {
  using Sum = Wrapping<T>;
  const int64_t count = call.in[0].sizes()[0];
  const int64_t length = call.out[0].sizes()[0];
  // Each part has bins of its own, which must be few beside its points.
  const auto parts = static_cast<int>(
      std::clamp<int64_t>(count / length / 4, 1, parts_for(4.0 * static_cast<double>(count), call.threads.count())));
  const int64_t pitch = round_up(length, kAlignment);
  const Scratch<Sum> all(parts * pitch);
  call.threads.run(parts, [&](int part) HWY_ATTR {
    Sum* const sums = all.get() + part * pitch;
    std::fill_n(sums, length, Sum{});
    const auto* const bins = static_cast<const uint64_t*>(call.in[0].data);
    const auto* const amounts = static_cast<const Sum*>(call.in[1].data);
    const auto [bin_step, amount_step] = std::array{call.in[0].strides()[0], call.in[1].strides()[0]};
    const auto [begin, end] = share(count, parts, part);
    const auto last = static_cast<uint64_t>(length - 1);
    for (int64_t i = begin; i < end; ++i) {
      if (const uint64_t bin = bins[i * bin_step]; bin <= last) sums[bin] += amounts[i * amount_step];
    }
  });
  for (int64_t bin = 0; bin < length; ++bin) {
    for (int part = 1; part < parts; ++part) all[bin] += all[part * pitch + bin];
    element_of<Sum>(call.out[0], bin) = all[bin];
  }
}

}  // namespace

void run_search(const RoutineCall& call) {
  const Lines lines({&call.in[1], call.in.data(), call.out.data()}, std::ssize(call.in[0].sizes()) - 1);
  const int64_t each = call.in[1].sizes().back();
  const auto search = visit_compute_type(call.in[0].dtype, [&]<class T>(T) {
    return call.option(0) != 0 ? search_stretch<T, true> : search_stretch<T, false>;
  });
  call.share_out(lines.count() * each, 32, [&](Range left) {
    while (left.size() > 0) {
      const Range stretch{left.begin % each, std::min(each, left.begin % each + left.size())};
      search(lines.tile(left.begin / each, 1), 0, call.in[0].sizes().back(), stretch);
      left.begin += stretch.size();
    }
  });
}

void run_compact(const RoutineCall& call) {
  const auto* const mask = static_cast<const uint8_t*>(call.in[0].data);
  const int64_t length = call.in[0].sizes()[0];
  const int64_t step = call.in[0].strides()[0];
  const int64_t room = call.out[0].sizes()[0];
  const int parts = parts_for(static_cast<double>(length), call.threads.count());
  Dims starts(parts + 1);
  call.threads.run(parts, [&](int part) HWY_ATTR {
    const auto [begin, end] = share(length, parts, part);
    int64_t count = 0;
    for (int64_t i = begin; i < end; ++i) count += mask[i * step] != 0 ? 1 : 0;
    starts[part + 1] = count;
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  call.threads.run(parts, [&](int part) {
    list_true(mask, step, share(length, parts, part), static_cast<int64_t*>(call.out[0].data), call.out[0].strides()[0],
              starts[part], std::min(starts[part + 1], room));
  });
  for (int64_t i = starts.back(); i < room; ++i) element_of<int64_t>(call.out[0], i) = -1;
}

void run_tally(const RoutineCall& call) {
  visit_compute_type(call.out[0].dtype, [&]<class T>(T) { tally_bins<T>(call); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
