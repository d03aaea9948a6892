#pragma once

#include <optional>
#include <string>
#include <vector>

#include "passes/loop.h"

namespace weft {

struct KernelCall {
  Primitive primitive;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;  // in no buffer if the step's loop takes the result
};

// A kernel, a loop, or a product with a loop as its epilogue.
struct Step {
  std::optional<KernelCall> call;
  std::optional<Loop> loop;
  std::string origin;
  bool constant = false;
  std::vector<BufferId> for_layout{};  // made because a reader could not address a value where it lies
  std::optional<Donation> donation;
  std::vector<int> graph_nodes{};  // whose work it does, in rising order
  bool may_fail = false;           // on its data; `origin` then names each op in it that can

  void add_graph_node(int node);
  void add_failing_op(const std::string& op);

  BufferUse use() const;
  // For profiles.
  std::string summary() const;
  double flops() const;
  double bytes_moved() const;

  // How many of `for_layout` it fills with values that also lie elsewhere.
  int layout_copies() const;
};

ResultShape result_shape(const KernelCall& product);

Step copy_step(const Operand& from, const Operand& to, std::string origin);

}  // namespace weft
