#include "ops/gradients/internal_ops.h"

#include <algorithm>
#include <set>

#include "ops/builder/complex.h"
#include "ops/gradients/pull_back.h"
#include "ops/gradients/rematerialisation.h"
#include "ops/registry.h"

namespace weft::ops {
namespace {

bool is_broadcast(Val x) {
  return constant_of(x) || (x.made_by<prim::View>() != nullptr && x.source().count() < x.count());
}

// Equal nodes are shared, so a Reshape that moves nothing sets the new chain apart from the forward pass's.
Val rebuilt(Val x, const std::set<int>& saved) {
  if (is_broadcast(x) || x.made_by<prim::Input>() != nullptr) return x;
  if (saved.contains(x.id())) return emit_one(prim::Reshape{}, {x}, x.dtype(), x.sizes());
  const Node node = x.program().producer(x.id());
  Vals operands;
  for (const ValueId input : node.inputs) operands.push_back(rebuilt({x.program(), input}, saved));
  return map(*node.as<prim::Map>()->op, operands, x.dtype());
}

// A graph that holds both passes saves nothing, but keeps alive what the gradients read. So they read activations that
// are built again from a norm's input, which the norm's own gradient keeps alive anyway.
Value rematerialised(Value value) {
  if (auto* list = std::get_if<Value::List>(&value.value)) {
    for (Value& item : *list) item = rematerialised(std::move(item));
  }
  const auto* end = value.get_if<Val>();
  if (end == nullptr || end->is_wrapped()) return value;
  Program& program = end->program();
  std::set<int> norm_inputs;
  const auto describe = [&](int id) {
    const Val x(program, id);
    const std::vector<ValueId>& reads = program.producer(id).inputs;
    Activation found{reads, {}, is_broadcast(x) ? 0 : x.count(), byte_count(x.sizes(), x.dtype())};
    if (norm_inputs.contains(id)) found.holder = Holder::Keeper;
    if (const auto* function = x.made_by<prim::Map>()) {
      found.cost = function->op->cost;
      const auto is_statistic = [&](size_t i) { return is_broadcast({program, reads[i]}); };
      const bool is_norm = function->op->name == "fma" && is_statistic(1) && is_statistic(2);
      if (is_norm && program.producer(reads[0]).as<prim::Map>() == nullptr) norm_inputs.insert(reads[0]);
    }
    return found;
  };
  const std::set<int> saved = choose_saved(describe, {end->id()});
  return saved.contains(end->id()) ? value : Value{rebuilt(*end, saved)};
}

Pullback pullback_of(const Call& c) {
  Pullback call{std::get<Value::List>(rematerialised({c.list("arguments")}).value),
                tensors_in(rematerialised(c.value("result"))),
                c.tensors("tangents", true),
                {},
                tensors_in(c.value("draws"))};
  check(call.tangents.size() == call.results.size(), "got ", call.results.size(), " results, expected ",
        call.tangents.size(), " as when it was differentiated");
  for (size_t i = 0; i < call.results.size(); ++i) {
    expect_dtype(expect_sizes(call.tangents[i], "tangent", call.results[i].sizes()), "tangent",
                 call.results[i].dtype());
  }
  call.wanted.resize(tensors_in(c.value("arguments")).size());
  for (const int64_t place : c.integers("wanted")) {
    check(place >= 0 && place < std::ssize(call.wanted), "got ", call.wanted.size(), " tensors, expected at least ",
          place + 1, " as when it was differentiated");
    call.wanted[place] = true;
  }
  return call;
}

Value vjp(const Call& c) {
  const Vals gradients = op_gradients(c.program(), c.string("op"), pullback_of(c));
  const Vals args = tensors_in(c.value("arguments"));
  Value::List results;
  for (const int64_t i : c.integers("wanted")) {
    results.push_back({gradients[i] ? cast(gradients[i], args[i].dtype()) : zeros(args[i], args[i].sizes())});
  }
  for (const int64_t i : c.integers("wanted")) results.push_back({Scalar(static_cast<bool>(gradients[i]))});
  return {results};
}

// An op's own draws were built after its arguments, so a walk from the newest value down meets them first.
Vals latest_draws(const Call& c) {
  Program& program = c.program();
  std::set<ValueId, std::greater<>> pending;
  for (const Val x : tensors_in(c.value("result"))) pending.insert(x.id());
  Vals draws;
  while (std::ssize(draws) < c.integer("count") && !pending.empty()) {
    const ValueId id = pending.extract(pending.begin()).value();
    const Node& node = program.producer(id);
    if (node.as<prim::Random>() != nullptr) draws.emplace_back(program, id);
    pending.insert(node.inputs.begin(), node.inputs.end());
  }
  draws.resize(c.integer("count"), full(program, {0}, 0, DType::F32));  // an empty tensor draws nothing
  return draws;
}

Val unsaved(const Call& c) {
  const Val x = c.self();
  const Val nothing = emit(c.program(), kUnsavedInput, {}, {{real_type(x.dtype()), x.sizes()}})[0];
  return is_complex(x.dtype()) ? complex(nothing, nothing) : nothing;
}

}  // namespace

void add_internal_ops(Registry& table) {
  table.add(text(kVjp, "(op, arguments, result, tangents, wanted, draws)"), {Trait::Internal, Trait::TakesComplex},
            vjp);
  table.add(text(kDraws, "(result, count)"), {Trait::Internal, Trait::StopsGradient, Trait::TakesComplex},
            latest_draws);
  table.add(text(kUnsaved, "(self)"), {Trait::Internal, Trait::TakesComplex}, unsaved);
}

}  // namespace weft::ops
