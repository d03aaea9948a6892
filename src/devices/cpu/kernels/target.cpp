// Which factories are asked for each primitive.
#include <initializer_list>
#include <map>

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/linear_algebra/routines.h"
#include "devices/cpu/targets.h"
#include "graph/routines.h"

namespace weft::cpu::HWY_NAMESPACE {
namespace {

std::unique_ptr<Kernel> first_to_take(const KernelRequest& request, std::initializer_list<KernelFactory> factories) {
  for (const KernelFactory factory : factories) {
    if (std::unique_ptr<Kernel> kernel = factory(request)) return kernel;
  }
  return nullptr;
}

RoutineFunction* routine_named(std::string_view name) {
  using namespace routines;
  static const std::map<std::string_view, RoutineFunction*> all{
      {kRunningExtreme, run_running_extreme},
      {kSearch, run_search},
      {kCompact, run_compact},
      {kTally, run_tally},
      {kResample, run_resample},
      {kOverlapAdd, run_overlap_add},
      {kSample, run_sample},
      {kSpread, run_spread},
      {kAlignBoxes, run_align_boxes},
      {kSpreadBoxes, run_spread_boxes},
      {kSumBags, run_sum_bags},
      {kDistances, run_distances},
      {kPathSums, run_path_sums},
      {kFourier, run_fourier},
      {kGroupedProduct, run_grouped_product},
      {kRecurrence, run_recurrence},
      {kRecurrenceBackward, run_recurrence_backward},
      {kSuppress, run_suppress},
      {kCholesky, run_batched_cholesky},
      {kLu, run_batched_lu},
      {kSwapsToOrder, run_swaps_to_order},
      {kSolveLower, run_batched_solve_lower},
      {kReflect, run_reflect},
      {kEigh, run_eigh},
      {kSvd, run_svd},
  };
  return all.at(name);
}

std::unique_ptr<Kernel> choose_kernel(const KernelRequest& request) {
  const Primitive& primitive = request.primitive;
  if (is_matrix_product(primitive))
    return first_to_take(request, {make_panel_product, make_plain_product, make_matmul});
  if (is_any_of<prim::Conv, prim::ConvInputGrad, prim::ConvWeightGrad>(primitive)) {
    return first_to_take(request, {make_planar_conv, make_depthwise, make_winograd, make_conv});
  }
  if (is_any_of<prim::Attention, prim::LiveAttention, prim::AttentionBackward>(primitive))
    return first_to_take(request, {make_attention});
  if (pool_window(primitive) != nullptr) return first_to_take(request, {make_pool, make_planar_pool});
  if (is_any_of<prim::Gather, prim::Scatter>(primitive)) return first_to_take(request, {make_indexing});
  if (is_any_of<prim::Scan>(primitive)) return make_routine(request, "lines", run_scan, choose_kernel);
  if (is_any_of<prim::Sort>(primitive)) return make_routine(request, "radix", run_sort, choose_kernel);
  const auto* const routine = std::get_if<prim::Routine>(&primitive);
  return routine != nullptr ? make_routine(request, "routine", routine_named(routine->name), choose_kernel) : nullptr;
}

}  // namespace

extern const VectorTarget kTarget;
const VectorTarget kTarget{choose_kernel, loop_functions, micro_kernels, panel_kernels};

}  // namespace weft::cpu::HWY_NAMESPACE
