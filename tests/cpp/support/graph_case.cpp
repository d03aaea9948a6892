#include "support/graph_case.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/comparison.h"

#include "core/error.h"

namespace weft::test {

NodeRef GraphCase::input(RunValue value, InputKind kind) {
  inputs.push_back(std::move(value));
  return graph->add_input(kind);
}

NodeRef GraphCase::op(std::string name, const std::vector<Argument>& args) const {
  GraphArg::List list;
  for (const Argument& argument : args) list.push_back(argument.arg);
  return graph->add_node(std::move(name), std::move(list));
}

NodeRef GraphCase::conv2d(NodeRef x, NodeRef weight, Argument bias, int64_t padding) const {
  return op("convolution",
            {x, weight, std::move(bias), Dims{1, 1}, Dims{padding, padding}, Dims{1, 1}, false, Dims{0, 0}, 1});
}

std::vector<InputBinding> GraphCase::bindings() const {
  std::vector<InputBinding> types;
  for (const RunValue& input : inputs) {
    if (const auto* tensor = std::get_if<Tensor>(&input)) {
      types.emplace_back(TensorType{tensor->dtype, tensor->sizes()});
    } else if (graph->inputs()[types.size()].kind == InputKind::Size) {
      types.emplace_back(std::get<Scalar>(input));
    } else {
      types.emplace_back(TensorType{std::get<Scalar>(input).dtype(), {}});
    }
  }
  return types;
}

std::string GraphCase::listing() const {
  std::string lines = to_text(*graph);
  for (const RunValue& input : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    lines += text(tensor != nullptr ? describe(*tensor) : to_text(std::get<Scalar>(input)), "\n");
  }
  return lines;
}

std::vector<Tensor> GraphCase::run(const Device& device, const RunOptions& options) const {
  std::vector<Tensor> tensors;
  for (RunValue& result : run_from_host(device, *this, options)) tensors.push_back(std::get<Tensor>(std::move(result)));
  return tensors;
}

std::vector<std::string> GraphCase::steps(const Device& device, RunOptions options) const {
  std::vector<StepProfile> profile;
  options.profile = &profile;
  run(device, options);
  std::vector<std::string> descriptions;
  descriptions.reserve(profile.size());
  for (const StepProfile& step : profile) descriptions.push_back(step.description);
  return descriptions;
}

void expect_close(const std::vector<Tensor>& got, const std::vector<Tensor>& want, double tolerance) {
  ASSERT_EQ(got.size(), want.size());
  for (size_t t = 0; t < got.size(); ++t) {
    ASSERT_EQ(got[t].sizes(), want[t].sizes());
    ASSERT_EQ(got[t].dtype, want[t].dtype);
    const std::vector<double> mine = values_of(got[t]);
    const std::vector<double> theirs = values_of(want[t]);
    double scale = 1;
    for (const double value : theirs) scale = std::max(scale, std::abs(value));
    for (size_t i = 0; i < mine.size(); ++i) {
      ASSERT_NEAR(mine[i], theirs[i], tolerance * scale)
          << "element " << i << " of output " << t << ", " << describe(got[t]);
    }
  }
}

}  // namespace weft::test
