#include "devices/cpu/targets.h"

#include "core/error.h"
#include "devices/devices.h"

namespace weft::cpu {

// NOLINTBEGIN(readability-identifier-naming): Highway names these namespaces
namespace N_AVX3 {
extern const VectorTarget kTarget;
}
namespace N_AVX2 {
extern const VectorTarget kTarget;
}
namespace N_SSSE3 {
extern const VectorTarget kTarget;
}
namespace N_NEON {
extern const VectorTarget kTarget;
}
// NOLINTEND(readability-identifier-naming)

namespace {

using NamedTarget = std::pair<std::string, const VectorTarget*>;

const std::vector<NamedTarget>& runnable_targets() {
  static const std::vector<NamedTarget> targets = [] {
    std::vector<NamedTarget> found;
#ifdef __x86_64__
    [[maybe_unused]] const bool avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
#endif
#ifdef WEFT_HAS_AVX3
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      found.emplace_back("AVX3", &N_AVX3::kTarget);
    }
#endif
#ifdef WEFT_HAS_AVX2
    if (avx2) found.emplace_back("AVX2", &N_AVX2::kTarget);
#endif
#ifdef WEFT_HAS_SSSE3
    if (__builtin_cpu_supports("ssse3")) found.emplace_back("SSSE3", &N_SSSE3::kTarget);
#endif
#ifdef WEFT_HAS_NEON
    found.emplace_back("NEON", &N_NEON::kTarget);
#endif
    return found;
  }();
  return targets;
}

}  // namespace

const VectorTarget& find_target(std::string_view name) {
  std::string names;
  for (const auto& [candidate, target] : runnable_targets()) {
    if (candidate == name) return *target;
    names += text(names.empty() ? "" : ", ", candidate);
  }
  fail(ErrorKind::Value, "got vector target '", name, "', expected one that is built and that this processor runs: [",
       names, "]");
}

std::unique_ptr<Kernel> make_kernel(std::string_view target, const KernelRequest& request) {
  return find_target(target).make_kernel(request);
}

}  // namespace weft::cpu

namespace weft {

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const auto& entry : cpu::runnable_targets()) names.push_back(entry.first);
  return names;
}

}  // namespace weft
