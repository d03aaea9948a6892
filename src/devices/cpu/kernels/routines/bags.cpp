// Sums of rows of a table.
#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void sum_bags(const RoutineCall& call, Range bags) {
  constexpr int64_t kWordsAhead = 8;
  const Tensor& table = call.in[0];
  const Tensor& words = call.in[1];
  const auto [vocabulary, width, padding] = std::array{table.sizes()[0], table.sizes()[1], call.option(0)};
  const int64_t count = words.sizes()[0];
  const bool is_in_place = table.dtype == call.out[0].dtype && table.strides()[1] == 1;
  const int64_t fetched_bytes =
      table.strides()[1] == 1 ? std::min<int64_t>(width * size_of(table.dtype), 8 * kCacheLine) : 0;
  const auto row_of = [&](int64_t word) {
    return address_of(table, std::clamp<int64_t>(word, 0, vocabulary - 1) * table.strides()[0]);
  };
  const Scratch<T> sums(width);
  const Scratch<T> staged(width);
  for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
    std::fill_n(sums.get(), width, T{});
    for (int64_t i = element_of<int64_t>(call.in[2], bag), end = element_of<int64_t>(call.in[2], bag + 1); i < end;
         ++i) {
      const auto later =
          reinterpret_cast<uintptr_t>(row_of(element_of<int64_t>(words, std::min(i + kWordsAhead, count - 1))));
      for (int64_t byte = 0; byte < fetched_bytes; byte += kCacheLine) prefetch_to_read(later + byte);
      const int64_t word = element_of<int64_t>(words, i);
      if (word < 0 || word >= vocabulary) {
        fail(ErrorKind::Index, "index ", word, " is out of range for an axis of size ", vocabulary, ": expected 0 to ",
             vocabulary - 1);
      }
      if (word == padding) continue;
      if (!is_in_place) read_block(row_of(word), table.dtype, {0, table.strides()[1]}, staged.get(), 0, 1, width);
      add_scaled(is_in_place ? static_cast<const T*>(row_of(word)) : staged.get(),
                 call.in.size() > 3 ? element_of<T>(call.in[3], i) : T{1}, sums.get(), width);
    }
    write_block(sums.get(), 0, batch_entry(call.out[0], 1, bag), call.out[0].dtype, {0, call.out[0].strides()[1]}, 1,
                width);
  }
}

}  // namespace

void run_sum_bags(const RoutineCall& call) {
  const int64_t bags = call.out[0].sizes()[0];
  const double work = static_cast<double>(call.in[1].sizes()[0]) * static_cast<double>(16 + call.in[0].sizes()[1]);
  visit_float_type(call.in[0].dtype, [&]<class T>(T) {
    call.share_out(bags, work / static_cast<double>(bags), [&](Range own) { sum_bags<T>(call, own); });
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
