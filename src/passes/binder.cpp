#include "passes/binder.h"

#include "ops/builder/complex.h"
#include "ops/gradients/internal_ops.h"
#include "ops/op.h"

namespace weft {
namespace {

void refuse_complex(const ops::Value::List& values) {
  for (const ops::Value& value : values) {
    if (const auto* list = value.get_if<ops::Value::List>()) refuse_complex(*list);
    const auto* tensor = value.get_if<ops::Val>();
    const auto* dtype = value.get_if<DType>();
    if ((tensor != nullptr && is_complex(tensor->dtype())) || (dtype != nullptr && is_complex(*dtype))) {
      fail(ErrorKind::Unsupported, "got ", describe(value), ", but Weft has this op only for real numbers");
    }
  }
}

// What errors and profiles call a node.
std::string label_of(const GraphNode& node) {
  const auto* differentiated =
      node.op == ops::kVjp && !node.args.empty() ? node.args[0].get_if<std::string>() : nullptr;
  return differentiated != nullptr ? text(*differentiated, "'s gradient") : node.op;
}

}  // namespace

Binder::Binder(const Graph& graph, std::span<const InputBinding> inputs, bool prefers_routines)
    : program_(prefers_routines), results_(graph.nodes().size()) {
  check(inputs.size() == graph.inputs().size(), "got ", inputs.size(), " inputs, expected ", graph.inputs().size());
  for (int i = 0; i < std::ssize(inputs); ++i) bind_input(i, graph.inputs()[i], inputs[i]);
  for (int n = 0; n < std::ssize(graph.nodes()); ++n) {
    if (!graph.nodes()[n].op.empty()) bind_node(n, graph.nodes()[n]);
  }
}

void Binder::bind_input(int index, const GraphInput& input, const InputBinding& binding) {
  if (input.kind == InputKind::Size) {
    const auto* size = std::get_if<Scalar>(&binding);
    check(size != nullptr, "got a tensor as input ", index, ", expected a number");
    return set_result(input.node, {*size});
  }
  const auto* type = std::get_if<TensorType>(&binding);
  check(type != nullptr, "got a number as input ", index, ", expected a tensor");
  const bool is_number = input.kind == InputKind::Number;
  check(!is_number || type->sizes.empty(), "got ", *type, " as input ", index, ", expected a number");
  const ops::Val stored(program_, program_.add(prim::Input{index}, {}, {ops::stored_type(*type)})[0], is_number);
  set_result(input.node, {is_complex(type->dtype) ? ops::from_pairs(stored) : stored});
}

void Binder::bind_node(int number, const GraphNode& node) {
  try {
    const ops::Op* op = ops::find_op(node.op);
    if (op == nullptr) fail(ErrorKind::Unsupported, "Weft has no such op");
    ops::Value::List args = resolve(node.args);
    if (!op->traits.has(ops::Trait::TakesComplex)) refuse_complex(args);
    program_.set_origin(label_of(node), number);
    set_result(number, op->decompose(ops::Call(program_, *op, std::move(args))));
  } catch (const Error& error) {
    throw Error(error.kind(), text(label_of(node), ": ", error.what()), number);
  }
}

void Binder::set_result(int number, ops::Value value) {
  if (number >= std::ssize(results_)) results_.resize(number + 1);
  results_[number] = std::move(value);
}

const ops::Value& Binder::result(NodeRef node) const {
  check(node.node >= 0 && node.node < std::ssize(results_), "got a reference to node ", node.node,
        ", expected one of the graph's ", results_.size(), " nodes");
  return results_[node.node];
}

ops::Value Binder::resolve(const GraphArg& arg) const {
  if (const auto* ref = arg.get_if<NodeRef>()) return result(*ref);
  if (const auto* scalar = arg.get_if<Scalar>()) return {*scalar};
  if (const auto* string = arg.get_if<std::string>()) return {*string};
  if (const auto* dtype = arg.get_if<DType>()) return {*dtype};
  if (const auto* list = arg.get_if<GraphArg::List>()) return {resolve(*list)};
  return {};
}

ops::Value::List Binder::resolve(const GraphArg::List& args) const {
  ops::Value::List values;
  for (const GraphArg& arg : args) values.push_back(resolve(arg));
  return values;
}

}  // namespace weft
