// The forward sums of connectionist temporal classification, with vectors over the states.
#include <limits>

#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/kernels/simd/elementary.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void sum_paths(const RoutineCall& call, int64_t sequence) {
  constexpr T kNever = -std::numeric_limits<T>::infinity();
  const Tensor& emissions = call.in[0];
  const int64_t states = emissions.sizes()[2];
  // Rows have two impossible states in front, so that moving on is a shift.
  const int64_t pitch = round_up(states, kLanes<T>) + 2;
  const Scratch<T> rows(5 * pitch);
  std::fill_n(rows.get(), 5 * pitch, kNever);
  T* before = rows.get() + 2;
  T* after = before + pitch;
  T* const may_skip = after + pitch;
  T* const starts = may_skip + pitch;
  T* const emitted = starts + pitch;
  for (int64_t s = 0; s < states; ++s) may_skip[s] = element_of<uint8_t>(call.in[1], sequence, s);
  for (int64_t t = 0; t < emissions.sizes()[0]; ++t, std::swap(before, after)) {
    const uint8_t* const marks = &element_of<uint8_t>(call.in[2], t, sequence);
    for (int64_t s = 0, step = call.in[2].strides()[2]; s < states; ++s) starts[s] = marks[s * step];
    read_block(&element_of<T>(emissions, t, sequence), emissions.dtype, {0, emissions.strides()[2]}, emitted, 0, 1,
               states);
    for (int64_t s = 0; s < states; s += kLanes<T>) {
      const auto zero = splat(T{});
      const auto stayed = load(before + s);
      const auto moved = load(before + s - 1);
      const auto skipped = hn::IfThenElse(hn::Gt(load(may_skip + s), zero), load(before + s - 2), splat(kNever));
      const auto top = maximum(maximum(stayed, moved), skipped);
      const auto shift = hn::IfThenZeroElse(hn::Eq(top, splat(kNever)), top);
      const auto sum = hn::Add(hn::Add(vector_exp(hn::Sub(stayed, shift)), vector_exp(hn::Sub(moved, shift))),
                               vector_exp(hn::Sub(skipped, shift)));
      store(hn::Add(hn::IfThenZeroElse(hn::Gt(load(starts + s), zero), hn::Add(vector_log(sum), shift)),
                    load(emitted + s)),
            after + s);
    }
    write_block(after, 0, &element_of<T>(call.out[0], t, sequence), emissions.dtype, {0, call.out[0].strides()[2]}, 1,
                states);
  }
}

}  // namespace

void run_path_sums(const RoutineCall& call) {
  const Dims& sizes = call.in[0].sizes();
  visit_float_type(call.in[0].dtype, [&]<class T>(T) {
    call.share_out(sizes[1], 32.0 * static_cast<double>(sizes[0] * sizes[2]), [&](Range own) {
      for (int64_t sequence = own.begin; sequence < own.end; ++sequence) sum_paths<T>(call, sequence);
    });
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
