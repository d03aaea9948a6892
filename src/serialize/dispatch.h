// Chooses the graph that a call of a stored model runs.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "serialize/model.h"
#include "serialize/stages.h"
#include "serialize/work.h"

namespace weft::serialize {

// Such as "float32[batch, 3, 224, 224]".
std::string type_text(const Input& input);

struct Choice {
  const Variant* variant;
  const Stage* stage;
  // The stage's graph, ready to run. The model's outputs are row-major, and its updates overwrite their weights.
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

  // The first stage. Errors name the input, the condition or the op at fault.
  Choice choose(std::span<const TensorType> inputs, bool training) const;

  // Runs that stage and those after it, and gives the last one's results. A Value is a front end's tensor or number.
  // `run(choice, values)` adds the weights and runs a stage, `describe` gives an InputBinding, and `item` a Value.
  template <class Value>
  std::vector<Value> run_stages(Choice choice, std::vector<Value> values, bool training, const auto& run,
                                const auto& describe, const auto& item) const {
    std::map<int, Value> slots;
    while (choice.stage->item >= 0) {
      const Stage& stage = *choice.stage;
      for (size_t i = 0; i < values.size(); ++i) slots.insert_or_assign(stage.reads[i], values[i]);
      std::vector<Value> results = run(choice, std::exchange(values, {}));
      for (size_t i = 0; i < results.size(); ++i) slots.insert_or_assign(stage.writes[i], std::move(results[i]));
      check_item(describe(slots.at(stage.item_source)));
      slots.insert_or_assign(stage.item, item(slots.at(stage.item_source)));
      std::vector<InputBinding> types;
      for (const int slot : std::next(&stage)->reads) types.push_back(describe(values.emplace_back(slots.at(slot))));
      choice = choose_stage(*choice.variant, *std::next(&stage), types, training);
    }
    slots.clear();
    return run(choice, std::move(values));
  }

 private:
  Dims axis_sizes(std::span<const TensorType> inputs) const;
  const Variant& variant_for(const Dims& sizes, bool training) const;
  static void check_item(const InputBinding& source);
  Choice choose_stage(const Variant& variant, const Stage& stage, std::span<const InputBinding> inputs,
                      bool training) const;
  Choice prepare(const Variant& variant, const Stage& stage, std::span<const InputBinding> inputs, bool training) const;
  Choice remember(const std::pair<const void*, Dims>& key, Choice choice) const;

  std::shared_ptr<const Definition> definition_;
  std::vector<TensorType> weights_;
  std::vector<bool> frozen_;
  int64_t most_work_;
  std::map<const Variant*, std::vector<Stage>> stages_;
  mutable std::mutex mutex_;
  // First stages by the mode's variants and the axes' sizes, and later ones by the stage and what it reads.
  mutable std::map<std::pair<const void*, Dims>, Choice> choices_;
};

}  // namespace weft::serialize
