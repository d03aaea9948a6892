#include "ops/gradients/tape.h"

#include <algorithm>
#include <set>

#include "ops/builder/complex.h"
#include "ops/compose.h"

namespace weft::ops {
namespace {

void collect_tensors(const Value& value, Vals& tensors) {
  if (const auto* tensor = value.get_if<Val>()) tensors.push_back(*tensor);
  if (const auto* list = value.get_if<Value::List>()) {
    for (const Value& item : *list) collect_tensors(item, tensors);
  }
}

// `next` is the Input that holds the next tensor.
void replace_by_inputs(Value::List& values, Program& program, ValueId& next) {
  for (Value& value : values) {
    if (auto* list = std::get_if<Value::List>(&value.value)) replace_by_inputs(*list, program, next);
    if (auto* x = std::get_if<Val>(&value.value)) {
      const Val stored(program, next++);
      *x = Val(program, is_complex(x->dtype()) ? from_pairs(stored).id() : stored.id(), x->is_wrapped());
    }
  }
}

}  // namespace

Function op_function(std::string_view name) {
  return [name = std::string(name)](Program& program, const Value::List& args) { return run_op(program, name, args); };
}

Vals tensors_in(const Value& value) {
  Vals tensors;
  collect_tensors(value, tensors);
  return tensors;
}

Tape::Tape(const Function& function, const Value::List& args, bool prefers_routines) : program_(prefers_routines) {
  for (const Val x : tensors_in({args})) {
    program_.add(prim::Input{program_.value_count()}, {}, {stored_type({x.dtype(), x.sizes()})});
  }
  Value::List inputs = args;
  ValueId next = 0;
  replace_by_inputs(inputs, program_, next);
  results_ = tensors_in(function(program_, inputs));
}

std::vector<const Node*> nodes_behind(const Program& program, std::vector<ValueId> values) {
  std::set<const Node*> found;
  while (!values.empty()) {
    const Node& node = program.producer(values.back());
    values.pop_back();
    if (found.insert(&node).second) values.insert(values.end(), node.inputs.begin(), node.inputs.end());
  }
  return {found.begin(), found.end()};
}

std::vector<const Node*> Tape::nodes() const {
  std::vector<ValueId> ids;
  for (const Val result : results_) ids.push_back(result.id());
  return nodes_behind(program_, ids);
}

int64_t Tape::draw_count() const {
  return std::ranges::count_if(nodes(), [](const Node* node) { return node->as<prim::Random>() != nullptr; });
}

}  // namespace weft::ops
