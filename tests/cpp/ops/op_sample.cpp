#include "ops/op_sample.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "ops/op.h"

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

NodeRef Sample::tensor(const Dims& shape, DType type) {
  if (splits_complex && is_complex(type)) return tensor(shape, type, {-1, 1});
  return graph.input(random_tensor(rng, type, shape));
}

NodeRef Sample::tensor(const Dims& shape, DType type, ValueRange range) {
  if (splits_complex && is_complex(type)) {
    return graph.op("complex", {tensor(shape, real_type(type), range), tensor(shape, real_type(type), range)});
  }
  return graph.input(random_tensor(rng, type, shape, LayoutKind::Any, range));
}

NodeRef Sample::awkward(const Dims& shape, DType type) {
  if (type == DType::Bool || (splits_complex && is_complex(type))) return tensor(shape, type);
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

BoundGraph Sample::bind(const Graph& changed) const { return decompose(changed, graph.bindings()); }

const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = [] {
    std::vector<Signature> table = op_signatures::all();
    for (Signature& signature : op_layer_signatures::all()) table.push_back(std::move(signature));
    for (Signature& signature : op_data_signatures::all()) table.push_back(std::move(signature));
    for (Signature& signature : op_matrix_signatures::all()) table.push_back(std::move(signature));
    return table;
  }();
  return all;
}

std::vector<std::string> patterns(const Signature& signature) {
  std::istringstream names{std::string(signature.names)};
  return {std::istream_iterator<std::string>(names), {}};
}

bool matches(const std::string& pattern, const std::string& op) { return fnmatch(pattern.c_str(), op.c_str(), 0) == 0; }

std::function<Arguments(Sample&)> draw_for(const std::string& op) {
  for (const Signature& signature : signatures()) {
    if (std::ranges::any_of(patterns(signature), [&](const std::string& name) { return matches(name, op); })) {
      return signature.draw;
    }
  }
  const int operands = ops::find_op(op)->formula_operands;
  if (operands == 0) return {};
  return [operands](Sample& sample) { return op_signatures::formula_arguments(sample, operands); };
}

uint64_t first_seed(const std::string& op) {
  uint64_t seed = 0;
  for (const char letter : op) seed = mix_hash(seed, letter);
  return seed;
}

std::string test_name(std::string op) {
  std::ranges::replace(op, '.', '_');
  return op;
}

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace weft::test
