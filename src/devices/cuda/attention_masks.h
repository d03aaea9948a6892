// Rewrites attention's masks into a form that cuDNN is safe with. The steps still compute what they did, so a
// generated kernel may yet take them.
#pragma once

#include <functional>
#include <string_view>

#include "passes/step.h"

namespace weft::cuda {

// The format of a buffer that holds a rewritten mask.
inline constexpr std::string_view kBiasFormat = "finite bias";

// Among the inputs of an attention or of its gradient.
struct MaskInputs {
  explicit MaskInputs(const KernelCall& call);

  prim::AttentionRule rule;
  std::optional<size_t> added;
  std::optional<size_t> kept;
};

// Of the largest tensor that rewrite_masks would make for the call.
int64_t rewritten_mask_bytes(const KernelCall& call);

// In each attention that `suits`, the added mask becomes finite, with rows that lie one after another, and dropout's
// mask gets the dtype of the queries. The loops that do so are steps of their own.
void rewrite_masks(std::vector<Step>& steps, Buffers& buffers, const std::function<bool(const Step&)>& suits);

}  // namespace weft::cuda
