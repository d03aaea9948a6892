#include "runtime/engine.h"

#include <atomic>

#include "runtime/build_plan.h"
#include "runtime/plan_cache.h"
#include "runtime/settings.h"

namespace weft {
namespace {

std::atomic<int64_t> layout_copies{0};
std::atomic<int64_t> fallbacks{0};

}  // namespace

std::vector<RunValue> run(const Device& device, const std::shared_ptr<const Graph>& graph, std::vector<RunValue> inputs,
                          const RunOptions& options) {
  return run_borrowing(device, graph, inputs, options);
}

std::vector<RunValue> run_borrowing(const Device& device, const std::shared_ptr<const Graph>& graph,
                                    std::span<RunValue> inputs, const RunOptions& options) {
  const Threads& threads = options.threads != nullptr ? *options.threads : calling_thread();
  const std::shared_ptr<const Plan> plan =
      PlanCache::shared().find_or_build({device, graph, inputs, threads.count(), disabled_optimisations()});
  count_layout_copies(plan->layout_copies());
  return plan->run(inputs, threads, options);
}

std::map<std::string, int64_t> stats() {
  const PlanCache::Counts cache = PlanCache::shared().counts();
  return {{"plans_built", cache.built},
          {"plan_hits", cache.hits},
          {"plans_evicted", cache.evicted},
          {"plan_cache_bytes", cache.bytes},
          {"layout_copies", layout_copies},
          {"fallbacks", fallbacks},
          {"rewrites_dropped", rewrites_dropped()}};
}

void reset_stats() {
  PlanCache::shared().reset_counts();
  reset_rewrites_dropped();
  layout_copies = 0;
  fallbacks = 0;
}

void count_layout_copies(int64_t count) { layout_copies += count; }

void count_fallbacks(int64_t count) { fallbacks += count; }

void empty_cache() {
  PlanCache::shared().clear();
  release_free_memory();
}

}  // namespace weft
