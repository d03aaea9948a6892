// Decomposes a graph one node at a time.
#pragma once

#include "ops/call.h"
#include "passes/decompose.h"

namespace weft {

class Binder {
 public:
  Binder() = default;
  Binder(const Binder&) = delete;
  Binder& operator=(const Binder&) = delete;

  // Binds the graph's inputs and nodes.
  Binder(const Graph& graph, std::span<const InputBinding> inputs, bool prefers_routines = true);

  void bind_input(int index, const GraphInput& input, const InputBinding& binding);
  // An error names the op, and carries the node's number.
  void bind_node(int number, const GraphNode& node);

  const ops::Value& result(NodeRef node) const;
  ops::Value resolve(const GraphArg& arg) const;
  ops::Value::List resolve(const GraphArg::List& args) const;

  const Program& program() const { return program_; }
  Program take_program() && { return std::move(program_); }

 private:
  void set_result(int number, ops::Value value);

  Program program_{true};
  ops::Value::List results_;
};

}  // namespace weft
