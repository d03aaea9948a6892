#pragma once

#include <memory>
#include <span>

#include "passes/pass_control.h"
#include "runtime/engine.h"

namespace weft {

// All that a plan is made from. Plan's constructor sees nothing else, so nothing can be missing from the key.
class PlanKey {
 public:
  // Raises if the inputs are not of the kinds that the graph declares.
  PlanKey(const Device& device, std::shared_ptr<const Graph> graph, std::span<const RunValue> inputs, int threads,
          Optimisations disabled = {});

  const Device& device() const { return *device_; }
  const std::shared_ptr<const Graph>& graph() const { return graph_; }
  int threads() const { return threads_; }
  Optimisations disabled() const { return disabled_; }
  // The inputs without their addresses, and Number inputs as 0-dim tensors.
  std::vector<RunValue> inputs() const;

  uint64_t hash() const { return hash_; }
  int64_t bytes() const;
  bool operator==(const PlanKey& other) const;

 private:
  const Device* device_;
  std::shared_ptr<const Graph> graph_;
  int threads_;
  Optimisations disabled_;
  Dims words_;  // for each input its dtype, then a Size's bits, or a rank and a size and stride for each axis
  uint64_t hash_;
};

}  // namespace weft
