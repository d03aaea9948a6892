#include "call_graph.h"

#include <algorithm>

#include "autodiff/typed_graph.h"
#include "conversions.h"
#include "core/error.h"
#include "signature.h"

namespace weft::shim {
namespace {

// A signature's words, read into the inputs of a graph and the arguments of its op.
class CallReader {
 public:
  // With `values`, Number inputs are bound to them.
  CallReader(const Form& form, std::span<const int64_t> words, std::span<const RunValue> values = {})
      : words_(words.subspan(1)), values_(values) {
    default_dtype = next_dtype();
    for (size_t i = 0; i < form.targets.size(); ++i) {
      targets.push_back(read().is_none() ? kAbsent : static_cast<int>(inputs_.size()) - 1);
    }
    operands = {};
    has_float_tensor = false;
    for (const FormArgument& argument : form.arguments) {
      if (std::ssize(arguments) == form.main_argument) operands.main = operands.layouts.size();
      arguments.push_back(read());
      if (argument.role == Role::ResultType) dtype_at = static_cast<int>(arguments.size()) - 1;
      const auto* list = arguments.back().get_if<GraphArg::List>();
      if (list != nullptr && (form.stride_rule == StrideRule::Rolled || form.stride_rule == StrideRule::Transformed))
        note_integers(*list);
      if (form.op->place_of("left") + 1 == arguments.size())
        operands.is_left = arguments.back() != GraphArg{Scalar(false)};
      if (argument.role != Role::Indices || list == nullptr) continue;
      for (const GraphArg& index : *list) operands.is_indexed.push_back(!index.is_none());
    }
    shares_memory = next() != 0;
  }

  const Tensor& input(int index) const { return inputs_[index].tensor; }

  DType default_dtype = DType::F32;
  TypedGraph graph;
  std::vector<GraphArg> arguments;
  std::vector<int> targets;  // for each result, the input that it overwrites, or kAbsent
  Operands operands;
  int dtype_at = kAbsent;
  bool shares_memory = false;
  bool has_numbers = false;
  bool has_float_tensor = false;
  bool has_float_number = false;
  bool names_dtype = false;

 private:
  struct Input {
    NodeRef node;
    Tensor tensor;
  };

  int64_t next() {
    const int64_t word = words_.front();
    words_ = words_.subspan(1);
    return word;
  }
  DType next_dtype() { return static_cast<DType>(next()); }
  Dims next_dims(int64_t count) {
    Dims dims(count);
    for (int64_t& dim : dims) dim = next();
    return dims;
  }

  GraphArg add_input(InputKind kind, Tensor tensor) {
    const bool is_bound = kind == InputKind::Size;
    const NodeRef node = graph.add_input(kind, is_bound ? InputBinding(std::get<Scalar>(values_[inputs_.size()]))
                                                        : TensorType{tensor.dtype, tensor.sizes()});
    inputs_.push_back({node, std::move(tensor)});
    return {node};
  }

  void note_operand(const Tensor& tensor) {
    operands.layouts.push_back(tensor.layout);
    operands.dtypes.push_back(tensor.dtype);
    has_float_tensor |= is_inexact(tensor.dtype);
  }

  void note_integers(const GraphArg::List& items) {
    Dims& integers = operands.integers.emplace_back();
    for (const GraphArg& item : items) integers.push_back(item.get_if<Scalar>()->to_int());
  }

  DType next_number_dtype() {
    const DType dtype = next_dtype();
    has_float_number |= is_float(dtype);
    return dtype;
  }

  GraphArg read() {
    switch (static_cast<Token>(next())) {
      case Token::None:
        break;
      case Token::Constant: {
        const DType dtype = next_number_dtype();
        const int64_t bits = next();
        return {Scalar::load(&bits, dtype)};
      }
      case Token::String: {
        const Dims characters = next_dims(next());
        return {std::string(characters.begin(), characters.end())};
      }
      case Token::DType:
        names_dtype = true;
        return {next_dtype()};
      case Token::List: {
        GraphArg::List items(next());
        for (GraphArg& item : items) item = read();
        return {items};
      }
      case Token::Target: {
        const Input& target = inputs_[next()];
        note_operand(target.tensor);
        return {target.node};
      }
      case Token::Complex:
        return {graph.add_node("weft.complex_number", {read(), read()})};
      case Token::Conjugate:
        return {graph.add_node("_conj", {read()})};
      case Token::Negation:
        return {graph.add_node("_neg_view", {read()})};
      case Token::Tensor: {
        Tensor tensor{next_dtype(), {}, nullptr, {}};
        tensor.layout.sizes = next_dims(next());
        tensor.layout.strides = next_dims(std::ssize(tensor.sizes()));
        note_operand(tensor);
        return add_input(InputKind::Tensor, std::move(tensor));
      }
      case Token::Number: {
        const DType dtype = next_number_dtype();
        next();
        has_numbers = true;
        return add_input(values_.empty() ? InputKind::Number : InputKind::Size, {dtype, {}, nullptr, {}});
      }
      case Token::Wrapped:
        operands.layouts.emplace_back();
        return add_input(InputKind::Number, {next_number_dtype(), {}, nullptr, {}});
    }
    return {};
  }

  std::span<const int64_t> words_;
  std::span<const RunValue> values_;
  std::vector<Input> inputs_;
};

// The op's results. One that is a list stands for its only tensor, if it has one.
std::vector<NodeRef> add_op(const Form& form, CallReader& call) {
  const auto item = [&](NodeRef list, size_t i) { return call.graph.add_node("getitem", {{list}, {Scalar(i)}}); };
  const auto is_list = [&](NodeRef node) { return call.graph.type(node).get_if<NodeType::List>() != nullptr; };
  const NodeRef node = call.graph.add_node(form.op->name, call.arguments);
  if (!is_list(node)) return {node};
  std::vector<NodeRef> results;
  for (size_t i = 0; i < form.targets.size(); ++i) {
    const NodeRef result = item(node, i);
    results.push_back(is_list(result) && call.targets[i] != kAbsent ? item(result, 0) : result);
  }
  return results;
}

// Where nothing else decides it, the engine's float is float32 and PyTorch's is the default dtype.
std::vector<NodeRef> add_op_in_default_dtype(const Form& form, CallReader& call) {
  std::vector<NodeRef> results = add_op(form, call);
  if (call.default_dtype == DType::F32 || call.has_float_tensor || call.names_dtype) return results;
  const NodeType first = call.graph.type(results[0]);
  const bool gives_float = first.get_if<TensorType>() != nullptr && is_inexact(first.get_if<TensorType>()->dtype);
  if (gives_float && call.operands.layouts.empty() && call.dtype_at != kAbsent) {
    call.arguments[call.dtype_at] = {call.default_dtype};
    return add_op(form, call);
  }
  if (gives_float || (call.has_float_number && is_elementwise(form.stride_rule))) {
    fail(ErrorKind::Unsupported, "the default dtype is ", call.default_dtype);
  }
  return results;
}

void add_write(const Form& form, CallReader& call, NodeRef value, DType dtype, int input) {
  const DType wanted = call.input(input).dtype;
  if (dtype != wanted) {
    check(form.casts_to_target, form.name, ": got a tensor of dtype ", wanted, " to write to, expected ", dtype);
    check(c10::canCast(torch_dtype(dtype), torch_dtype(wanted)), form.name, ": result type ",
          c10::toString(torch_dtype(dtype)), " can't be cast to the desired output type ",
          c10::toString(torch_dtype(wanted)));
    value = call.graph.add_node("_to_copy", {{value}, {wanted}});
  }
  call.graph.add_output({.value = value, .overwrites_input = input, .writes_directly = !call.shares_memory});
}

bool holds_node(const GraphArg::List& arguments, NodeRef node) {
  return std::ranges::any_of(arguments, [&](const GraphArg& argument) {
    const auto* list = argument.get_if<GraphArg::List>();
    return list != nullptr ? holds_node(*list, node) : argument == GraphArg{node};
  });
}

bool is_read(const CallReader& call, int input) {
  return holds_node(call.arguments, NodeRef{call.graph.graph().inputs()[input].node});
}

PreparedCall make_graph(const Form& form, CallReader& call) {
  PreparedCall prepared;
  const std::vector<NodeRef> results = add_op_in_default_dtype(form, call);
  for (size_t i = 0; i < results.size(); ++i) {
    const NodeType result = call.graph.type(results[i]);
    const auto* type = result.get_if<TensorType>();
    std::optional<Layout>& layout = prepared.results.emplace_back();
    if (type == nullptr) continue;
    layout = result_layout(form.stride_rule, type->dtype, type->sizes, call.operands);
    const int target = call.targets[i];
    if (target == kAbsent) {
      call.graph.add_output({.value = results[i], .order = axes_by_stride(layout->strides)});
    } else if (call.input(target).sizes() == type->sizes) {
      add_write(form, call, results[i], type->dtype, target);
    } else {
      check(form.targets[i] >= form.first_out && !is_read(call, target), form.name, ": output with shape ",
            call.input(target).sizes(), " doesn't match the broadcast shape ", type->sizes);
      prepared.status = PreparedCall::Status::NeedsResize;
    }
  }
  prepared.graph = std::make_shared<const Graph>(call.graph.graph());
  return prepared;
}

}  // namespace

PreparedCall make_call(const Form& form, std::span<const int64_t> words, std::span<const RunValue> inputs) {
  CallReader call(form, words);
  try {
    if (call.has_numbers) {
      CallReader with_values(form, words, inputs);
      add_op(form, with_values);
    }
    return make_graph(form, call);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
    return {call.has_numbers ? PreparedCall::Status::NeedsConstants : PreparedCall::Status::Unsupported,
            error.what(),
            {},
            {}};
  }
}

}  // namespace weft::shim
