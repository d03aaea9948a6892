// A tuned product for each group.
#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/matrix_product.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

void run_grouped_product(const RoutineCall& call) {
  const int64_t axis = call.option(0);
  const int64_t groups = call.in[2].sizes()[0];
  const int64_t length = axis == 1 ? call.in[0].sizes()[1] : call.out[0].sizes()[axis / 2];
  // One more group takes what is left over, and has no depth.
  const auto range_of = [&](int64_t group) {
    return Range{group > 0 ? element_of<int64_t>(call.in[2], group - 1) : 0,
                 group < groups ? element_of<int64_t>(call.in[2], group) : length};
  };
  const auto run_group = [&](int64_t group, const Threads& threads) {
    const int64_t entry = std::min(group, groups - 1);
    MatrixView a = MatrixView::of(call.in[0], entry);
    MatrixView b = MatrixView::of(call.in[1], entry);
    MatrixView c = MatrixView::of(call.out[0], entry);
    const Range own = range_of(group);
    if (axis == 0) std::tie(a, c) = std::pair{a.row_block(own), c.row_block(own)};
    if (axis == 1) std::tie(a, b) = std::pair{a.column_block(own), b.row_block(own)};
    if (axis == 2) std::tie(b, c) = std::pair{b.column_block(own), c.column_block(own)};
    if (group == groups) a.columns = b.rows = 0;
    multiply(call.make_kernel, a, b, c, Into::Set, threads);
  };
  // The threads work together on each large group, and share out the small ones.
  Dims small;
  for (int64_t group = 0; group < groups + (axis == 1 ? 0 : 1); ++group) {
    4 * range_of(group).size() * call.threads.count() > length ? run_group(group, call.threads)
                                                               : small.push_back(group);
  }
  std::ranges::stable_sort(small, std::greater(), [&](int64_t group) { return range_of(group).size(); });
  call.threads.run(static_cast<int>(small.size()), [&](int part) { run_group(small[part], calling_thread()); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
