#pragma once

#include <array>
#include <string_view>

#include "passes/pass_control.h"

namespace weft {

// In the order in which they run.
enum class Optimisation : uint8_t {
  Routines,
  Quantized,
  Blocks,
  Fold,
  Narrow,
  Inline,
  Layouts,
  Fuse,
  DirectWrites,
  Regions,
  Halos,
  Donation,
  Winograd,
  Compression,
  PostOps,
  Chains,
  // Only on GPUs.
  Rows,
  Batches,
};

inline constexpr auto kOptimisationNames = std::to_array<std::string_view>(
    {"routines", "quantized", "blocks", "fold", "narrow", "inline", "layouts", "fuse", "direct_writes", "regions",
     "halos", "donation", "winograd", "compression", "post_ops", "chains", "rows", "batches"});
static_assert(kOptimisationNames.size() == static_cast<size_t>(Optimisation::Batches) + 1);
static_assert(kOptimisationNames.size() < 8 * sizeof(Optimisations::bits));

inline constexpr Optimisations kAllOptimisations{(1U << kOptimisationNames.size()) - 1};

constexpr std::string_view name_of(Optimisation optimisation) {
  return kOptimisationNames[static_cast<size_t>(optimisation)];
}

}  // namespace weft
