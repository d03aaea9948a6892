#pragma once

#include <memory>
#include <span>
#include <vector>

#include "passes/plan_memory.h"
#include "runtime/frozen_constants.h"
#include "runtime/lowering.h"
#include "runtime/plan_key.h"

namespace weft {

// A graph made ready for one device and one set of input layouts. It holds no tensor and no address, and never changes.
class Plan {
 public:
  // Raises InvalidPlan if it fails the verifier.
  Plan(const PlanKey& key, PassControl control);

  // `inputs` and `threads` must be those of the key. The whole run is one parallel region.
  std::vector<RunValue> run(std::span<RunValue> inputs, const Threads& threads, const RunOptions& options) const;

  int layout_copies() const { return lowering_.layout_copies; }
  int64_t bytes() const { return bytes_; }

 private:
  struct Bound;
  class Execution;

  Plan(const PlanKey& key, Bound bound);
  std::vector<RunValue> run_as_team(std::span<RunValue> inputs, const Threads& team, const RunOptions& options) const;
  void find_kept_constants(const Program& program);
  void compute_constants(Execution& execution, FrozenConstants::Values& values) const;

  const Device* device_;
  std::shared_ptr<const Graph> graph_;
  std::vector<std::variant<Scalar, size_t>> results_;  // a number, or one of the lowering's outputs
  Lowering lowering_;
  std::vector<OutputBuffer> outputs_;  // as the caller sees them
  size_t constant_tasks_ = 0;          // these come first
  std::vector<Lifetimes> lifetimes_;
  Workspace workspace_;
  std::vector<BufferId> kept_;  // the constant buffers that the other tasks read
  std::shared_ptr<const ConstantKeys> kept_keys_;
  int64_t bytes_ = 0;
};

}  // namespace weft
