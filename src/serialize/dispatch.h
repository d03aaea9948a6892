// Chooses the graph that a call of a stored model runs.
#pragma once

#include <map>
#include <mutex>

#include "serialize/model.h"
#include "serialize/work.h"

namespace weft::serialize {

// Such as "float32[batch, 3, 224, 224]".
std::string type_text(const Input& input);

struct Choice {
  const Variant* variant;
  // The variant's graph, ready to run: its outputs are row-major and its updates overwrite their weights.
  std::shared_ptr<const Graph> graph;
  bool is_random;
};

// Safe under threads. It holds no weight's data.
class Dispatch {
 public:
  explicit Dispatch(const Model& model, int64_t most_work = kMostWork);

  const std::shared_ptr<const Definition>& definition() const { return definition_; }
  // Whether inference may take the weight as a FrozenTensor, which it may unless it writes to it.
  bool is_frozen(size_t weight) const { return frozen_[weight]; }

  // Errors name the input, the condition or the op at fault.
  Choice choose(std::span<const TensorType> inputs, bool training) const;

 private:
  Dims axis_sizes(std::span<const TensorType> inputs) const;
  const Variant& variant_for(const Dims& sizes, bool training) const;
  Choice prepare(const Variant& variant, std::span<const TensorType> inputs, bool training) const;

  std::shared_ptr<const Definition> definition_;
  std::vector<TensorType> weights_;
  std::vector<bool> frozen_;
  int64_t most_work_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<bool, Dims>, Choice> choices_;  // by the mode and the axes' sizes
};

}  // namespace weft::serialize
