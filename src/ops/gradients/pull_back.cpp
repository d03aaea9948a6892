#include "ops/gradients/pull_back.h"

#include <algorithm>
#include <cmath>

#include "ops/builder/complex.h"
#include "ops/compose.h"
#include "ops/element_ops.h"
#include "ops/gradients/internal_ops.h"
#include "ops/gradients/primitive_rules.h"

namespace weft::ops {
namespace {

Val in_compute_type(Val x) { return cast(x, compute_type(x.dtype())); }

// Zero wherever the mask is false, whatever the value is there. The mask is applied as late as it can be, so that an
// infinite slope in a branch that `where` did not take gives 0 and not NaN.
struct MaskedTangent {
  Val value;
  Val mask{};

  Val resolved() const { return mask ? where(mask, value, 0) : value; }

  MaskedTangent only_where(Val holds) const { return {value, mask ? mask & holds : holds}; }

  template <class Move>
  MaskedTangent moved(const Move& move) const {
    return {move(value), mask ? move(mask) : mask};
  }

  void add(const MaskedTangent& other) {
    if (!value) {
      *this = other;
    } else if (mask.id() == other.mask.id()) {
      value = value + other.value;
    } else {
      *this = {resolved() + other.resolved()};
    }
  }
};

Slopes slopes_of(const ElementOp& function) {
  for (const ElementEntry& entry : element_entries()) {
    if (&entry.op == &function && entry.slopes != nullptr) return entry.slopes;
  }
  fail(ErrorKind::Unsupported, "the derivative of ", function.name, " is not known");
}

// The tape gives the structure. All values are built in the caller's program, where they meet the forward call's.
class ReverseSweep {
 public:
  ReverseSweep(Program& program, const Tape& tape, const Pullback& call)
      : program_(program), tape_(tape), call_(call), nodes_(tape.nodes()), states_(tape.program().value_count()) {}

  Vals run() {
    const Vals args = tensors_in({call_.args});
    for (size_t i = 0; i < args.size(); ++i) {
      const Val x(program_, args[i].id());
      states_[i].value = is_complex(x.dtype()) ? to_pairs(x) : x;
      states_[i].is_active = call_.wanted[i] && is_inexact(x.dtype());
    }
    replay();
    for (size_t i = 0; i < call_.tangents.size(); ++i) add(tape_.results()[i].id(), {call_.tangents[i]});
    std::for_each(nodes_.rbegin(), nodes_.rend(), [&](const Node* node) {
      if (node->as<prim::Input>() == nullptr) visit(*node);
    });
    Vals gradients;
    for (int i = 0; i < std::ssize(args); ++i) {
      const Val gradient = total_tangent(i).resolved();
      gradients.push_back(gradient && is_complex(args[i].dtype()) ? from_pairs(gradient) : gradient);
    }
    return gradients;
  }

 private:
  struct State {
    Val value;
    bool is_active = false;  // it is a float that depends on a wanted argument
    MaskedTangent tangent;
    std::vector<ViewTangent> views;
  };

  const TensorType& type(ValueId id) const { return tape_.program().type(id); }

  Vals values(const std::vector<ValueId>& ids) const {
    Vals found;
    for (const ValueId id : ids) found.push_back(states_[id].value);
    return found;
  }

  // Builds the tape's nodes again. Those that the gradients do not read are dead code.
  void replay() {
    for (size_t i = 0; i < call_.results.size(); ++i) {
      Val& value = states_[tape_.results()[i].id()].value;
      if (!value) value = call_.results[i];
    }
    int64_t draws_left = tape_.draw_count();
    for (const Node* node : nodes_) {
      if (node->as<prim::Input>() != nullptr) continue;
      const Vals outputs = node->as<prim::Random>() != nullptr ? Vals{draw(*node, --draws_left)} : rebuilt(*node);
      const bool is_active = std::ranges::any_of(node->inputs, [&](ValueId id) { return states_[id].is_active; });
      for (size_t i = 0; i < outputs.size(); ++i) {
        State& state = states_[node->outputs[i]];
        if (!state.value) state.value = outputs[i];
        state.is_active = is_active && is_inexact(outputs[i].dtype());
      }
    }
  }

  Val draw(const Node& node, int64_t index) const {
    const TensorType& drawn = type(node.outputs[0]);
    const bool is_given = index < std::ssize(call_.draws) && call_.draws[index].sizes() == drawn.sizes;
    return is_given ? call_.draws[index] : emit(program_, kUnsavedInput, {}, {drawn})[0];
  }

  Vals rebuilt(const Node& node) const {
    const Vals in = values(node.inputs);
    std::vector<TensorType> types;
    types.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) types.push_back(type(output));
    if (const auto* affine = node.as<prim::View>()) return {view(in[0], {affine->map, types[0].sizes})};
    if (const auto* function = node.as<prim::Map>()) return {map(*function->op, in, types[0].dtype)};
    if (node.as<prim::Reshape>() != nullptr) return {reshape(in[0], types[0].sizes)};
    if (node.as<prim::Cast>() != nullptr && in[0].dtype() != types[0].dtype) return {cast(in[0], types[0].dtype)};
    return emit(program_, node.primitive, in, types);
  }

  void add(ValueId id, MaskedTangent tangent) {
    if (!tangent.value || !states_[id].is_active || tangent.value.count() == 0) return;
    tangent.value = cast(tangent.value, compute_type(type(id).dtype));
    states_[id].tangent.add(tangent);
  }

  MaskedTangent total_tangent(ValueId id) {
    State& state = states_[id];
    if (!state.views.empty()) add(id, {gradient_of_views(state.views, type(id).sizes)});
    return state.tangent;
  }

  void visit(const Node& node) {
    std::vector<MaskedTangent> tangents;
    tangents.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) tangents.push_back(total_tangent(output));
    if (std::ranges::none_of(tangents, [](const MaskedTangent& t) { return static_cast<bool>(t.value); })) return;

    const ValueId source = node.inputs[0];
    if (const auto* function = node.as<prim::Map>()) return through_map(*function->op, node, tangents[0]);
    if (const auto* affine = node.as<prim::View>()) return through_view(affine->map, source, tangents[0]);
    if (node.as<prim::Cast>() != nullptr) return add(source, tangents[0]);
    if (node.as<prim::Reshape>() != nullptr) {
      return add(source, tangents[0].moved([&](Val x) { return reshape(x, type(source).sizes); }));
    }
    through_rule(node, tangents);
  }

  // A root of what the op has itself computed is a norm, a distance or a deviation. Those have the subgradient 0 at 0,
  // where a root's slope is infinite.
  bool is_inner_root(const ElementOp& function, const Node& node) const {
    if (function.name != "sqrt" && function.name != "pow") return false;
    const Node* source = &tape_.program().producer(node.inputs[0]);
    while (is_any_of<prim::Cast, prim::View>(source->primitive)) source = &tape_.program().producer(source->inputs[0]);
    return source->as<prim::Input>() == nullptr;
  }

  void through_map(const ElementOp& function, const Node& node, MaskedTangent tangent) {
    const Val y = in_compute_type(states_[node.outputs[0]].value);
    if (is_inner_root(function, node)) tangent = tangent.only_where(ne(y, 0));
    Vals in = values(node.inputs);
    const DType compute = compute_type(in.back().dtype());
    for (Val& x : in) x = x.dtype() == DType::Bool && function.name == "where" ? x : cast(x, compute);
    in.resize(3);
    const std::vector<Operand> slopes = slopes_of(function)(in[0], in[1], in[2], y);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Val slope = slopes[i].value;
      if (!states_[node.inputs[i]].is_active || (!slope && slopes[i].literal.to_double() == 0)) continue;
      if (!slope && std::isnan(slopes[i].literal.to_double())) {
        fail(ErrorKind::Unsupported, "the derivative of ", function.name, " by operand ", i, " is not known");
      }
      if (slope && slope.dtype() == DType::Bool) {
        add(node.inputs[i], tangent.only_where(slope));
      } else {
        add(node.inputs[i], {tangent.value * slopes[i], tangent.mask});
      }
    }
  }

  void through_view(const AffineMap& map, ValueId source, const MaskedTangent& tangent) {
    if (const std::optional<Placement> inverse = inverse_view({map, tangent.value.sizes()}, type(source).sizes)) {
      add(source, tangent.moved([&](Val x) { return view(x, *inverse); }));
    } else {
      states_[source].views.push_back({map, tangent.resolved()});
    }
  }

  void through_rule(const Node& node, const std::vector<MaskedTangent>& tangents) {
    NodeTangents at{values(node.inputs), values(node.outputs), {}, {}};
    for (const MaskedTangent& tangent : tangents) at.tangents.push_back(tangent.resolved());
    for (const ValueId input : node.inputs) at.wanted.push_back(states_[input].is_active);
    const Vals gradients = std::visit(
        [&](const auto& primitive) {
          if constexpr (requires { input_gradients(primitive, at); }) {
            return input_gradients(primitive, at);
          } else {
            return Vals{};  // it has no inputs, or visit() has taken it
          }
        },
        node.primitive);
    for (size_t i = 0; i < gradients.size(); ++i) add(node.inputs[i], {gradients[i]});
  }

  Program& program_;
  const Tape& tape_;
  const Pullback& call_;
  std::vector<const Node*> nodes_;
  std::vector<State> states_;  // for each value of the tape, of which the arguments are the first
};

// From a gradient for each argument to one for each tensor among them. Nothing if a wanted one is missing.
std::optional<Vals> for_each_tensor(const Pullback& call, const Vals& by_argument) {
  Vals gradients;
  for (size_t i = 0; i < call.args.size(); ++i) {
    for (const Val x : tensors_in(call.args[i])) {
      Val& gradient = gradients.emplace_back();
      if (!call.wanted[gradients.size() - 1]) continue;
      if (i >= by_argument.size() || !by_argument[i]) return std::nullopt;
      gradient = (by_argument[i].count() != x.count() ? sum_to : reshape)(by_argument[i], x.sizes());
    }
  }
  return gradients;
}

}  // namespace

Vals pull_back(Program& program, const Function& function, const Pullback& call) {
  const Tape tape(function, call.args);
  const Vals& results = tape.results();
  check(call.tangents.size() == results.size(), "got ", call.tangents.size(), " tangents, expected ", results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    expect_sizes(call.tangents[i], "tangent", results[i].sizes());
    if (i < call.results.size()) {
      expect_dtype(expect_sizes(call.results[i], "result", results[i].sizes()), "result", results[i].dtype());
    }
  }
  return ReverseSweep(program, tape, call).run();
}

Vals op_gradients(Program& program, Name name, const Pullback& call) {
  const Op* op = find_op(name);
  const auto tangents = std::ranges::count_if(call.tangents, [](Val x) { return static_cast<bool>(x); });
  if (op != nullptr && op->traits.gradient != nullptr && tangents > 0 &&
      (op->traits.has(Trait::TakesAllTangents) || (call.tangents[0] && tangents == 1))) {
    const Vals by_argument = op->traits.gradient({{program, *op, call.args}, call.results, call.tangents});
    if (std::optional<Vals> gradients = for_each_tensor(call, by_argument)) return *gradients;
  }
  return pull_back(program, op_function(name), call);
}

}  // namespace weft::ops
