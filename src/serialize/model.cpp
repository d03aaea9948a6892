#include "serialize/model.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "ops/op.h"
#include "serialize/stages.h"

namespace weft::serialize {
namespace {

void check_count(size_t count, int64_t most, std::string_view what) {
  if (std::cmp_greater(count, most)) {
    fail(ErrorKind::Memory, "too large: got ", count, " ", what, ", expected at most ", most);
  }
}

class NameSet {
 public:
  explicit NameSet(std::string_view kind) : kind_(kind) {}

  void add(const std::string& name) {
    check_count(name.size(), kLongestName, text("bytes in the name of ", kind_));
    check(!name.empty() && std::ranges::none_of(name, [](unsigned char letter) { return letter < ' '; }),
          "got an empty or unprintable name for ", kind_);
    check(names_.insert(name).second, "got '", name, "' twice as the name of ", kind_);
  }

 private:
  std::string_view kind_;
  std::set<std::string_view> names_;
};

void check_arguments(const GraphNode& node) {
  check_count(node.args.size(), kLongestList, "arguments");
  for (const GraphArg& arg : node.args) {
    const auto* list = arg.get_if<GraphArg::List>();
    if (list == nullptr) continue;
    check_count(list->size(), kLongestList, text("items in a list for ", node.op));
    // With these two rules no value is a list of lists, which could double in size at each node.
    check(node.op != "getitem", "got a list as an argument of getitem, expected an op's result");
    check(std::ranges::none_of(*list, [](const GraphArg& item) { return item.get_if<GraphArg::List>() != nullptr; }),
          "got a list inside a list as an argument of ", node.op);
  }
}

void check_graph(const Graph& graph, size_t inputs, InputKind kind, size_t outputs) {
  check(graph.inputs().size() == inputs && graph.outputs().size() == outputs, "got a graph with ",
        graph.inputs().size(), " inputs and ", graph.outputs().size(), " outputs, expected ", inputs, " and ", outputs);
  for (size_t i = 0; i < inputs; ++i) {
    check(graph.inputs()[i] == GraphInput{static_cast<int>(i), kind}, "got a graph whose input ", i,
          " is out of place or of the wrong kind");
  }
  check_count(graph.nodes().size() - inputs, kMostNodes, "nodes in a graph");
  for (size_t n = inputs; n < graph.nodes().size(); ++n) {
    const GraphNode& node = graph.nodes()[n];
    check_count(node.op.size(), kLongestName, "bytes in the name of an op");
    if (node.op.empty() || (!has_op(node.op) && node.op != kItem)) {
      fail(ErrorKind::Unsupported, "it uses the op '", node.op, "', which this release of Weft lacks");
    }
    check(kind != InputKind::Size || ops::has_trait(node.op, ops::Trait::OnSizes), "got ", node.op,
          " in a condition, expected only arithmetic on sizes");
    check_arguments(node);
  }
}

void check_variant(const Model& model, const Variant& variant) {
  const Definition& definition = *model.definition;
  check_count(variant.conditions.size(), kMostConditions, "conditions");
  size_t condition_nodes = 0;
  for (const Condition& condition : variant.conditions) {
    check_count(condition.text.size(), kLongestName, "bytes in the text of a condition");
    check_graph(condition.graph, definition.axes.size(), InputKind::Size, 1);
    condition_nodes += condition.graph.nodes().size();
  }
  check_count(condition_nodes, kMostNodes, "nodes in conditions");

  check_count(std::ranges::count(variant.graph.nodes(), kItem, &GraphNode::op), kMostItems,
              "sizes that depend on data");
  check_count(variant.outputs.size(), kMostInputs, "outputs");
  check(!variant.outputs.empty(), "got a graph with no outputs, expected at least one");
  NameSet outputs("an output");
  for (const std::string& name : variant.outputs) outputs.add(name);
  std::set<int> updated;
  for (const int weight : variant.updates) {
    check(weight >= 0 && weight < std::ssize(model.weights) && model.weights[weight].role != Role::Constant &&
              updated.insert(weight).second,
          "got an update of weight ", weight, ", expected at most one of each parameter or buffer");
  }
  check_graph(variant.graph, definition.inputs.size() + model.weights.size(), InputKind::Tensor,
              variant.outputs.size() + variant.updates.size());
}

void check_inputs(const Definition& definition) {
  check_count(definition.axes.size(), kMostAxes, "axes that may vary");
  check_count(definition.inputs.size(), kMostInputs, "inputs");
  NameSet axes("an axis");
  for (const std::string& axis : definition.axes) axes.add(axis);
  NameSet inputs("an input");
  std::set<std::string> used;
  for (const Input& input : definition.inputs) {
    inputs.add(input.name);
    check_count(input.sizes.size(), kHighestRank, text("axes in the input '", input.name, "'"));
    for (const Size& size : input.sizes) {
      if (const auto* axis = std::get_if<std::string>(&size)) {
        used.insert(*axis);
      } else {
        check(std::get<int64_t>(size) >= 0, "got a negative size for the input '", input.name, "'");
      }
    }
  }
  check(std::is_permutation(used.begin(), used.end(), definition.axes.begin(), definition.axes.end()),
        "the axes that may vary are not those that the inputs name");
}

void check_weights(const std::vector<Weight>& weights) {
  check_count(weights.size(), kMostWeights, "weights");
  NameSet names("a weight");
  for (const auto& [aliases, role, tensor] : weights) {
    check(!aliases.empty(), "got a weight with no name");
    check_count(aliases.size(), kLongestList, "names for one weight");
    for (const std::string& name : aliases) names.add(name);
    check_count(tensor.sizes().size(), kHighestRank, text("axes in the weight '", aliases[0], "'"));
    check(role != Role::Parameter || is_inexact(tensor.dtype), "got ", tensor.dtype, " for the parameter '", aliases[0],
          "', expected a floating-point dtype");
  }
}

}  // namespace

void check_model(const Model& model) {
  const Definition& definition = *model.definition;
  check_inputs(definition);
  check_weights(model.weights);
  check(!definition.inference.empty(), "got no inference graph, expected at least one");
  for (const std::vector<Variant>* variants : {&definition.inference, &definition.training}) {
    check_count(variants->size(), kMostVariants, "graphs for one mode");
    for (const Variant& variant : *variants) check_variant(model, variant);
  }
}

}  // namespace weft::serialize
