// A graph's gradients, from one joint graph and from a forward and a backward graph.
#pragma once

#include "autodiff/split.h"
#include "support/graph_case.h"

namespace weft::test {

struct GradientCase {
  GraphCase forward;
  std::vector<int> outputs;      // that have tangents
  std::vector<int> targets;      // the inputs that gradients are taken for
  std::vector<Tensor> tangents;  // one for each of `outputs`

  // Every float output gets a random tangent, and every float input is a target.
  static GradientCase of(const GraphCase& forward, Rng& rng);

  TypedGraph typed() const;
  SplitGraph split() const { return {typed(), outputs, targets}; }

  // Takes the tangents after the forward graph's inputs, and gives a gradient for each target, zero if there is none.
  GraphCase joint() const;
  // Runs the forward half, and gives the backward half with its inputs, and with outputs as joint() has.
  GraphCase backward(const SplitGraph& halves, const Device& device, uint64_t seed = 0,
                     std::vector<bool> has_tangent = {}) const;
};

}  // namespace weft::test
