// What is left of a trace: a graph, and how its inputs and outputs meet the caller's tensors.
#pragma once

#include "api/graph_call.h"

namespace weft::v1::detail {

// All that a traced function read from outside: its arguments, and then what it captured.
struct Bindings {
  std::vector<Tensor> tensors;
  std::vector<Scalar> numbers;
};

// Holds no tensor, so it serves any bindings of the same types that overlap in the same way.
struct RecordedCall {
  struct Input {
    bool is_number;
    int binding;
  };
  // A view of a binding's base or of one of the graph's outputs; undefined if neither.
  struct Result {
    int binding = -1;
    int output = -1;
    std::vector<View> views;
    bool read_only = false;
  };

  const weft::Device* device = nullptr;
  std::shared_ptr<const Graph> graph;
  bool is_random = false;
  std::vector<Input> inputs;
  std::vector<int> written;  // bindings
  std::vector<Result> results;

  std::vector<GraphValue> run(const Bindings& bindings) const;
  std::vector<Tensor> results_from(const Bindings& bindings, std::span<const GraphValue> outputs) const;
};

// A view of the whole base, without the views that strides cannot express.
TensorData base_of(const Tensor& tensor);

// Equal graphs get the same pointer, which spares the plan cache comparing them on every call. Safe under threads.
std::shared_ptr<const Graph> interned(const Graph& graph);

// Runs on the current threads, and adopts the outputs.
std::vector<GraphValue> run_graph(const weft::Device& device, const std::shared_ptr<const Graph>& graph,
                                  std::vector<RunValue> inputs, const GraphCallOptions& options);

}  // namespace weft::v1::detail
