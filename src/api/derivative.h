// The backward half of a traced function.
#pragma once

#include <map>
#include <mutex>

#include "api/composite.h"
#include "api/recording.h"
#include "autodiff/split.h"

namespace weft::v1::detail {

class Trace;

// What one forward pass leaves for its backward passes.
struct Saved {
  // A value that lies in memory which the caller may write to.
  struct Watched {
    size_t value;
    std::shared_ptr<Writes> writes;
    std::shared_ptr<weft::Tensor> guarded;
    uint64_t count = 0;  // of writes, after the forward pass
  };

  std::vector<RunValue> values;
  std::vector<Watched> watched;
};

// Safe under threads.
class Derivative {
 public:
  // What a gradient is wanted for.
  struct GradientRequest {
    int input;
    TensorType type;
    std::optional<Dims> order;
  };

  // Splits the finished trace, and makes the recording's graph the forward half. `results` are those of `outputs`.
  Derivative(Trace& trace, RecordedCall& recording, Structure outputs, std::span<const Tensor> results,
             std::vector<GradientRequest> targets);

  const Structure& outputs() const { return outputs_; }

  // Runs the recording, and returns its graph's outputs.
  std::vector<GraphValue> forward(const RecordedCall& recording, const Bindings& bindings, Saved& saved) const;
  // The first time, records the results' layouts as those of their tangents, and may make the plan for them.
  void expect_tangents_like(std::span<const Tensor> results, const Saved& saved, bool plan_now) const;
  // From a tangent for each result, or an undefined tensor, to a gradient for each target.
  std::vector<Tensor> backward(const Saved& saved, std::span<const Tensor> tangents) const;

 private:
  std::shared_ptr<const Graph> graph_for(const std::vector<bool>& has_tangent) const;
  // Whether tangents in these layouts get a plan of their own.
  bool admit(Dims strides) const;

  const weft::Device* device_;
  Structure outputs_;
  std::vector<GradientRequest> targets_;
  std::vector<size_t> gradient_of_;     // for each target, one of the split's
  std::vector<size_t> differentiable_;  // the results that are floats
  std::optional<SplitGraph> split_;
  std::vector<SavedValue> saved_;
  std::vector<bool> needs_copy_;  // for each saved value: the forward pass changes its memory

  mutable std::mutex mutex_;
  mutable std::vector<Layout> expected_;  // for each that is differentiable; set once, before any backward pass
  mutable std::map<std::vector<bool>, std::shared_ptr<const Graph>> graphs_;
  mutable std::vector<Dims> other_strides_;
};

}  // namespace weft::v1::detail
