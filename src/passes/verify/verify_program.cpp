#include <algorithm>

#include "ops/quantization.h"
#include "passes/verify/footprint.h"
#include "passes/verify/verify.h"

namespace weft {
namespace {

constexpr size_t kImageRank = 5;
constexpr size_t kHeadsRank = 4;

// The contracts of graph/primitives.h, as far as an access could leave its tensor or miss an element without them.
class NodeVerifier {
 public:
  NodeVerifier(const Problem& problem, const Node& node) : problem_(problem), node_(node) {}

  void operator()(const prim::Input& input) const {
    expect_counts(0, 1);
    verify(input.index >= 0 && input.index < std::ssize(problem_.inputs), "is not one of the graph's inputs");
    const ProblemInput& given = problem_.inputs[input.index];
    verify(output_type().dtype == given.dtype && out() == given.layout.sizes, "differs from the graph's input");
  }
  void operator()(const prim::Constant&) const { expect_counts(0, 1); }
  void operator()(const prim::Iota&) const { expect_counts(0, 1); }
  void operator()(const prim::Random&) const { expect_counts(0, 1); }
  void operator()(const prim::Map& map) const { expect_element_wise(map.op->arity); }
  void operator()(const prim::Cast&) const { expect_element_wise(1); }
  void operator()(const prim::Scan& scan) const {
    expect_element_wise(1);
    expect_axis(scan.axis);
  }

  void operator()(const prim::View& view) const {
    expect_counts(1, 1);
    expect_one_dtype();
    expect_inside(view.map, out(), in(0));
  }

  void operator()(const prim::Reshape&) const {
    expect_counts(1, 1);
    expect_one_dtype();
    verify(element_count(in(0)) == element_count(out()), "changes the number of elements");
  }

  void operator()(const prim::Reduce& reduce) const {
    expect_counts(1, reduce.kind == prim::Reduction::Moments ? 2 : 1);
    expect_one_dtype();
    const auto is_kept_or_reduced = [](int64_t from, int64_t to) { return from > 0 && (to == from || to == 1); };
    verify(std::ranges::equal(in(0), out(), is_kept_or_reduced), "has sizes that no reduction gives");
  }

  void operator()(const prim::Assemble& assemble) const {
    expect_counts(assemble.places.size(), 1);
    expect_one_dtype();
    const Access whole = Access::of(Layout::contiguous(out()));
    WriteCover cover{Footprint(whole)};
    for (size_t i = 0; i < assemble.places.size(); ++i) {
      expect_inside(assemble.places[i], in(i), out());
      if (const std::optional<Access> part = whole.viewed(assemble.places[i], in(i))) cover.add(Footprint(*part));
    }
    verify(cover.is_whole(), "has parts that do not cover it");
  }

  void operator()(const prim::MatMul&) const {
    const size_t rank = out().size();
    expect_counts(rank == 2 && has_row_count() ? 3 : 2, 1);
    verify(rank >= 2 && in(0).size() == rank, "is not a matrix");
    Dims left = out();
    Dims right = out();
    left[rank - 1] = right[rank - 2] = in(0).back();
    verify(in(0) == left && in(1) == right, "has sizes that do not multiply");
  }

  void operator()(const prim::QuantizedMatMul& product) const {
    const size_t operands = node_.inputs.size() - (has_row_count() ? 1 : 0);
    verify(operands == 3 || (operands == 4 && product.activations == prim::Activations::Exact && in(3) == in(2)),
           "has other operands than codes, scales and offsets");
    verify(in(0).size() == 2 && in(1).size() == 4 && in(2).size() == 3 && out().size() == 2, "has a wrong rank");
    const int64_t panels = ceil_div(out()[1], kPanelColumns);
    const int64_t depth = round_up(in(0)[1], kBlockDepth);
    verify(size_of(input_type(1).dtype) == 1 && out()[0] == in(0)[0] &&
               in(1) == Dims{panels, depth / depth_of_quad(input_type(1).dtype), kPanelColumns, kQuad} &&
               in(2) == Dims{panels, in(2)[1], kPanelColumns} && in(2)[1] > 0 && depth / kBlockDepth % in(2)[1] == 0,
           "has sizes that do not multiply");
  }

  void operator()(const prim::Conv& conv) const {
    expect_counts(2, 1);
    expect_convolution(conv.geometry, in(0), in(1), out());
  }
  void operator()(const prim::ConvInputGrad& conv) const {
    expect_counts(2, 1);
    expect_convolution(conv.geometry, out(), in(1), in(0));
  }
  void operator()(const prim::ConvWeightGrad& conv) const {
    expect_counts(2, 1);
    expect_convolution(conv.geometry, in(0), out(), in(1));
  }

  void operator()(const prim::Attention& attention) const {
    expect_counts(
        std::clamp<size_t>(node_.inputs.size() - attention.rule.extra_inputs(), 3, 4) + attention.rule.extra_inputs(),
        2);
    expect_attention(0, out(0), out(1), 3);
  }
  void operator()(const prim::LiveAttention&) const {
    expect_counts(node_.inputs.size() == 6 ? 6 : 5, 1);
    verify(is_count(3) && is_count(4) && !out().empty(), "lacks a count");
    expect_attention(0, out(), Dims(out().begin(), out().end() - 1), 5);
  }
  void operator()(const prim::AttentionBackward& attention) const {
    expect_counts(
        std::clamp<size_t>(node_.inputs.size() - attention.rule.extra_inputs(), 6, 7) + attention.rule.extra_inputs(),
        3);
    expect_attention(1, in(4), in(5), 6);
    verify(in(0) == in(4) && out(0) == in(1) && out(1) == in(2) && out(2) == in(3), "has a gradient of other sizes");
  }

  void operator()(const prim::MaxPool&) const { expect_pool(1, 2); }
  void operator()(const prim::MaxPoolBackward&) const { expect_pool(2, 1); }
  void operator()(const prim::SumPool&) const { expect_pool(1, 1); }
  void operator()(const prim::SumPoolBackward&) const { expect_pool(1, 1); }

  void operator()(const prim::Gather& gather) const {
    expect_counts(1 + gather.indexing.indexed.size(), 1);
    expect_indexing(gather.indexing, out(), 1);
  }
  void operator()(const prim::Scatter& scatter) const {
    expect_counts(2 + scatter.indexing.indexed.size(), 1);
    verify(input_type(0) == output_type() && input_type(1).dtype == output_type().dtype, "differs from its table");
    expect_indexing(scatter.indexing, in(1), 2);
  }

  void operator()(const prim::Sort& sort) const {
    expect_counts(1, 2);
    expect_rank(in(0).size());
    expect_axis(sort.axis);
    Dims first = in(0);
    first[sort.axis] = std::min(first[sort.axis] - sort.first, out()[sort.axis]);
    verify(sort.first >= 0 && out(0) == first && out(1) == first, "has sizes that no sort gives");
  }

  void operator()(const prim::Complex&) const { verify(false, "was not taken apart"); }

  void operator()(const prim::Routine&) const {
    for (const auto* values : {&node_.inputs, &node_.outputs}) {
      for (const ValueId value : *values) verify(count_of(problem_.program, value) > 0, "has an empty operand");
    }
  }

 private:
  const TensorType& input_type(size_t i) const { return problem_.program.type(node_.inputs[i]); }
  const TensorType& output_type(size_t i = 0) const { return problem_.program.type(node_.outputs[i]); }
  const Dims& in(size_t i) const { return input_type(i).sizes; }
  const Dims& out(size_t i = 0) const { return output_type(i).sizes; }

  bool is_count(size_t i) const { return input_type(i) == TensorType{DType::I64, {}}; }
  bool has_row_count() const { return !node_.inputs.empty() && is_count(node_.inputs.size() - 1); }

  void expect_counts(size_t inputs, size_t outputs) const {
    verify(node_.inputs.size() == inputs && node_.outputs.size() == outputs, "has ", node_.inputs.size(),
           " inputs and ", node_.outputs.size(), " outputs, expected ", inputs, " and ", outputs);
  }

  void expect_rank(size_t rank) const {
    for (const auto* values : {&node_.inputs, &node_.outputs}) {
      for (const ValueId value : *values) {
        verify(problem_.program.type(value).sizes.size() == rank, "has an operand without ", rank, " axes");
      }
    }
  }

  void expect_axis(int64_t axis) const { verify(axis >= 0 && axis < std::ssize(in(0)), "has no axis ", axis); }

  void expect_one_dtype() const {
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      verify(input_type(i).dtype == output_type().dtype, "changes the dtype of ", input_type(i));
    }
  }

  void expect_element_wise(size_t inputs) const {
    expect_counts(inputs, 1);
    for (size_t i = 0; i < inputs; ++i) verify(in(i) == out(), "changes the sizes of ", input_type(i));
  }

  static void expect_inside(const AffineMap& map, const Dims& sizes, const Dims& source) {
    verify(map.steps.size() == sizes.size() && map.start.size() == source.size(), "has a view of the wrong rank");
    if (std::ranges::count(sizes, 0) > 0) return;
    for (size_t d = 0; d < source.size(); ++d) {
      int64_t low = map.start[d];
      int64_t high = low;
      for (size_t j = 0; j < sizes.size(); ++j) {
        verify(map.steps[j].size() == source.size(), "has a view of the wrong rank");
        (map.steps[j][d] < 0 ? low : high) += (sizes[j] - 1) * map.steps[j][d];
      }
      verify(low >= 0 && high < source[d], "reaches positions ", low, " to ", high, " on axis ", d, " of ", source);
    }
  }

  void expect_convolution(const prim::ConvGeometry& geometry, const Dims& x, const Dims& weight, const Dims& y) const {
    expect_rank(kImageRank);
    verify(geometry.groups > 0 && x[0] == y[0] && x[1] == weight[1] * geometry.groups && y[1] == weight[0] &&
               y[1] % geometry.groups == 0,
           "has a batch or channels that do not match");
  }

  // q, k and v are the inputs from `first` on.
  void expect_attention(size_t first, const Dims& result, const Dims& log_sums, size_t mask) const {
    const Dims& q = in(first);
    const Dims& k = in(first + 1);
    const Dims& v = in(first + 2);
    verify(q.size() == kHeadsRank && k.size() == kHeadsRank && v.size() == kHeadsRank, "has an operand without heads");
    verify(k[1] > 0 && q[1] % k[1] == 0 && k == Dims{q[0], v[1], v[2], q[3]} && v[0] == q[0] &&
               result == Dims{q[0], q[1], q[2], v[3]} && log_sums == Dims{q[0], q[1], q[2]},
           "has sizes that do not match");
    for (; mask < node_.inputs.size(); ++mask)
      verify(in(mask) == Dims{q[0], q[1], q[2], k[2]}, "has a mask of other sizes");
  }

  void expect_pool(size_t inputs, size_t outputs) const {
    expect_counts(inputs, outputs);
    expect_rank(kImageRank);
    verify(in(0)[0] == out()[0] && in(0)[1] == out()[1] && in(0) == in(inputs - 1) && out(0) == out(outputs - 1),
           "has sizes that do not match");
  }

  void expect_indexing(const prim::Indexing& indexing, const Dims& positions, size_t first_index) const {
    const Dims& table = in(0);
    verify(indexing.walks.size() == positions.size(), "has positions of the wrong rank");
    for (size_t j = 0; j < indexing.indexed.size(); ++j) {
      expect_axis(indexing.indexed[j]);
      const TensorType& index = input_type(first_index + j);
      verify(index.dtype == DType::I64 && index.sizes == positions, "has the index ", index, " for ", positions);
    }
    for (size_t d = 0; d < positions.size(); ++d) {
      if (indexing.walks[d] < 0) continue;
      expect_axis(indexing.walks[d]);
      verify(positions[d] <= table[indexing.walks[d]], "walks past the end of its table");
    }
  }

  const Problem& problem_;
  const Node& node_;
};

}  // namespace

void verify_program(const Problem& problem) {
  const Program& program = problem.program;
  for (const Node& node : program.nodes()) {
    const ValueId first = node.outputs.at(0);
    const auto where = [&] {
      return text("%", first, " = ", primitive_name(node.primitive), " ", program.type(first), " of ",
                  program.origin(first));
    };
    verify_at(where, [&] {
      for (const ValueId input : node.inputs)
        verify(input >= 0 && input < first, "reads %", input, " before it is made");
      const bool runs =
          std::ranges::any_of(node.outputs, [&](ValueId output) { return count_of(program, output) > 0; });
      if (runs) std::visit(NodeVerifier(problem, node), node.primitive);
    });
  }
  for (const ProblemOutput& output : problem.outputs) {
    verify(output.value >= 0 && output.value < program.value_count(), "the output %", output.value, " is never made");
  }
}

}  // namespace weft
