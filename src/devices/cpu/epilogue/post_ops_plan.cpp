#include "devices/cpu/epilogue/post_ops_plan.h"

#include <algorithm>
#include <cmath>

namespace weft::cpu {

// Follows the product's result through the instructions that are its only readers.
class PostOpsPlan::Matcher {
 public:
  explicit Matcher(const LoopSpace& space) : space_(space), body_(space.loop.body) {
    value_ = static_cast<int>(std::ranges::find(body_, Instruction::Kind::Result, &Instruction::kind) - body_.begin());
  }

  int value() const { return value_; }

  // If the next step is this function of the value and an operand that suits, moves on to it and gives the operand.
  template <class Suits>
  const Instruction* take(std::string_view name, const Suits& suits) {
    const auto reads_value = [&](const Instruction& reader) { return std::ranges::count(reader.args, value_) > 0; };
    if (std::ranges::count_if(body_, reads_value) != 1 ||
        std::ranges::count(space_.loop.stores, value_, &Store::value) > 0) {
      return nullptr;
    }
    const auto map = std::ranges::find_if(body_, reads_value);
    if (map->kind != Instruction::Kind::Map || map->op->name != name || map->dtype != DType::F32) return nullptr;
    const Instruction& operand = body_[map->args[map->args[0] == value_ ? 1 : 0]];
    if (operand.dtype != DType::F32 || !suits(operand)) return nullptr;
    value_ = static_cast<int>(map - body_.begin());
    return &operand;
  }

  // A kernel may keep partial sums in what the loop stores to, so that is no operand.
  std::optional<int64_t> stride_of_rows(const Instruction& load) const {
    const auto overwrites = [&](const Store& store) { return store.place.buffer == load.place.buffer; };
    if (load.kind != Instruction::Kind::Load || std::ranges::any_of(space_.loop.stores, overwrites)) return {};
    return space_.stride_of_rows(load.place);
  }

 private:
  const LoopSpace& space_;
  const std::vector<Instruction>& body_;
  int value_;
};

std::optional<PostOpsPlan> PostOpsPlan::take_from(LoopSpace& epilogue, PostOpSupport post_op_support) {
  if (post_op_support == PostOpSupport::None) return std::nullopt;
  PostOpsPlan plan;
  Matcher matcher(epilogue);
  const int result = matcher.value();
  const auto is_bias = [&](const Instruction& load) { return matcher.stride_of_rows(load) == 0; };
  const auto is_addend = [&](const Instruction& load) {
    return post_op_support == PostOpSupport::Whole && matcher.stride_of_rows(load).has_value();
  };
  const auto is_bound = [](const Instruction& bound) {
    return bound.kind == Instruction::Kind::Constant && !std::isnan(bound.value.to_double());
  };
  if (const Instruction* bias = matcher.take("add", is_bias)) {
    plan.bias_ = bias->place;
    plan.description_ += "add ";
  }
  if (const Instruction* addend = matcher.take("add", is_addend)) {
    plan.addend_ = addend->place;
    plan.numbers_.addend_stride = matcher.stride_of_rows(*addend).value_or(0);
    plan.description_ += "add ";
  }
  if (const Instruction* bound = matcher.take("maximum", is_bound)) {
    plan.numbers_.lowest = static_cast<float>(bound->value.to_double());
    plan.description_ += "maximum# ";
  }
  if (const Instruction* bound = matcher.take("minimum", is_bound)) {
    plan.numbers_.highest = static_cast<float>(bound->value.to_double());
    plan.description_ += "minimum# ";
  }
  if (matcher.value() == result) return std::nullopt;
  plan.description_ += "in registers";
  epilogue.loop.body[matcher.value()] = {.kind = Instruction::Kind::Cast, .args = {result}};
  simplify(epilogue.loop);
  return plan;
}

PostOps PostOpsPlan::in(const Frame& frame) const {
  PostOps post_ops = numbers_;
  post_ops.bias = static_cast<const float*>(frame.address(bias_.buffer, bias_.offset, DType::F32));
  post_ops.addend = static_cast<const float*>(frame.address(addend_.buffer, addend_.offset, DType::F32));
  return post_ops;
}

}  // namespace weft::cpu
