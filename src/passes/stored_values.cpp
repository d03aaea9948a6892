#include "passes/stored_values.h"

#include <algorithm>

#include "passes/coverage.h"

namespace weft {
namespace {

// About what a store and a load cost, in additions.
constexpr int kDearestToRecompute = 8;
constexpr int kRandomCost = 24;
constexpr int kDeepestChain = 48;

// A reader is one place that wants a value's elements: a value that may become a loop, or a view on the way to one.
constexpr int kNoReader = -1;
constexpr int kSeveralReaders = -2;

// What it takes to work a value out inside a loop.
struct Expression {
  int cost = 0;
  int depth = 0;
  std::vector<ValueId> streams;  // the stored values that it reads at full size; two are enough to know

  void include(const Expression& part) {
    cost = std::min(cost + part.cost, kDearestToRecompute + 1);
    depth = std::max(depth, part.depth + 1);
    for (const ValueId stream : part.streams) {
      if (streams.size() < 2 && std::ranges::count(streams, stream) == 0) streams.push_back(stream);
    }
  }
};

class StorageChooser {
 public:
  StorageChooser(const Problem& problem, const std::vector<bool>& constant)
      : program_(problem.program),
        constant_(constant),
        inlines_(problem.control.allows(Optimisation::Inline)),
        widens_for_free_(problem.widens_for_free),
        stored_(program_.value_count()),
        reader_(program_.value_count(), kNoReader) {
    int output_reader = program_.value_count();
    for (const ProblemOutput& output : problem.outputs) {
      if (count_of(program_, output.value) == 0) continue;
      add_reader(output.value, output_reader++);
      const Access whole = Access::of(Layout::contiguous(program_.type(output.value).sizes));
      if (access_of_base(program_, output.value, whole)) stored_[base_of(program_, output.value)] = true;
    }
  }

  std::vector<bool> run() {
    std::for_each(program_.nodes().rbegin(), program_.nodes().rend(), [&](const Node& node) { find_readers(node); });
    std::vector<Expression> expressions(program_.value_count());
    for (const Node& node : program_.nodes()) {
      for (const ValueId value : node.outputs) {
        if (!stored_[value]) expressions[value] = expression_of(node, expressions);
        if (is_element_wise(node) && is_worth_storing(value, expressions[value])) stored_[value] = true;
        if (is_any_of<prim::Map>(node) && !stored_[value] && count_of(program_, value) > 1) cover(Optimisation::Inline);
        if (stored_[value]) expressions[value] = {0, 0, {value}};
      }
    }
    return std::move(stored_);
  }

 private:
  void add_reader(ValueId value, int reader) {
    reader_[value] = reader_[value] == kNoReader || reader_[value] == reader ? reader : kSeveralReaders;
  }

  bool repeats_elements(const Node& view) const {
    const auto* affine = view.as<prim::View>();
    if (affine == nullptr) return false;
    const Dims& sizes = program_.type(view.outputs[0]).sizes;
    for (size_t j = 0; j < sizes.size(); ++j) {
      if (sizes[j] > 1 && affine->map.steps[j] == Dims(affine->map.start.size())) return true;
    }
    return count_of(program_, view.outputs[0]) > count_of(program_, view.inputs[0]);
  }

  // Stores what `value` is a view of, unless a loop gets that for nothing.
  void compute_once(ValueId value) {
    const ValueId base = base_of(program_, value);
    const Node& producer = program_.producer(base);
    if (widens_for_free_ && is_any_of<prim::Cast>(producer) && program_.type(base).dtype == DType::F32 &&
        is_short_float(program_.type(producer.inputs[0]).dtype)) {
      return compute_once(producer.inputs[0]);
    }
    if (!is_any_of<prim::Constant, prim::Iota>(producer)) stored_[base] = true;
  }

  void find_readers(const Node& node) {
    if (std::ranges::all_of(node.outputs, [&](ValueId output) { return reader_[output] == kNoReader; })) return;
    const ValueId self = node.outputs[0];
    if (is_view(node)) {
      add_reader(node.inputs[0], reader_[self] == kSeveralReaders ? kSeveralReaders : self);
      if (repeats_elements(node)) compute_once(self);
      return;
    }
    const bool element_wise = is_element_wise(node);
    for (const ValueId output : node.outputs) {
      if (!element_wise && reader_[output] != kNoReader) stored_[output] = true;
    }
    const bool joins_its_reader = element_wise && !stored_[self] && reader_[self] != kSeveralReaders;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ValueId input = node.inputs[i];
      if (count_of(program_, input) == 0) continue;
      add_reader(input, joins_its_reader ? reader_[self] : self);
      if (!reads_in_loop(node, i)) stored_[base_of(program_, input)] = true;
      if (constant_[input] && !constant_[self]) compute_once(input);
    }
  }

  Expression expression_of(const Node& node, const std::vector<Expression>& known) const {
    Expression expression;
    if (const auto* map = node.as<prim::Map>()) expression.cost = map->op->cost;
    if (is_any_of<prim::Cast>(node)) expression.cost = 1;
    if (is_any_of<prim::Random>(node)) expression.cost = kRandomCost;
    if (repeats_elements(node)) return expression;
    for (const ValueId input : node.inputs) expression.include(known[input]);
    return expression;
  }

  // Whether `value` alone reads the result of a product. Its epilogue can then store `value` in the result's place.
  bool replaces_product(ValueId value, ValueId stream) const {
    if (!takes_epilogue(program_, program_.producer(stream))) return false;
    int reader = reader_[stream];
    while (reader >= 0 && reader < program_.value_count() && is_view(program_.producer(reader)))
      reader = reader_[reader];
    return reader == value;
  }

  bool is_worth_storing(ValueId value, const Expression& expression) const {
    if (reader_[value] == kNoReader) return false;
    if (expression.depth > kDeepestChain || (!inlines_ && count_of(program_, value) > 1)) return true;
    if (reader_[value] != kSeveralReaders) return false;
    return expression.cost > kDearestToRecompute || expression.streams.size() > 1 ||
           (expression.streams.size() == 1 && replaces_product(value, expression.streams[0]));
  }

  const Program& program_;
  const std::vector<bool>& constant_;
  bool inlines_;
  bool widens_for_free_;
  std::vector<bool> stored_;
  std::vector<int> reader_;
};

}  // namespace

std::vector<bool> choose_stored_values(const Problem& problem, const std::vector<bool>& constant) {
  return StorageChooser(problem, constant).run();
}

}  // namespace weft
