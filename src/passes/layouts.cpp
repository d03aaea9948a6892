#include "passes/layouts.h"

#include <algorithm>
#include <cstdlib>

#include "passes/coverage.h"
#include "passes/verify/invalid_plan.h"

namespace weft {
namespace {

const Dims& channels_last() {
  static const Dims order{0, 2, 3, 4, 1};
  return order;
}

bool makes_image(const Node& node) {
  return is_any_of<prim::Conv, prim::ConvInputGrad, prim::MaxPool, prim::MaxPoolBackward, prim::SumPool,
                   prim::SumPoolBackward>(node);
}

bool reads_image(const Node& node, size_t input) {
  return is_any_of<prim::Conv, prim::ConvInputGrad>(node) ? input == 0
                                                          : makes_image(node) || is_any_of<prim::ConvWeightGrad>(node);
}

// A read of a stored value, directly or through views of it.
struct Reading {
  ValueId view;
  bool needs_strides;  // a kernel or a caller takes it, and not a loop
  bool is_image;
};

// How a value would lie if it followed what it is made from. A stride of zero has no preference.
struct Leaning {
  Dims strides;
  bool from_caller = false;
};

class Chooser {
 public:
  Chooser(const Problem& problem, const std::vector<bool>& constant, Buffers& buffers)
      : problem_(problem),
        program_(problem.program),
        constant_(constant),
        buffers_(buffers),
        readings_(program_.value_count()),
        outputs_of_(program_.value_count()),
        leanings_(program_.value_count()),
        placement_{std::vector<std::optional<Operand>>(program_.value_count()),
                   std::vector<bool>(problem.outputs.size())} {
    for (const Node& node : program_.nodes()) {
      for (size_t i = 0; i < node.inputs.size() && !is_view(node); ++i) {
        readings_[base_of(program_, node.inputs[i])].push_back(
            {node.inputs[i], !reads_in_loop(node, i), reads_image(node, i)});
      }
    }
    for (size_t i = 0; i < problem.outputs.size(); ++i) {
      const ValueId base = base_of(program_, problem.outputs[i].value);
      outputs_of_[base].push_back(i);
      if (!required_order(i)) readings_[base].push_back({problem.outputs[i].value, true, false});
    }
  }

  Placement run(const std::vector<bool>& stored) {
    for (const Node& node : program_.nodes()) {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        const ValueId value = node.outputs[i];
        if (const auto* input = node.as<prim::Input>()) {
          placement_.values[value] = input_operand(problem_, input->index);
          leanings_[value] = {problem_.inputs[input->index].layout.strides, true};
          continue;
        }
        leanings_[value] = leaning_of(node, i);
        verify(leanings_[value].strides.size() == sizes(value).size(), "a result of sizes ", sizes(value),
               " got the strides ", leanings_[value].strides, ", expected one for each axis");
        if (stored[value]) leanings_[value] = {place(value).access.layout().strides};
      }
    }
    for (size_t i = 0; i < problem_.outputs.size(); ++i) {
      if (placement_.written_in_place[i]) continue;
      const ValueId value = problem_.outputs[i].value;
      buffers_.add_output(i, program_.type(value).dtype,
                          output_layout(i, required_order(i).value_or(natural_order(value))));
    }
    return std::move(placement_);
  }

 private:
  const Dims& sizes(ValueId value) const { return program_.type(value).sizes; }
  Layout dense(ValueId value, const Dims& order) const { return Layout::dense(sizes(value), order); }
  Dims natural_order(ValueId value) const { return order_of({sizes(value), leanings_[value].strides}); }

  std::optional<Dims> required_order(size_t index) const {
    const ProblemOutput& output = problem_.outputs[index];
    return output.overwrites_input ? order_of(problem_.inputs[*output.overwrites_input].layout) : output.order;
  }

  Layout output_layout(size_t index, const Dims& order) const {
    const ProblemOutput& output = problem_.outputs[index];
    return output.overwrites_input && output.writes_directly ? problem_.inputs[*output.overwrites_input].layout
                                                             : dense(output.value, order);
  }

  const Operand& place(ValueId value) {
    std::optional<Operand>& operand = placement_.values[value];
    const Dims row_major = identity_order(sizes(value).size());
    const Dims chosen = problem_.control.allows(Optimisation::Layouts) ? preferred_order(value) : row_major;
    if (chosen != row_major) cover(Optimisation::Layouts);
    const Layout preferred = dense(value, chosen);
    const DType dtype = program_.type(value).dtype;
    for (const size_t index : constant_[value] ? std::vector<size_t>{} : outputs_of_[value]) {
      const ValueId output = problem_.outputs[index].value;
      std::optional<Dims> order = required_order(index);
      if (!order) order = order_of({sizes(output), strides_through(output, preferred)});
      const Layout layout = output_layout(index, *order);
      const std::optional<Access> access = access_of_base(program_, output, Access::of(layout));
      if (!access || !access->is_simple() || count_of(program_, output) == 0) continue;
      buffers_.add_output(index, dtype, layout);
      placement_.written_in_place[index] = true;
      return operand.emplace(Operand{buffers_.outputs()[index].buffer, dtype, *access});
    }
    return operand.emplace(buffers_.add_temporary(value, dtype, preferred, constant_[value]));
  }

  static Dims outer_strides(const std::optional<Access>& access, const Dims& sizes) {
    if (!access) return Layout::contiguous(sizes).strides;
    Dims strides;
    for (const Axis& axis : access->axes) strides.push_back(axis.empty() ? 0 : axis.front().stride);
    return strides;
  }

  Dims strides_through(ValueId view, const Layout& base) const {
    return outer_strides(access_from_base(program_, view, Access::of(base)), sizes(view));
  }

  // The order of a view's base that gives the view this order.
  std::optional<Dims> order_behind(ValueId view, const Dims& order) const {
    const std::optional<Access> access = access_of_base(program_, view, Access::of(dense(view, order)));
    if (!access || !access->is_simple()) return std::nullopt;
    return order_of(access->layout());
  }

  Dims preferred_order(ValueId value) const {
    std::vector<Dims> candidates;
    const auto consider = [&](const Reading& reading, const Dims& order) {
      if (std::optional<Dims> behind = order_behind(reading.view, order)) candidates.push_back(std::move(*behind));
    };
    const std::vector<Reading>& readings = readings_[value];
    if (const auto image = std::ranges::find_if(readings, &Reading::is_image); image != readings.end()) {
      consider(*image, channels_last());
    }
    candidates.push_back(natural_order(value));
    if (suits_readers(value, candidates.front())) return candidates.front();
    for (const Reading& reading : readings) consider(reading, identity_order(sizes(reading.view).size()));
    candidates.push_back(identity_order(sizes(value).size()));
    const auto best = std::ranges::find_if(candidates, [&](const Dims& order) { return suits_readers(value, order); });
    return best != candidates.end() ? *best : candidates.back();
  }

  bool suits_readers(ValueId value, const Dims& order) const {
    const Access base = Access::of(dense(value, order));
    return std::ranges::all_of(readings_[value], [&](const Reading& reading) {
      const std::optional<Access> access = access_from_base(program_, reading.view, base);
      return access && (access->is_simple() || !reading.needs_strides);
    });
  }

  // Of the inputs with the output's rank, the one that spans the most memory. A layout that the planner chose wins a
  // tie.
  Leaning follow_largest(const Node& node, size_t rank) const {
    Leaning best{Dims(rank)};
    int64_t best_span = 0;
    for (const ValueId input : node.inputs) {
      const Leaning& leaning = leanings_[input];
      if (leaning.strides.size() != rank) continue;
      int64_t span = 1;
      for (size_t d = 0; d < rank; ++d) span *= leaning.strides[d] != 0 ? sizes(input)[d] : 1;
      if (span > best_span || (span == best_span && best.from_caller && !leaning.from_caller)) {
        best = leaning;
        best_span = span;
      }
    }
    return best;
  }

  // Calls link(table axis, position axis) for each pair of axes that move together.
  template <class Link>
  void link_axes(const prim::Indexing& indexing, std::span<const ValueId> indices, const Link& link) const {
    for (size_t d = 0; d < indexing.walks.size(); ++d) {
      if (indexing.walks[d] >= 0) link(indexing.walks[d], d);
      for (size_t j = 0; j < indices.size() && indexing.walks[d] < 0; ++j) {
        if (leanings_[indices[j]].strides[d] != 0) link(indexing.indexed[j], d);
      }
    }
  }

  Leaning leaning_of(const Node& node, size_t output) const {
    const Dims& own_sizes = sizes(node.outputs[output]);
    if (element_count(own_sizes) == 0) return {Dims(own_sizes.size())};
    if (is_view(node)) {
      const Leaning& source = leanings_[node.inputs[0]];
      const Access access = Access::of({sizes(node.inputs[0]), source.strides});
      return {outer_strides(apply_view(program_, node.outputs[0], access), own_sizes), source.from_caller};
    }
    if (makes_image(node)) return {Layout::dense(own_sizes, channels_last()).strides};
    Leaning leaning{Dims(own_sizes.size())};
    if (is_any_of<prim::MatMul, prim::QuantizedMatMul, prim::ConvWeightGrad>(node)) return leaning;
    if (is_any_of<prim::Attention, prim::LiveAttention>(node)) return output == 0 ? leanings_[node.inputs[0]] : leaning;
    if (is_any_of<prim::AttentionBackward>(node)) return leanings_[node.inputs[output + 1]];
    const auto widen = [&](size_t axis, int64_t stride) {
      leaning.strides[axis] = std::max(leaning.strides[axis], std::abs(stride));
    };
    if (const auto* gather = node.as<prim::Gather>()) {
      const Dims& table = leanings_[node.inputs[0]].strides;
      link_axes(gather->indexing, std::span(node.inputs).subspan(1),
                [&](size_t axis, size_t d) { widen(d, table[axis]); });
      return leaning;
    }
    if (const auto* scatter = node.as<prim::Scatter>()) {
      if (leanings_[node.inputs[0]].strides != leaning.strides) return leanings_[node.inputs[0]];
      const Dims& updates = leanings_[node.inputs[1]].strides;
      link_axes(scatter->indexing, std::span(node.inputs).subspan(2),
                [&](size_t axis, size_t d) { widen(axis, updates[d]); });
      return leaning;
    }
    return follow_largest(node, own_sizes.size());
  }

  const Problem& problem_;
  const Program& program_;
  const std::vector<bool>& constant_;
  Buffers& buffers_;
  std::vector<std::vector<Reading>> readings_;
  std::vector<std::vector<size_t>> outputs_of_;
  std::vector<Leaning> leanings_;
  Placement placement_;
};

}  // namespace

Placement choose_layouts(const Problem& problem, const std::vector<bool>& stored, const std::vector<bool>& constant,
                         Buffers& buffers) {
  return Chooser(problem, constant, buffers).run(stored);
}

}  // namespace weft
