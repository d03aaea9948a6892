// How each tensor of a graph comes about, read from the primitives of its op.
#pragma once

#include <map>

#include "autodiff/slots.h"
#include "ops/gradients/rematerialisation.h"

namespace weft::autodiff {

struct Origin {
  SlotIds reads;            // the tensors whose elements it reads, and not just their types
  std::optional<int> cost;  // in additions for each element, if it is element-wise and so fuses into its readers
  bool is_random = false;
};

class Origins {
 public:
  // Adds to the graph the nodes that give some of its tensors again more cheaply.
  explicit Origins(TypedGraph& graph);

  const Slots& slots() const { return slots_; }
  // The tensor that is computed when this one is needed again. Mostly it is the same.
  SlotId recipe(SlotId id) const;
  // Of its recipe.
  const Origin& operator[](SlotId id);
  // `is_held` if the caller has it after the forward pass anyway.
  ops::Activation activation(SlotId id, bool is_held);

 private:
  void trace(int node);

  const TypedGraph& graph_;
  std::map<int, NodeRef> recipes_;  // for the first result of a node
  Slots slots_;
  std::vector<std::optional<Origin>> origins_;
};

}  // namespace weft::autodiff
