// One random call of an op, and the table that says how to draw each op's arguments.
#pragma once

#include <functional>
#include <string_view>

#include "core/error.h"
#include "support/graph_case.h"

namespace weft::test {

using Arguments = std::vector<Argument>;

// Tensors have a random layout, and the sample's dtype unless another is given.
class Sample {
 public:
  Sample(std::string name, DType dtype, uint64_t seed);

  bool name_has(std::string_view part) const { return name.find(part) != std::string::npos; }
  int64_t rank() const { return std::ssize(sizes); }
  // From "1d", "2d" or "3d" in the op's name.
  int64_t spatial_rank() const;

  // Mostly short axes, at times a long one or an empty one.
  Dims shape(int64_t lowest_rank, int64_t highest_rank);
  Dims integers(int64_t count, int64_t low, int64_t high);
  bool flag() { return rng.chance(0.5); }
  Argument maybe(const Argument& argument) { return rng.chance(0.7) ? argument : Argument{}; }
  // A constant, or at times an input that is read at run time.
  Argument number();

  NodeRef tensor(const Dims& shape) { return tensor(shape, dtype); }
  NodeRef tensor(const Dims& shape, DType type);
  NodeRef tensor(const Dims& shape, DType type, ValueRange range);
  NodeRef positive(const Dims& shape) { return tensor(shape, dtype, {0.1, 0.9}); }
  // Of varying range. At times it holds ties, zeros, infinities and NaN.
  NodeRef awkward(const Dims& shape, DType type);
  // From 0 to bound - 1.
  NodeRef indices(const Dims& shape, int64_t bound);
  // Has the type of another value, as its gradient does.
  NodeRef like(NodeRef value);

  // For a sample of "f_backward": the result of f.
  NodeRef forward(const Arguments& args) const;
  NodeRef item(NodeRef list, int index) const { return graph.op("getitem", {list, index}); }
  // Raises if the graph's ops refuse their arguments.
  BoundGraph bind(const Graph& changed) const;

  std::string name;
  DType dtype;
  Rng rng;
  Dims sizes;  // for the first operand, if the op takes any
  GraphCase graph;
  // Whether a complex tensor is made from two real inputs, which can be differenced.
  bool splits_complex = false;
};

struct Signature {
  std::string_view names;  // with spaces between, and perhaps the wildcards of a shell
  std::function<Arguments(Sample&)> draw;
};

namespace op_signatures {
std::vector<Signature> all();
// For an op that is given by a formula and whose other arguments are numbers.
Arguments formula_arguments(Sample& sample, int operands);
}  // namespace op_signatures

namespace op_layer_signatures {
std::vector<Signature> all();
}  // namespace op_layer_signatures

namespace op_data_signatures {
std::vector<Signature> all();
}  // namespace op_data_signatures

namespace op_matrix_signatures {
std::vector<Signature> all();
}  // namespace op_matrix_signatures

const std::vector<Signature>& signatures();
std::vector<std::string> patterns(const Signature& signature);
bool matches(const std::string& pattern, const std::string& op);
// Empty if no signature says how to call the op.
std::function<Arguments(Sample&)> draw_for(const std::string& op);
uint64_t first_seed(const std::string& op);
std::string test_name(std::string op);

template <class Work>
std::optional<Error> error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

Arguments operator+(Arguments first, const Arguments& second);

}  // namespace weft::test
