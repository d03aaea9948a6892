#include "runtime/fallbacks.h"

#include <mutex>
#include <set>

#include "core/error.h"
#include "core/platform.h"
#include "runtime/engine.h"
#include "runtime/settings.h"

namespace weft {
namespace {

struct Announced {
  std::mutex mutex;
  std::set<std::string> ops;
};

Announced& announced() {
  static Announced* const shared = [] {
    platform::lock_across_forks([] { announced().mutex.lock(); }, [] { announced().mutex.unlock(); });
    return new Announced;  // never destroyed: other threads may outlive main
  }();
  return *shared;
}

}  // namespace

bool are_fallbacks_errors() {
  const std::string policy = word_setting("WEFT_FALLBACK");
  check(policy.empty() || policy == "warn" || policy == "error", "WEFT_FALLBACK is '", policy,
        "', expected 'warn' or 'error'");
  return policy == "error";
}

std::vector<std::string> announce_fallbacks(const std::vector<std::pair<std::string, std::string>>& fallbacks) {
  if (are_fallbacks_errors()) {
    std::set<std::string> named;
    std::string listed;
    for (const auto& [op, reason] : fallbacks) {
      if (named.insert(op).second) listed += text(listed.empty() ? "" : "; ", op, " (", reason, ")");
    }
    fail(ErrorKind::Unsupported, "WEFT_FALLBACK=error, and Weft cannot run ", listed);
  }
  count_fallbacks(std::ssize(fallbacks));
  std::vector<std::string> warnings;
  const std::scoped_lock lock(announced().mutex);
  for (const auto& [op, reason] : fallbacks) {
    if (announced().ops.insert(op).second) {
      warnings.push_back(text("Weft cannot run ", op, " (", reason, "), so PyTorch runs it."));
    }
  }
  return warnings;
}

void forget_announced_fallbacks() {
  const std::scoped_lock lock(announced().mutex);
  announced().ops.clear();
}

}  // namespace weft
