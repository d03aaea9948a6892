#include "ops/compose.h"

#include "ops/gradients/tape.h"

namespace weft::ops {
namespace {

Value decompose_other(const Call& caller, std::string_view name, std::initializer_list<Given> args) {
  Value::List values;
  for (const Given& arg : args) values.push_back(arg.value);
  return run_op(caller.program(), name, std::move(values));
}

Val tensor_or_absent(const Value& value) { return value.is_none() ? Val{} : std::get<Val>(value.value); }

}  // namespace

Value run_op(Program& program, std::string_view name, Value::List args) {
  const Op* op = find_op(name);
  check(op != nullptr, "there is no op named ", name);
  return op->decompose(Call(program, *op, std::move(args)));
}

Given::Given(const Dims& integers) {
  auto& items = value.value.emplace<Value::List>();
  for (const int64_t integer : integers) items.push_back({Scalar(integer)});
}

Given::Given(const Vals& tensors) {
  auto& items = value.value.emplace<Value::List>();
  for (const Val x : tensors) items.push_back(Given(x).value);
}

Val call_op(const Call& caller, std::string_view name, std::initializer_list<Given> args) {
  return tensor_or_absent(decompose_other(caller, name, args));
}

Vals call_op_for_list(const Call& caller, std::string_view name, std::initializer_list<Given> args) {
  const Value list = decompose_other(caller, name, args);
  Vals results;
  for (const Value& item : std::get<Value::List>(list.value)) results.push_back(tensor_or_absent(item));
  return results;
}

Vals Forward::backward(std::initializer_list<std::pair<Name, Given>> given) const {
  const Op& rule = has("backward") ? *op().related("backward") : *find_op(op().name + "_backward");
  Value::List args;
  for (const Name name : rule.arguments) {
    Value& arg = args.emplace_back(has(name) ? value(name) : Value{});
    if (name == "grad") arg = Given(g).value;
    if (name == "output_mask") arg = Given(Dims{1, 1, 1}).value;
  }
  for (const auto& [name, arg] : given) args.at(rule.place_of(name)) = arg.value;
  return tensors_in(rule.decompose(Call(program(), rule, std::move(args))));
}

}  // namespace weft::ops
