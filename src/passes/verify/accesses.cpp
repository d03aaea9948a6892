#include "passes/verify/accesses.h"

#include <algorithm>

#include "passes/verify/invalid_plan.h"

namespace weft {

std::vector<BufferAccess> accesses_of(const Loop& loop) {
  using Kind = BufferAccess::Kind;
  std::vector<BufferAccess> all;
  all.reserve(loop.body.size() + loop.stores.size());
  const auto add = [&](Kind kind, const Place& place, DType dtype) {
    all.push_back({kind, place.buffer, dtype, Footprint(place.offset, loop.sizes, place.strides), &place});
  };
  for (const Instruction& load : loop.body) {
    if (load.kind == Instruction::Kind::Load) add(Kind::Read, load.place, load.dtype);
  }
  for (const Store& store : loop.stores) {
    verify(store.value >= 0 && store.value < std::ssize(loop.body), "stores a value that its loop lacks");
    add(store.reduction ? Kind::Reduce : Kind::Write, store.place, loop.body[store.value].dtype);
  }
  return all;
}

std::vector<BufferAccess> accesses_of(const Step& step) {
  using Kind = BufferAccess::Kind;
  std::vector<BufferAccess> all = step.loop ? accesses_of(*step.loop) : std::vector<BufferAccess>{};
  if (!step.call) return all;
  const bool scatters = is_any_of<prim::Scatter>(step.call->primitive);
  for (int i = scatters ? 1 : 0; i < std::ssize(step.call->inputs); ++i) {
    const Operand& input = step.call->inputs[i];
    Footprint footprint(input.access);
    if (footprint.is_empty()) continue;
    all.insert(all.begin(), {Kind::Read, input.buffer, input.dtype, std::move(footprint)});
  }
  for (const Operand& output : step.call->outputs) {
    if (output.buffer == kNoBuffer) continue;
    all.push_back({scatters ? Kind::Update : Kind::Write, output.buffer, output.dtype, Footprint(output.access)});
  }
  return all;
}

std::string name_step(size_t index, const Step& step) {
  return text("step ", index, " (", step.summary(), ", of ", step.origin, ")");
}

}  // namespace weft
