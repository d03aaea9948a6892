#include "op_sample.h"

#include <cmath>

namespace weft::test {

Sample::Sample(std::string name, DType dtype, uint64_t seed)
    : name(std::move(name)), dtype(dtype), rng(seed), sizes(shape(0, 4)) {}

int64_t Sample::spatial_rank() const {
  if (name_has("1d")) return 1;
  return name_has("2d") ? 2 : 3;
}

Dims Sample::shape(int64_t lowest_rank, int64_t highest_rank) {
  Dims result = integers(rng.integer(lowest_rank, highest_rank), 1, 5);
  if (result.empty()) return result;
  int64_t& odd_one = result[rng.integer(0, std::ssize(result) - 1)];
  odd_one = rng.pick<int64_t>({0, 1, 2, 3, 4, 6, 7, 8, 16, 17, 35, 70, 3000 / element_count(result) + 1});
  return result;
}

Dims Sample::integers(int64_t count, int64_t low, int64_t high) {
  Dims result(count);
  for (int64_t& value : result) value = rng.integer(low, high);
  return result;
}

Argument Sample::number() {
  const bool is_real = rng.chance(is_float(dtype) ? 0.7 : 0.1);
  const Scalar value = is_real ? Scalar(rng.pick({-1.5, -0.5, 0.3, 0.5, 1.0, 2.25})) : Scalar(rng.integer(-1, 3));
  if (rng.chance(0.25)) return graph.input(value, InputKind::Number);
  return is_real ? Argument(value.to_double()) : Argument(value.to_int());
}

NodeRef Sample::tensor(const Dims& shape, DType type) { return graph.input(random_tensor(rng, type, shape)); }

NodeRef Sample::tensor(const Dims& shape, DType type, ValueRange range) {
  return graph.input(random_tensor(rng, type, shape, LayoutKind::Any, range));
}

NodeRef Sample::awkward(const Dims& shape, DType type) {
  if (type == DType::Bool) return tensor(shape, type);
  const auto range = rng.pick<ValueRange>({{-1, 1}, {-4, 4}, {1, 9}});
  const Tensor result = random_tensor(rng, type, shape, LayoutKind::Any, range);
  if (is_float(type) && rng.chance(0.3)) {
    std::vector<double> values = values_of(result);
    for (double& value : values) {
      if (rng.chance(0.1)) value = rng.pick<double>({0.0, -0.0, 1, 1, -1, 3, -3, INFINITY, -INFINITY, NAN});
    }
    set_values(result, values);
  }
  return graph.input(result);
}

NodeRef Sample::indices(const Dims& shape, int64_t bound) {
  return tensor(shape, rng.chance(0.8) ? DType::I64 : DType::I32, {0, static_cast<double>(bound - 1)});
}

NodeRef Sample::like(NodeRef value) {
  Graph probe = *graph.graph;
  probe.add_output({value});
  const BoundGraph bound = bind(probe);
  const TensorType& type = bound.program.type(std::get<ValueId>(bound.outputs.back()));
  return tensor(type.sizes, type.dtype);
}

NodeRef Sample::forward(const Arguments& args) const { return graph.op(name.substr(0, name.find("_backward")), args); }

BoundGraph Sample::bind(const Graph& changed) const {
  std::vector<InputBinding> bindings;
  for (const RunValue& input : graph.inputs) {
    if (const auto* given = std::get_if<Tensor>(&input)) {
      bindings.emplace_back(TensorType{given->dtype, given->sizes()});
    } else {
      bindings.emplace_back(TensorType{std::get<Scalar>(input).dtype(), {}});
    }
  }
  return decompose(changed, bindings);
}

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace weft::test
