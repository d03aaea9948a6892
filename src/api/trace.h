// Turns what a function does to tensors, views and writes included, into a graph that does neither.
//
// Each tensor is a chain of views of a root, and a root has a current value: a node. A write gives the root a new
// value, which its other views then read. Tensors from outside are roots too, and where two of those overlap in memory,
// each takes in the other's writes before it is read.
#pragma once

#include <unordered_map>

#include "api/recording.h"
#include "autodiff/typed_graph.h"

namespace weft::v1::detail {

class Trace {
 public:
  enum class Use : uint8_t {
    Once,  // every Number is an input, so that the plan serves other values
    Kept,  // only Number arguments are
  };

  // While this lives, ops on this thread go to the trace.
  class Open {
   public:
    explicit Open(Trace& trace);
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;
    ~Open();
  };

  explicit Trace(Use use);
  // Null if none is open.
  static Trace* current();

  uint64_t id() const { return id_; }
  Use use() const { return use_; }
  TypedGraph& graph() { return graph_; }
  const Bindings& bindings() const { return bindings_; }

  // In what follows, `op` is for errors.

  // Makes this an argument, and points it at what stands for it.
  void bind_argument(Tensor& tensor, std::string_view op);
  void bind_argument(Number& number);
  // Raises if the trace already has another.
  void use_device(const weft::Device& device, std::string_view op);

  // The tensor as a value of this trace.
  TensorData traced(const Tensor& tensor, std::string_view op);
  NodeRef read(const Tensor& tensor, std::string_view op);
  GraphArg read(const Number& number, std::string_view op);
  GraphArg read(Scalar number);
  // `value` has the tensor's type.
  void write(const Tensor& tensor, NodeRef value, std::string_view op);

  NodeRef add(std::string_view op, const GraphArg::List& args);
  // A new tensor that holds `value`. If it leaves the trace, its axes are in `order`.
  Tensor tensor(NodeRef value, std::optional<Dims> order = {});
  // Notes a new tensor that is a value of this trace.
  void watch(const std::shared_ptr<Internals::Impl>& impl) { made_.push_back(impl); }

  // Makes all later reads of the tensor's elements pass through a node, and returns it.
  NodeRef mark(const Tensor& tensor, std::string_view op);
  // The same with a graph input, whose number it returns. Only before any op.
  int mark_input(const Tensor& tensor, std::string_view op);
  // The order of its axes in memory, if it is a whole tensor from outside.
  std::optional<Dims> order_of(const Tensor& tensor);
  // Whether the memory of this graph input is changed when the graph runs.
  bool is_changed(int input) const;

  // Its values that someone still holds.
  std::vector<Tensor> live_tensors() const;
  // Adds the graph's outputs. Call it once.
  RecordedCall finish(std::span<const Tensor> results);

 private:
  struct Root {
    NodeRef value;
    std::optional<Dims> order;
    // The rest is for a root from outside.
    std::vector<int> bindings;
    int input = -1;
    Extent extent;
    size_t writes_seen = 0;
    bool written = false;
  };
  struct Write {
    int root;
    NodeRef value;
  };

  int bind(const Tensor& tensor, std::string_view op);
  int root_of(const Tensor& tensor, std::string_view op);
  const weft::Tensor& memory(int root) const;
  NodeRef value_of(int root);
  NodeRef apply(NodeRef value, const View& view);
  NodeRef add_number(Scalar number);
  void store(int root, std::span<const View> views, NodeRef value);
  void store_unchanged(const Tensor& tensor, NodeRef value, std::string_view op);

  Use use_;
  uint64_t id_;
  const weft::Device* device_ = nullptr;
  TypedGraph graph_;
  Bindings bindings_;
  std::vector<RecordedCall::Input> inputs_;
  std::vector<Root> roots_;
  std::vector<int> input_roots_;  // for each input; -1 for a number
  std::unordered_map<const Internals::Impl*, int> captured_roots_;
  std::vector<Write> writes_;  // to roots from outside, in order
  std::vector<std::weak_ptr<Internals::Impl>> made_;
};

// Calls build(trace) with the open trace. If there is none it uses a new one, and runs that.
template <class Build>
std::vector<Tensor> evaluate(const Build& build) {
  if (Trace* const open = Trace::current()) return build(*open);
  Trace trace(Trace::Use::Once);
  const RecordedCall recording = trace.finish(build(trace));
  return recording.results_from(trace.bindings(), recording.run(trace.bindings()));
}

// Throws `error` again, with the types of the op's tensors.
[[noreturn]] void raise_with_operands(const Error& error, std::span<const TensorType> operands);

}  // namespace weft::v1::detail
