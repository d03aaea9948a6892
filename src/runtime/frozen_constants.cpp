#include "runtime/frozen_constants.h"

#include "runtime/engine.h"

namespace weft {

std::shared_ptr<FrozenConstants> make_frozen_constants() { return std::make_shared<FrozenConstants>(); }

std::shared_ptr<const FrozenConstants::Values> FrozenConstants::find_or_compute(
    const std::shared_ptr<const ConstantKeys>& wanted, const std::function<void(Values&)>& compute) {
  const std::scoped_lock lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->keys == wanted) {
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->values;
    }
  }
  auto values = std::make_shared<Values>();
  for (const ConstantKey& key : wanted->keys) values->push_back(find(wanted->graph.get(), key, values->size()));
  compute(*values);
  entries_.push_front({wanted, values});
  if (entries_.size() > kMostPlans) entries_.pop_back();
  return values;
}

Storage FrozenConstants::find(const Graph* graph, const ConstantKey& key, size_t likely_index) const {
  for (const auto& [known, values] : entries_) {
    if (known->graph.get() != graph && (!known->graph || graph == nullptr || *known->graph != *graph)) continue;
    for (size_t step = 0; step < known->keys.size(); ++step) {
      const size_t index = (likely_index + step) % known->keys.size();
      if (known->keys[index] == key) return (*values)[index];
    }
  }
  return nullptr;
}

}  // namespace weft
