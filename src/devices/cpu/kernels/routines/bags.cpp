// Sums of rows of a table.
#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct WeightedRow {
  const T* row;
  T weight;
};

// The sums of kVectors vectors of columns stay in registers.
template <int kVectors, class T>
HWY_INLINE void add_bag_columns(std::span<const WeightedRow<T>> rows, int64_t column, T* sums) {
  Vec<T> totals[kVectors];
  for (int v = 0; v < kVectors; ++v) totals[v] = load(sums + column + v * kLanes<T>);
  for (const auto& [row, weight] : rows) {
    for (int v = 0; v < kVectors; ++v)
      totals[v] = hn::MulAdd(load(row + column + v * kLanes<T>), splat(weight), totals[v]);
  }
  for (int v = 0; v < kVectors; ++v) store(totals[v], sums + column + v * kLanes<T>);
}

template <class T>
void add_bag_rows(std::span<const WeightedRow<T>> rows, int64_t width, T* sums) {
  int64_t column = 0;
  for (; column + 4 * kLanes<T> <= width; column += 4 * kLanes<T>) add_bag_columns<4>(rows, column, sums);
  for (; column + kLanes<T> <= width; column += kLanes<T>) add_bag_columns<1>(rows, column, sums);
  if (column == width) return;
  for (const auto& [row, weight] : rows) add_scaled(row + column, weight, sums + column, width - column);
}

template <class T>
void sum_bags(const RoutineCall& call, Range bags) {
  constexpr int64_t kRowsAtOnce = 16;
  const Tensor& table = call.in[0];
  const auto [vocabulary, width, padding] = std::array{table.sizes()[0], table.sizes()[1], call.option(0)};
  const auto* const words = static_cast<const int64_t*>(call.in[1].data);
  const auto [word_step, row_bytes] = std::array{call.in[1].strides()[0], table.strides()[0] * size_of(table.dtype)};
  const bool is_weighted = call.in.size() > 3;
  const bool is_in_place = table.dtype == call.out[0].dtype && table.strides()[1] == 1;
  const Scratch<T> sums(width);
  const Scratch<T> staged(is_in_place ? 0 : kRowsAtOnce * width);
  std::array<WeightedRow<T>, kRowsAtOnce> rows{};
  for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
    std::fill_n(sums.get(), width, T{});
    for (int64_t i = element_of<int64_t>(call.in[2], bag), end = element_of<int64_t>(call.in[2], bag + 1); i < end;) {
      size_t listed = 0;
      for (; i < end && listed < rows.size(); ++i) {
        const int64_t word = words[i * word_step];
        if (word < 0 || word >= vocabulary) {
          fail(ErrorKind::Index, "index ", word, " is out of range for an axis of size ", vocabulary,
               ": expected 0 to ", vocabulary - 1);
        }
        if (word == padding) continue;
        const void* row = static_cast<const char*>(table.data) + word * row_bytes;
        prefetch_to_read(reinterpret_cast<uintptr_t>(row));
        if (!is_in_place) {
          read_block(row, table.dtype, {0, table.strides()[1]}, &staged[listed * width], 0, 1, width);
          row = &staged[listed * width];
        }
        rows[listed++] = {static_cast<const T*>(row), is_weighted ? element_of<T>(call.in[3], i) : T{1}};
      }
      add_bag_rows<T>({rows.data(), listed}, width, sums.get());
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
