// A graph built together with its inputs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "devices/devices.h"
#include "passes/decompose.h"
#include "runtime/engine.h"
#include "support/random_tensor.h"

namespace weft::test {

// Lets arguments be written as they are in Python.
struct Argument {
  GraphArg arg;

  Argument() = default;
  Argument(NodeRef node) : arg{node} {}
  Argument(DType dtype) : arg{dtype} {}
  Argument(const char* word) : arg{std::string(word)} {}
  template <class T>
  requires std::is_arithmetic_v<T> Argument(T number) : arg{Scalar(number)} {}
  template <class T>
  Argument(const std::vector<T>& items) {
    GraphArg::List list;
    for (const T& item : items) list.push_back(Argument(item).arg);
    arg.value = std::move(list);
  }
};

struct GraphCase {
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  std::vector<RunValue> inputs;

  NodeRef input(RunValue value, InputKind kind = InputKind::Tensor);
  NodeRef op(std::string name, const std::vector<Argument>& args) const;
  NodeRef conv2d(NodeRef x, NodeRef weight, Argument bias, int64_t padding) const;

  std::vector<InputBinding> bindings() const;
  // The graph and its inputs' types, for failure messages.
  std::string listing() const;

  std::vector<Tensor> run(const Device& device, const RunOptions& options = {}) const;
  // The descriptions of the steps that one run takes.
  std::vector<std::string> steps(const Device& device, RunOptions options = {}) const;
};

// Within `tolerance` of the largest wanted value, or of 1.
void expect_close(const std::vector<Tensor>& got, const std::vector<Tensor>& want, double tolerance);

}  // namespace weft::test
