#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/memory.h"
#include "graph/graph.h"
#include "graph/program.h"

namespace weft {

// What a constant buffer holds: a value of a small program over frozen inputs, in some format.
struct ConstantKey {
  std::string format;
  ValueId value;
  Program recipe;

  bool operator==(const ConstantKey&) const = default;
};

// The constants that one plan reads. The graph gives the recipes' input numbers their meaning. Without one they are the
// inputs' names.
struct ConstantKeys {
  std::shared_ptr<const Graph> graph;
  std::vector<ConstantKey> keys;
};

class FrozenConstants {
 public:
  using Values = std::vector<Storage>;

  // One for each key. Those that no recent plan has are left empty for `compute` to fill.
  std::shared_ptr<const Values> find_or_compute(const std::shared_ptr<const ConstantKeys>& wanted,
                                                const std::function<void(Values&)>& compute);

 private:
  // Most constants are the same for every shape, but not all, so only the latest plans keep theirs.
  static constexpr size_t kMostPlans = 16;

  struct Entry {
    std::shared_ptr<const ConstantKeys> keys;
    std::shared_ptr<const Values> values;
  };

  Storage find(const Graph* graph, const ConstantKey& key, size_t likely_index) const;

  std::mutex mutex_;
  std::list<Entry> entries_;  // most recent first
};

}  // namespace weft
