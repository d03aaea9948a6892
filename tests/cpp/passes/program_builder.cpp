#include "passes/program_builder.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace weft::test {
namespace {

constexpr int64_t kMostProgramElements = 400'000;

double epsilon_of(DType dtype) {
  if (dtype == DType::BF16) return 0x1p-7;
  if (dtype == DType::F16) return 0x1p-10;
  // The reference has no wider type for float64's sums, so its own long ones lose several bits.
  return dtype == DType::F32 ? 0x1p-23 : 0x1p-46;
}

}  // namespace

void require_fit(bool fits) { check(fits, "the op does not suit its operand"); }

ProgramValue ProgramBuilder::input(const Tensor& tensor, InputRole role) {
  inputs.emplace_back(tensor);
  roles.push_back(role);
  const bool is_weight = role == InputRole::Weight || role == InputRole::Codes;
  const InputKind kind = freezes_ && is_weight ? InputKind::FrozenTensor : InputKind::Tensor;
  return typed(graph.add_input(kind, TensorType{tensor.dtype, tensor.sizes()}));
}

ProgramValue ProgramBuilder::input(DType dtype, const Dims& sizes, InputRole role, ValueRange range) {
  require_fit(element_count(sizes) <= kMostProgramElements);
  // Models mostly have the first two layouts, and a tensor that repeats one value is badly conditioned for a norm.
  LayoutKind kind = rng.pick({LayoutKind::Contiguous, LayoutKind::ChannelsLast, LayoutKind::Any});
  if (kind == LayoutKind::Any && rng.chance(0.7)) kind = rng.pick({LayoutKind::Permuted, LayoutKind::Sliced});
  return input(random_tensor(rng, dtype, sizes, kind, range), role);
}

ProgramValue ProgramBuilder::weight(const Value& like, const Dims& sizes, int64_t fan) {
  const double bound = std::sqrt(3 / static_cast<double>(std::max<int64_t>(fan, 1)));
  return input(like.dtype, sizes, InputRole::Weight, {-bound, bound});
}

Argument ProgramBuilder::optional_weight(const Value& like, const Dims& sizes) {
  return rng.chance(0.7) ? Argument(weight(like, sizes).node) : Argument();
}

ProgramValue ProgramBuilder::index(const Dims& sizes, int64_t bound) {
  return input(DType::I64, sizes, InputRole::Fixed, {0, static_cast<double>(bound - 1)});
}

Argument ProgramBuilder::number(double value) {
  inputs.emplace_back(Scalar(value));
  roles.push_back(InputRole::Fixed);
  return graph.add_input(InputKind::Number, TensorType{DType::F64, {}});
}

ProgramValue ProgramBuilder::op(std::string name, const std::vector<Argument>& args) {
  GraphArg::List list;
  for (const Argument& argument : args) list.push_back(argument.arg);
  const NodeRef node = graph.add_node(std::move(name), std::move(list));
  return graph.type(node).get_if<NodeType::List>() != nullptr ? op("getitem", {node, 0}) : typed(node);
}

ProgramValue ProgramBuilder::typed(NodeRef node) {
  const auto [dtype, sizes] = std::get<TensorType>(graph.type(node).value);
  require_fit(element_count(sizes) > 0 && element_count(sizes) <= kMostProgramElements);
  if (is_float(dtype)) epsilon = std::max(epsilon, epsilon_of(dtype));
  return {node, dtype, sizes};
}

ProgramValue ProgramBuilder::partner(const Value& x) {
  std::vector<Value> alike = values;
  std::erase_if(alike, [&](const Value& other) { return other.sizes != x.sizes || other.dtype != x.dtype; });
  if (!alike.empty() && rng.chance(0.5)) return alike[rng.integer(0, std::ssize(alike) - 1)];
  Dims sizes = x.sizes;
  const bool broadcasts = rng.chance(0.6);
  for (int64_t& size : sizes) size = broadcasts && rng.chance(0.5) ? 1 : size;
  return input(x.dtype, sizes, rng.pick({InputRole::Data, InputRole::Weight}));
}

int64_t ProgramBuilder::axis_of(const Value& x) {
  require_fit(x.rank() > 0);
  return rng.integer(0, x.rank() - 1);
}

int64_t ProgramBuilder::divisor_of(int64_t n) {
  Dims divisors;
  for (int64_t d = 1; d <= n; ++d) {
    if (n % d == 0) divisors.push_back(d);
  }
  return divisors[rng.integer(0, std::ssize(divisors) - 1)];
}

}  // namespace weft::test
