// The vector targets that the kernels were built for, and which of them this processor can run.
#pragma once

#include <memory>
#include <string_view>

#include "devices/cpu/kernel.h"
#include "devices/cpu/micro_kernel.h"

namespace weft::cpu {

struct LoopFunctions;

// One build of the kernels. Its functions may only be called on a processor that has the target.
struct VectorTarget {
  KernelFactory make_kernel;
  const LoopFunctions& (*loop_functions)();
  std::span<const MicroKernel> (*micro_kernels)();
  std::span<const PanelKernel> (*panel_kernels)();
};

// Raises unless `name` is one of cpu_targets().
const VectorTarget& find_target(std::string_view name);

// The tuned kernel for a request, or null if none takes it.
std::unique_ptr<Kernel> make_kernel(std::string_view target, const KernelRequest& request);

}  // namespace weft::cpu
