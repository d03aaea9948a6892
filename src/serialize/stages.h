// A graph may read a tensor's value as a size. A plan cannot hold that, so the graph is cut there into stages.
#pragma once

#include "graph/graph.h"

namespace weft::serialize {

// (a 0-dim int64 tensor) -> that number. It is in no op table, and no stage holds it.
inline constexpr std::string_view kItem = "weft.item";

// Values pass from stage to stage in slots, which are the numbers of the whole graph's nodes.
struct Stage {
  Graph graph;  // it takes `reads` and then all the weights, whatever kind of input it calls them
  std::vector<int> reads;
  std::vector<int> writes;  // where its outputs go; the last stage's are the whole graph's
  int item = -1;            // the number that is read once it has run
  int item_source = -1;
};

// The graph takes the model's inputs, and then its weights.
std::vector<Stage> stages_of(const Graph& graph, int first_weight);

}  // namespace weft::serialize
