// Grows a random graph together with its inputs, knowing each value's type as it goes.
#pragma once

#include <span>

#include "autodiff/typed_graph.h"
#include "support/graph_case.h"

namespace weft::test {

struct ProgramValue {
  NodeRef node;
  DType dtype;
  Dims sizes;

  int64_t count() const { return element_count(sizes); }
  int64_t rank() const { return std::ssize(sizes); }
  operator Argument() const { return node; }
};

enum class InputRole : uint8_t {
  Data,
  Weight,  // frozen, in a program that freezes
  Fixed,   // has no gradient, and an oracle must not disturb it
  Codes,   // a weight that is fixed
};

inline bool is_continuous(InputRole role) { return role == InputRole::Data || role == InputRole::Weight; }

class ProgramBuilder {
 public:
  using Value = ProgramValue;

  ProgramBuilder(uint64_t seed, bool freezes) : rng(seed), freezes_(freezes) {}

  Value input(const Tensor& tensor, InputRole role);
  Value input(DType dtype, const Dims& sizes, InputRole role = InputRole::Data, ValueRange range = {-2, 2});
  // Scaled to keep a sum of `fan` terms near 1.
  Value weight(const Value& like, const Dims& sizes, int64_t fan = 1);
  Argument optional_weight(const Value& like, const Dims& sizes);
  Value index(const Dims& sizes, int64_t bound);
  // A number that is read at run time.
  Argument number(double value);

  // Gives the first of several results. Raises Error if the op refuses its arguments, or would be too large.
  Value op(std::string name, const std::vector<Argument>& args);
  Value typed(NodeRef node);

  // An earlier value of the same type, or a new one that broadcasts to it.
  Value partner(const Value& x);
  int64_t axis_of(const Value& x);
  int64_t divisor_of(int64_t n);

  Rng rng;
  TypedGraph graph;
  std::vector<RunValue> inputs;
  std::vector<InputRole> roles;  // for each input
  std::vector<Value> values;     // that later ops may read again
  double epsilon = 0;            // of the coarsest float dtype so far

 private:
  bool freezes_;
};

// Raises Error unless the op that is being tried suits its operand.
void require_fit(bool fits);

enum class ProgramFamily : uint8_t {
  Images,
  Blocks,    // the neighbours that become fused regions
  Residual,  // with enough channels for Winograd
  Sequences,
  Views,
};

Dims first_sizes(Rng& rng, ProgramFamily family);
// One or a few ops on `x`, of the kinds that the family's programs have.
ProgramValue add_random_layer(ProgramBuilder& builder, const ProgramValue& x, ProgramFamily family);

// The ops that become this chain of the CPU's, such as "fma maximum#", from `x` or else from a new input.
ProgramValue add_chain(ProgramBuilder& builder, std::string_view chain, const std::optional<ProgramValue>& x);
std::span<const std::string_view> all_chains();

}  // namespace weft::test
