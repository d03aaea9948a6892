// Ops by name, whose results are returned or written in place.
#include <algorithm>

#include "api/trace.h"
#include "ops/call.h"
#include "ops/op.h"

namespace weft::v1 {
namespace detail {
namespace {

GraphArg lowered(Trace& trace, std::string_view op, const Arg& arg);

GraphArg::List lowered(Trace& trace, std::string_view op, const std::vector<Arg>& args) {
  GraphArg::List list;
  list.reserve(args.size());
  for (const Arg& arg : args) list.push_back(lowered(trace, op, arg));
  return list;
}

GraphArg lowered(Trace& trace, std::string_view op, const Arg& arg) {
  const auto& value = Internals::value(arg);
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    return tensor->defined() ? GraphArg{trace.read(*tensor, op)} : GraphArg{};
  }
  if (const auto* number = std::get_if<Number>(&value)) return trace.read(*number, op);
  if (const auto* literal = std::get_if<Internals::Literal>(&value)) return {Internals::scalar(literal->number)};
  if (const auto* string = std::get_if<std::string>(&value)) return {*string};
  if (const auto* list = std::get_if<std::vector<Arg>>(&value)) return {lowered(trace, op, *list)};
  const DType dtype = std::get<DType>(value);
  check(is_dtype(dtype), op, ": got dtype ", static_cast<int>(dtype), ", expected one of DType's");
  return {dtype};
}

Tensor result_of(Trace& trace, std::string_view op, NodeRef node) {
  const NodeType type = trace.graph().type(node);
  if (type.is_none()) return {};
  check(type.get_if<NodeType::List>() == nullptr, op, ": it has several results, so it needs call_all()");
  check(type.get_if<TensorType>() != nullptr, op, ": it gives a number, expected an op that gives tensors");
  return trace.tensor(node);
}

std::vector<Tensor> call_op(std::string_view op, const std::vector<Arg>& args, const std::optional<Device>& device,
                            bool takes_list) {
  if (!has_op(op)) fail(ErrorKind::Unsupported, op, ": Weft has no such op");
  return evaluate([&](Trace& trace) {
    if (device) trace.use_device(Internals::engine(*device), op);
    const NodeRef node = trace.add(op, lowered(trace, op, args));
    const NodeType type = trace.graph().type(node);
    const auto* list = type.get_if<NodeType::List>();
    if (list == nullptr || !takes_list) return std::vector{result_of(trace, op, node)};
    std::vector<Tensor> results;
    for (size_t i = 0; i < list->size(); ++i) {
      results.push_back(result_of(trace, op, trace.add("getitem", {{node}, {Scalar(i)}})));
    }
    return results;
  });
}

// Writes op(target, operands...) to the target. `name` is for errors.
const Tensor& update(const Tensor& target, std::string_view name, std::string_view op, std::vector<Arg> operands) {
  operands.insert(operands.begin(), target);
  evaluate([&](Trace& trace) {
    const TensorType type = data_of(target, name).type();
    const GraphArg::List args = lowered(trace, name, operands);
    NodeRef value = trace.add(op, args);
    if (const TensorType given = *trace.graph().type(value).get_if<TensorType>(); given != type) {
      check(given.sizes == type.sizes && category(given.dtype) <= category(type.dtype), name, ": got a ", given,
            " as the result, expected one that fits the ", type, " that it is written to");
      value = trace.add("_to_copy", {{value}, {type.dtype}});
    }
    trace.write(target, value, name);
    return std::vector<Tensor>{};
  });
  return target;
}

}  // namespace

const Number& within_range(const Number& number, DType dtype, std::string_view op) {
  if (Internals::trace(number) != 0) return number;
  try {
    Program scratch;
    ops::fill_value(ops::number(scratch, Internals::scalar(number)), dtype);
  } catch (const Error& error) {
    fail(error.kind(), op, ": ", error.what());
  }
  return number;
}

}  // namespace detail

Tensor call(std::string_view op, const std::vector<Arg>& args, const std::optional<Device>& device) {
  return detail::call_op(op, args, device, false)[0];
}

std::vector<Tensor> call_all(std::string_view op, const std::vector<Arg>& args, const std::optional<Device>& device) {
  return detail::call_op(op, args, device, true);
}

Tensor Tensor::clone(const Dims& order) const {
  const Dims axes = identity_order(detail::data_of(*this, "clone").sizes().size());
  check(order.empty() || std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end()),
        "clone: got the order ", order, " for sizes ", sizes(), ", expected a permutation of ", axes);
  return detail::evaluate([&](detail::Trace& trace) {
    return std::vector{trace.tensor(trace.read(*this, "clone"), order.empty() ? axes : order)};
  })[0];
}

Tensor Tensor::to(DType dtype) const { return dtype == this->dtype() ? *this : call("_to_copy", {*this, dtype}); }

const Tensor& Tensor::copy_(const Tensor& source) const {
  detail::data_of(source, "copy_");
  return detail::update(*this, "copy_", "copy", {source.to(device())});
}

const Tensor& Tensor::fill_(const Number& value) const {
  return detail::update(*this, "fill_", "fill.Scalar", {detail::within_range(value, dtype(), "fill_")});
}

const Tensor& operator+=(const Tensor& x, const Operand& other) {
  return detail::update(x, "add_", "add.Tensor", {other, 1});
}

const Tensor& operator-=(const Tensor& x, const Operand& other) {
  return detail::update(x, "sub_", "sub.Tensor", {other, 1});
}

const Tensor& operator*=(const Tensor& x, const Operand& other) {
  return detail::update(x, "mul_", "mul.Tensor", {other});
}

const Tensor& operator/=(const Tensor& x, const Operand& other) {
  return detail::update(x, "div_", "div.Tensor", {other});
}

}  // namespace weft::v1
