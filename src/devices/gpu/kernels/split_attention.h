// Attention for few queries, as in decoding, whose time is that of reading the keys and values. Heads alone would not
// fill the device, so the keys are split between groups, and a second kernel merges their softmaxes.
#pragma once

#include "devices/gpu/kernels/kernels.h"

namespace weft::gpu {

// The operands of Attention or LiveAttention. Those that it lacks are null.
struct AttentionCall {
  const prim::AttentionRule& rule;
  const Operand& q;
  const Operand& k;
  const Operand& v;
  const Operand* mask = nullptr;
  const Operand* kept = nullptr;
  const Operand* query_count = nullptr;
  const Operand* key_count = nullptr;
};

// False, with nothing added, unless the queries are few and the keys and values lie in whole vectors. The outputs are
// the result and perhaps the log-sum-exp.
bool add_split_attention(StepCode& step, const AttentionCall& call, std::span<const Operand> outputs);

}  // namespace weft::gpu
