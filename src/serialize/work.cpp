#include "serialize/work.h"

#include <algorithm>

#include "core/error.h"
#include "passes/binder.h"
#include "passes/problem.h"
#include "serialize/model.h"

namespace weft::serialize {
namespace {

// In doubles, which cannot overflow here.
template <class Sizes>
double volume(const Sizes& sizes) {
  double product = 1;
  for (const int64_t size : sizes) product *= static_cast<double>(size);
  return product;
}

// Kernels keep tables, or take turns, for each position that a window can reach and for each phase of its stride.
template <class Window>
double window_work(const Window& window, const Dims& image, const Spatial& kernel) {
  double reach = 1;
  for (size_t d = 0; d < 3; ++d) {
    reach *= static_cast<double>(image[d + 2]) + 2.0 * window.padding[d] + window.stride[d] +
             static_cast<double>(window.dilation[d]) * (kernel[d] - 1);
  }
  return kElementWork * reach * image[0] * image[1];
}

double convolution_work(const prim::ConvGeometry& geometry, const Dims& x, const Dims& weight, const Dims& y) {
  const double positions = volume(y) / std::max<int64_t>(y[1], 1);
  return positions * volume(weight) + window_work(geometry, x, {weight[2], weight[3], weight[4]});
}

double pool_work(const prim::PoolWindow& window, const Dims& x, const Dims& y) {
  if (!window.adaptive) return volume(y) * volume(window.kernel) + window_work(window, x, window.kernel);
  double overlaps = static_cast<double>(x[0]) * x[1];
  for (size_t d = 2; d < 5; ++d) overlaps *= static_cast<double>(x[d]) + y[d];
  return overlaps;
}

// What a kernel does besides reading and writing its operands once.
double kernel_work(const Program& program, const Node& node) {
  const auto in = [&](size_t i) -> const Dims& { return program.type(node.inputs[i]).sizes; };
  const Dims& out = program.type(node.outputs[0]).sizes;
  if (is_matrix_product(node.primitive)) return volume(out) * in(0).back();
  if (is_any_of<prim::Attention, prim::LiveAttention>(node)) return (volume(in(0)) + volume(out)) * in(1)[2];
  if (is_any_of<prim::AttentionBackward>(node)) return 3 * (volume(in(0)) + volume(in(1))) * in(2)[2];
  if (const auto* routine = node.as<prim::Routine>()) return routine->work;
  if (is_any_of<prim::Sort>(node)) return 32 * kElementWork * volume(in(0));
  if (const auto* conv = node.as<prim::Conv>()) return convolution_work(conv->geometry, in(0), in(1), out);
  if (const auto* conv = node.as<prim::ConvInputGrad>()) return convolution_work(conv->geometry, out, in(1), in(0));
  if (const auto* conv = node.as<prim::ConvWeightGrad>()) return convolution_work(conv->geometry, in(0), out, in(1));
  if (const auto* pool = node.as<prim::MaxPool>()) return pool_work(pool->window, in(0), out);
  if (const auto* pool = node.as<prim::SumPool>()) return pool_work(pool->window, in(0), out);
  if (const auto* pool = node.as<prim::MaxPoolBackward>()) return pool_work(pool->window, out, in(0));
  if (const auto* pool = node.as<prim::SumPoolBackward>()) return pool_work(pool->window, out, in(0));
  return 0;
}

template <class... Parts>
void check_limit(bool is_within, const Parts&... parts) {
  if (!is_within) fail(ErrorKind::Memory, "too large: ", parts...);
}

// Follows a program as it grows.
class WorkMeter {
 public:
  explicit WorkMeter(int64_t most_work) : most_work_(most_work) {}

  void catch_up(const Program& program, std::string_view op) {
    check_limit(std::ssize(program.nodes()) <= kMostPrimitives, "the graph has more than ", kMostPrimitives,
                " primitives");
    view_depths_.resize(program.value_count());
    for (; seen_ < program.nodes().size(); ++seen_) {
      const Node& node = program.nodes()[seen_];
      for (const ValueId output : node.outputs) {
        const TensorType& type = program.type(output);
        // An empty tensor's other sizes still reach the planner's arithmetic.
        Dims sizes = type.sizes;
        std::ranges::replace(sizes, 0, 1);
        check_limit(element_count(sizes) <= kMostElements, op, " makes ", type, ", expected at most ", kMostElements,
                    " elements");
      }
      if (is_view(node)) {
        view_depths_[node.outputs[0]] = view_depths_[node.inputs[0]] + 1;
        check_limit(view_depths_[node.outputs[0]] <= kLongestViewChain, op, " follows more than ", kLongestViewChain,
                    " other views");
      } else if (!is_any_of<prim::Input>(node)) {
        for (const ValueId input : node.inputs) add_elements(program.type(input));
        for (const ValueId output : node.outputs) add_elements(program.type(output));
        add(kernel_work(program, node));
      }
    }
  }

  void add_elements(const TensorType& type) { add(kElementWork * volume(type.sizes)); }

 private:
  void add(double work) {
    work_ += work;
    check_limit(work_ <= static_cast<double>(most_work_), "one call needs more than the work of ", most_work_,
                " multiply-adds");
  }

  int64_t most_work_;
  double work_ = 0;
  size_t seen_ = 0;
  std::vector<int64_t> view_depths_;
};

// A plan keeps each constant under a copy of the nodes that make it, which is quadratic for a chain of them that is
// read at every link. This bounds those copies.
int64_t recipe_nodes(const Program& program, int first_weight) {
  constexpr int64_t kVaries = -1;
  std::vector<int64_t> sizes(program.value_count());
  std::vector<bool> counted(sizes.size());
  int64_t constants = 0;
  int64_t total = 0;
  for (const Node& node : program.nodes()) {
    const auto* input = node.as<prim::Input>();
    const bool varies = (input != nullptr && input->index < first_weight) || is_any_of<prim::Random>(node) ||
                        std::ranges::any_of(node.inputs, [&](ValueId value) { return sizes[value] == kVaries; });
    int64_t size = 1;
    for (const ValueId value : node.inputs) {
      if (sizes[value] == kVaries) continue;
      size += sizes[value];
      if (varies && !counted[value]) total += sizes[value];
      if (varies) counted[value] = true;
    }
    for (const ValueId value : node.outputs) sizes[value] = varies ? kVaries : std::min(size, ++constants);
  }
  return total;
}

// Each reference to a list copies it, so only getitem may hold one.
void refuse_lists(const GraphNode& node, const GraphArg::List& args, const Binder& binder) {
  for (const GraphArg& arg : args) {
    if (const auto* items = arg.get_if<GraphArg::List>()) refuse_lists(node, *items, binder);
    const auto* ref = arg.get_if<NodeRef>();
    const bool is_list = ref != nullptr && binder.result(*ref).get_if<ops::Value::List>() != nullptr;
    check(!is_list || (node.op == "getitem" && &arg == node.args.data()), node.op,
          ": got all of an op's results as an argument, expected one that getitem took");
  }
}

void check_result(const ops::Value& result, std::string_view op) {
  if (const auto* tensor = result.get_if<ops::Val>()) {
    check_limit(tensor->rank() <= kHighestRank, op, " gives ", tensor->rank(), " axes, expected at most ",
                kHighestRank);
  } else if (const auto* items = result.get_if<ops::Value::List>()) {
    check_limit(std::ssize(*items) <= kLongestList, op, " gives ", items->size(), " results, expected at most ",
                kLongestList);
    for (const ops::Value& item : *items) check_result(item, op);
  }
}

}  // namespace

Demands check_work(const Graph& graph, std::span<const InputBinding> inputs, int first_weight, int64_t most_work) {
  Binder binder;
  WorkMeter meter(most_work);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    binder.bind_input(i, {i, std::holds_alternative<Scalar>(inputs[i]) ? InputKind::Size : InputKind::Tensor},
                      inputs[i]);
  }
  meter.catch_up(binder.program(), "an input");
  for (auto n = static_cast<int>(inputs.size()); n < std::ssize(graph.nodes()); ++n) {
    const GraphNode& node = graph.nodes()[n];
    refuse_lists(node, node.args, binder);
    binder.bind_node(n, node);
    check_result(binder.result({n}), node.op);
    meter.catch_up(binder.program(), node.op);
  }

  Demands demands{{}, binder.program().is_random(), recipe_nodes(binder.program(), first_weight) <= kMostPrimitives};
  for (const GraphOutput& output : graph.outputs()) {
    if (const auto* number = binder.result(output.value).get_if<Scalar>()) {
      demands.outputs.emplace_back(*number);
      continue;
    }
    const auto* tensor = binder.result(output.value).get_if<ops::Val>();
    check(tensor != nullptr, graph.nodes()[output.value.node].op, ": its result is an output, expected a tensor");
    meter.add_elements(
        std::get<TensorType>(demands.outputs.emplace_back(TensorType{tensor->dtype(), tensor->sizes()})));
  }
  return demands;
}

}  // namespace weft::serialize
