// The one rule for what a forward pass saves and what its backward pass computes again.
//
// An element-wise chain fuses into the step that reads it. So one that starts from a single saved tensor costs no more
// to compute again than its result would cost to load, and its result then takes no memory.
#pragma once

#include <functional>
#include <set>

#include "graph/program.h"

namespace weft::ops {

// A tensor is small beside one with this many times its elements, as statistics and biases are.
inline bool is_small_beside(int64_t elements, int64_t others) { return elements <= others / 4 && others > 0; }

// In additions for each element. Nothing unless all that is behind the value is element-wise.
std::optional<int> element_cost(const Program& program, ValueId value);

// Who has a tensor between the two passes, even if it is not saved.
enum class Holder : uint8_t {
  Nobody,
  Keeper,  // one who leaves it as it is, so that saving it is free
  Input,   // a user who may write to it, so that it is saved only if it is read itself, or is small and so copied
  Output,  // the same, but there is no copy of it
};

// A tensor of the forward pass. The caller numbers them, each after those that it reads.
struct Activation {
  std::vector<int> reads;
  std::optional<int> cost;  // its element_cost() from those
  int64_t elements;
  int64_t bytes;
  Holder holder = Holder::Nobody;
  bool is_never_saved = false;  // as a view is, or what the user has asked to be computed again
};

// The tensors to save, from which all of `needed` can be had.
std::set<int> choose_saved(const std::function<Activation(int)>& describe, const std::vector<int>& needed);

}  // namespace weft::ops
