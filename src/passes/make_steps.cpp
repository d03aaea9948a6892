#include "passes/make_steps.h"

#include <algorithm>
#include <map>

#include "ops/element_ops.h"

namespace weft {
namespace {

using Kind = Instruction::Kind;
constexpr ValueId kNoValue = -1;

// A store before the loop has its axes.
struct Destination {
  Operand operand;  // over the sizes of the value that goes there
  std::optional<prim::Reduction> reduction;
  int output = 0;
};

// Builds one loop. Views are not instructions: they change how the operands beneath them are addressed.
class LoopBuilder {
 public:
  LoopBuilder(const Program& program, const std::vector<std::optional<Operand>>& operands)
      : program_(program), operands_(operands) {}

  // With `compute`, the value is worked out even though it has a place in memory.
  std::optional<Loop> build(ValueId value, bool compute, const std::vector<Destination>& destinations) {
    const int root = compute ? compute_value(value, {}) : read(value, {});
    if (unaddressable_) return std::nullopt;
    for (const auto& [operand, reduction, output] : destinations) {
      loop_.stores.push_back({root, {operand.buffer, operand.access.offset}, reduction, output});
      accesses_.push_back(operand.access);
    }
    const Dims& sizes = program_.type(value).sizes;
    for (size_t d = 0; d < sizes.size(); ++d) {
      std::vector<Axis> axes;
      axes.reserve(accesses_.size());
      for (const Access& access : accesses_) axes.push_back(access.axes[d]);
      if (!append_axes(loop_, axes, sizes[d])) return std::nullopt;
    }
    simplify(loop_);
    return std::move(loop_);
  }

  // After a failure: a view whose source, if it were contiguous, would bring the loop closer to being built.
  ValueId obstacle() const { return obstacle_; }
  // The values that the loop's arithmetic works out.
  const std::vector<ValueId>& computed() const { return computed_; }

 private:
  using Views = std::vector<ValueId>;  // from the loop's value down to the one being read

  int add(Instruction instruction) {
    loop_.body.push_back(std::move(instruction));
    return static_cast<int>(loop_.body.size()) - 1;
  }

  int add_addressed(Instruction instruction, Access access, const Views& views) {
    ValueId first_split = kNoValue;
    for (auto view = views.rbegin(); view != views.rend() && !unaddressable_; ++view) {
      const std::optional<Access> next = apply_view(program_, *view, access);
      if (access.is_simple()) first_split = *view;
      if (next) access = *next;
      unaddressable_ = !next;
      if (unaddressable_) obstacle_ = first_split;
    }
    if (!access.is_simple() && !unaddressable_) obstacle_ = first_split;
    instruction.place.offset = access.offset;
    accesses_.push_back(std::move(access));
    return add(std::move(instruction));
  }

  int read(ValueId value, const Views& views) {
    if (const auto known = known_.find({value, views}); known != known_.end()) return known->second;
    const std::optional<Operand>& operand = operands_[value];
    const int instruction =
        operand ? add_addressed({.dtype = operand->dtype, .place = {operand->buffer}}, operand->access, views)
                : compute_value(value, views);
    return known_[{value, views}] = instruction;
  }

  int compute_value(ValueId value, Views views) {
    const Node& node = program_.producer(value);
    const TensorType& type = program_.type(value);
    if (is_view(node)) {
      views.push_back(value);
      return read(node.inputs[0], views);
    }
    if (const auto* constant = node.as<prim::Constant>()) {
      return add({.kind = Kind::Constant, .dtype = type.dtype, .value = constant->value});
    }
    computed_.push_back(value);
    if (is_any_of<prim::Iota, prim::Random>(node)) {
      const auto* random = node.as<prim::Random>();
      const Instruction instruction = random != nullptr ? Instruction{Kind::Random, type.dtype, {}, random->stream}
                                                        : Instruction{Kind::Index, type.dtype};
      return add_addressed(instruction, Access::of(Layout::contiguous(type.sizes)), views);
    }
    const auto* map = node.as<prim::Map>();
    Instruction instruction{map != nullptr ? Kind::Map : Kind::Cast, type.dtype};
    if (map != nullptr) instruction.op = map->op;
    for (const ValueId input : node.inputs) instruction.args.push_back(read(input, views));
    return add(std::move(instruction));
  }

  const Program& program_;
  const std::vector<std::optional<Operand>>& operands_;
  Loop loop_;
  std::vector<Access> accesses_;  // for each of the loop's places
  std::map<std::pair<ValueId, Views>, int> known_;
  std::vector<ValueId> computed_;
  bool unaddressable_ = false;
  ValueId obstacle_ = kNoValue;
};

class StepMaker {
 public:
  StepMaker(const Problem& problem, const Placement& placement, const std::vector<bool>& constant, Buffers& buffers)
      : program_(problem.program),
        operands_(placement.values),
        constant_(constant),
        buffers_(buffers),
        copied_outputs_(program_.value_count()) {
    for (size_t i = 0; i < problem.outputs.size(); ++i) {
      const ValueId value = problem.outputs[i].value;
      if (!placement.written_in_place[i] && count_of(program_, value) > 0) copied_outputs_[value].push_back(i);
    }
  }

  std::vector<Step> run() {
    for (const Node& node : program_.nodes()) {
      current_ = node.outputs[0];
      const bool is_stored =
          std::ranges::any_of(node.outputs, [&](ValueId output) { return operands_[output].has_value(); });
      if (is_stored && !is_view(node) && !is_any_of<prim::Input>(node)) add_node(node);
      for (const ValueId value : node.outputs) {
        for (const size_t index : copied_outputs_[value])
          add_loop(value, false, {{buffers_.outputs()[index].operand()}});
      }
    }
    return std::move(steps_);
  }

 private:
  // In no buffer if the value is not stored.
  Operand operand_of(ValueId value) const {
    const TensorType& type = program_.type(value);
    return operands_[value].value_or(Operand{kNoBuffer, type.dtype, Access::of(Layout::contiguous(type.sizes))});
  }

  bool may_fail(const Node& node) const {
    const auto* map = node.as<prim::Map>();
    return map != nullptr && !is_float(program_.type(node.inputs.back()).dtype) && may_raise(*map->op);
  }

  Step& add_step(std::optional<KernelCall> call, std::optional<Loop> loop, bool constant) {
    Step& step = steps_.emplace_back(Step{std::move(call), std::move(loop), program_.origin(current_), constant});
    step.add_graph_node(program_.graph_node(current_));
    return step;
  }

  void add_node(const Node& node) {
    const ValueId value = node.outputs[0];
    if (is_element_wise(node)) return add_loop(value, true, {{operand_of(value)}});
    if (const auto* reduce = node.as<prim::Reduce>()) return add_reduction(node, reduce->kind);
    if (const auto* assemble = node.as<prim::Assemble>()) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        Operand part = operand_of(value);
        // A stored value has one stride to an axis, and any view of that can be addressed.
        part.access = part.access.viewed(assemble->places[i], program_.type(node.inputs[i]).sizes).value();
        if (count_of(program_, node.inputs[i]) > 0) add_loop(node.inputs[i], false, {{part}});
      }
      return;
    }
    add_kernel(node);
  }

  void add_reduction(const Node& node, prim::Reduction kind) {
    const Dims& sizes = program_.type(node.inputs[0]).sizes;
    std::vector<Destination> destinations;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      Operand operand = operand_of(node.outputs[i]);
      const int64_t offset = operand.access.offset;
      operand.access = Access::of({sizes, operand.access.layout().strides});
      operand.access.offset = offset;
      if (operand.buffer != kNoBuffer) destinations.push_back({operand, kind, static_cast<int>(i)});
    }
    add_loop(node.inputs[0], false, destinations);
  }

  void add_loop(ValueId value, bool compute, const std::vector<Destination>& destinations) {
    for (;;) {
      LoopBuilder builder(program_, operands_);
      if (std::optional<Loop> loop = builder.build(value, compute, destinations)) {
        Step& step = add_step({}, std::move(loop), buffers_[destinations[0].operand.buffer].constant);
        for (const ValueId part : builder.computed()) {
          step.add_graph_node(program_.graph_node(part));
          if (may_fail(program_.producer(part))) step.add_failing_op(program_.origin(part));
        }
        return;
      }
      make_source_contiguous(builder.obstacle());
    }
  }

  // The last resort, for a reshape that cuts across the runs of its source.
  void make_source_contiguous(ValueId view) {
    const ValueId value = program_.producer(view).inputs[0];
    const TensorType& type = program_.type(value);
    const Operand copy = buffers_.add_temporary(value, type.dtype, Layout::contiguous(type.sizes), constant_[value]);
    add_loop(value, false, {{copy}});
    steps_.back().for_layout = {copy.buffer};
    steps_.back().add_graph_node(program_.graph_node(view));
    operands_[value] = copy;
  }

  Operand kernel_input(ValueId value, bool takes_runs) {
    if (operands_[value] || count_of(program_, value) == 0) return operand_of(value);
    const ValueId source = program_.producer(value).inputs[0];
    for (;; make_source_contiguous(value)) {
      Operand operand = kernel_input(source, true);
      const std::optional<Access> access = apply_view(program_, value, operand.access);
      if (access && (takes_runs || access->is_simple())) return {operand.buffer, operand.dtype, *access};
    }
  }

  void add_kernel(const Node& node) {
    const bool has_epilogue = takes_epilogue(program_, node);
    KernelCall call{node.primitive};
    for (const ValueId output : node.outputs) call.outputs.push_back(operand_of(output));
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (reads_in_loop(node, i)) add_loop(node.inputs[i], false, {{call.outputs[0]}});
      const bool takes_runs =
          has_epilogue && (is_any_of<prim::MatMul>(node) || (is_any_of<prim::QuantizedMatMul>(node) && i == 0));
      call.inputs.push_back(reads_in_loop(node, i) ? call.outputs[0] : kernel_input(node.inputs[i], takes_runs));
    }
    std::optional<Loop> epilogue;
    if (has_epilogue) {
      epilogue = storing_epilogue(call);
      call.outputs[0].buffer = kNoBuffer;
    }
    add_step(std::move(call), std::move(epilogue), constant_[node.outputs[0]]);
  }

  static std::optional<Loop> storing_epilogue(const KernelCall& call) {
    const Operand& output = call.outputs[0];
    const Dims sizes = output.access.sizes();
    const ResultShape shape = result_shape(call);
    const bool is_matmul = is_matrix_product(call.primitive);
    Layout position{sizes, Dims(sizes.size(), 1)};
    int64_t stride = shape.row_stride();
    for (size_t d = sizes.size(); d-- > 0;) {
      if (d == (is_matmul ? sizes.size() - 1 : 1)) continue;
      position.strides[d] = stride;
      stride = is_matmul && d == sizes.size() - 2 ? shape.batch_stride() : stride * sizes[d];
    }
    std::optional<Loop> loop = copy_step({kNoBuffer, output.dtype, Access::of(position)}, output, {}).loop;
    if (loop) loop->body[0].kind = Kind::Result;
    return loop;
  }

  const Program& program_;
  std::vector<std::optional<Operand>> operands_;
  const std::vector<bool>& constant_;
  Buffers& buffers_;
  std::vector<std::vector<size_t>> copied_outputs_;
  std::vector<Step> steps_;
  ValueId current_ = kNoValue;  // an output of the node whose steps are being made
};

}  // namespace

std::vector<Step> make_steps(const Problem& problem, const Placement& placement, const std::vector<bool>& constant,
                             Buffers& buffers) {
  return StepMaker(problem, placement, constant, buffers).run();
}

}  // namespace weft
