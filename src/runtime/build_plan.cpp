#include "runtime/build_plan.h"

#include <atomic>
#include <cstdio>

#include "core/platform.h"
#include "passes/optimisations.h"
#include "passes/verify/invalid_plan.h"
#include "runtime/settings.h"

namespace weft {
namespace {

std::atomic<int64_t> dropped_rewrites{0};

bool is_strict() {
  const std::string level = word_setting("WEFT_VERIFY");
  check(level.empty() || level == "plan" || level == "strict", "got WEFT_VERIFY='", level,
        "', expected 'plan' or 'strict'");
  return level == "strict";
}

std::string next_dump_folder() {
  static std::atomic<int64_t> plans{0};
  const std::string_view folder = setting("WEFT_DUMP");
  return folder.empty() ? "" : text(folder, "/", platform::process_id(), "-", plans++);
}

std::shared_ptr<const Plan> build_without(const PlanKey& key, Optimisations disabled, bool verifies_each_pass) {
  return std::make_shared<const Plan>(key, PassControl{disabled, verifies_each_pass, next_dump_folder()});
}

void report_dropped(std::string_view name, const InvalidPlan& fault) {
  static std::atomic<bool> has_warned{false};
  ++dropped_rewrites;
  if (has_warned.exchange(true)) return;
  const std::string warning = text("Weft rebuilt a plan with WEFT_DISABLE=", name, ", since it failed a check (",
                                   fault.what(), "). Results are not affected. Please report this.\n");
  std::fputs(warning.c_str(), stderr);
}

// Tries the last optimisations first, since leaving out an early one also takes away the work of those after it.
std::shared_ptr<const Plan> build_around(const PlanKey& key, const InvalidPlan& fault) {
  for (size_t i = kOptimisationNames.size(); i-- > 0;) {
    try {
      auto plan = build_without(key, key.disabled().with(static_cast<Optimisation>(i)), false);
      report_dropped(kOptimisationNames[i], fault);
      return plan;
    } catch (const InvalidPlan&) {
      continue;
    }
  }
  auto plan = build_without(key, kAllOptimisations, true);
  report_dropped("all", fault);
  return plan;
}

}  // namespace

std::shared_ptr<const Plan> build_plan(const PlanKey& key) {
  const bool strict = is_strict();
  std::shared_ptr<const Plan> plan;
  verify_at([] { return "Weft made an invalid plan, which is a fault of its own"; },
            [&] {
              try {
                plan = build_without(key, key.disabled(), strict);
              } catch (const InvalidPlan& fault) {
                if (strict) throw;
                plan = build_around(key, fault);
              }
            });
  return plan;
}

int64_t rewrites_dropped() { return dropped_rewrites; }

void reset_rewrites_dropped() { dropped_rewrites = 0; }

}  // namespace weft
