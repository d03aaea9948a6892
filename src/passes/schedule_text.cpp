#include <algorithm>

#include "core/error.h"
#include "passes/schedule.h"

namespace weft {
namespace {

std::string place_text(const Place& place) {
  return text(place.buffer != kNoBuffer ? text("b", place.buffer, " ") : "", "at ", place.offset, " by ",
              place.strides);
}

std::string operands_text(std::string_view verb, const std::vector<Operand>& operands) {
  std::string lines;
  for (const Operand& operand : operands) {
    if (operand.buffer != kNoBuffer) lines += text("  ", verb, " b", operand.buffer, " at ", operand.access, "\n");
  }
  return lines;
}

std::string loop_text(const Loop& loop) {
  constexpr std::array kKinds{"load", "result", "index", "random", "constant", "map", "cast"};
  static_assert(kKinds.size() == static_cast<size_t>(Instruction::Kind::Cast) + 1);
  constexpr std::array kReductions{"sum", "product", "max", "min", "moments"};
  static_assert(kReductions.size() == static_cast<size_t>(prim::Reduction::Moments) + 1);
  std::string lines = text("  for ", loop.sizes, "\n");
  for (size_t i = 0; i < loop.body.size(); ++i) {
    const Instruction& at = loop.body[i];
    lines +=
        text("    $", i, ": ", at.dtype, " = ", at.op != nullptr ? at.op->name : kKinds[static_cast<size_t>(at.kind)]);
    if (at.has_place()) lines += text(" ", place_text(at.place));
    if (at.kind == Instruction::Kind::Constant) lines += text(" ", at.value);
    for (const int arg : at.args) lines += text(" $", arg);
    lines += "\n";
  }
  for (const Store& store : loop.stores) {
    lines += text("    ", store.reduction ? kReductions[static_cast<size_t>(*store.reduction)] : "store", " $",
                  store.value, " to ", place_text(store.place), "\n");
  }
  return lines;
}

}  // namespace

std::string to_text(const Schedule& schedule) {
  constexpr std::array kRoles{"input", "output", "temporary"};
  static_assert(kRoles.size() == static_cast<size_t>(BufferRole::Temporary) + 1);
  std::string lines;
  for (BufferId id = 0; id < schedule.buffers.count(); ++id) {
    const Buffer& buffer = schedule.buffers[id];
    lines += text("b", id, ": ", buffer.constant ? "constant " : "", kRoles[static_cast<size_t>(buffer.role)], " ",
                  buffer.dtype, buffer.layout.sizes, " by ", buffer.layout.strides,
                  buffer.role != BufferRole::Input ? text(", ", buffer.bytes, " bytes") : "", "\n");
  }
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    const Step& step = schedule.steps[i];
    lines += text("\nstep ", i, ": ", step.constant ? "constant " : "", step.summary(), ", of ", step.origin, "\n");
    if (step.donation) lines += text("  b", step.donation->from, " is donated to b", step.donation->to, "\n");
    if (step.call) lines += operands_text("read", step.call->inputs) + operands_text("write", step.call->outputs);
    if (step.loop) lines += loop_text(*step.loop);
  }
  return lines;
}

}  // namespace weft
