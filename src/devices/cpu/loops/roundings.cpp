#include "devices/cpu/loops/roundings.h"

namespace weft::cpu {
namespace {

// It has only the vector form, in kernels/loops/chains.cpp.
constexpr ElementOp kRounding{"bfloat16", 1, 4, nullptr, nullptr, nullptr};

}  // namespace

void turn_roundings_into_maps(Loop& loop) {
  std::vector<Instruction>& body = loop.body;
  const auto is_cast = [&](int index, DType from, DType to) {
    const Instruction& cast = body[index];
    return cast.kind == Instruction::Kind::Cast && cast.dtype == to && body[cast.args[0]].dtype == from;
  };
  // -1 unless it is a rounding.
  const auto unrounded = [&](int index) {
    const bool is_rounding =
        is_cast(index, DType::BF16, DType::F32) && is_cast(body[index].args[0], DType::F32, DType::BF16);
    return is_rounding ? body[body[index].args[0]].args[0] : -1;
  };
  const auto is_clamp = [&](const Instruction& map) {
    if (map.kind != Instruction::Kind::Map || (map.op->name != "maximum" && map.op->name != "minimum")) return false;
    const Instruction& bound = body[map.args[1]];
    return bound.kind == Instruction::Kind::Constant &&
           bound.value.rounded_to(DType::BF16).to_double() == bound.value.to_double();
  };
  std::vector<int> uses(body.size());
  for (const Store& store : loop.stores) ++uses[store.value];
  for (const Instruction& instruction : body) {
    for (const int arg : instruction.args) ++uses[arg];
  }

  bool has_changed = false;
  // From the last, so that each rounding is still two casts when its readers look at it.
  for (auto i = static_cast<int>(body.size()); i-- > 0;) {
    if (const int source = unrounded(i); source >= 0) {
      body[i] = {.kind = Instruction::Kind::Map, .op = &kRounding, .args = {source}};
      has_changed = true;
    } else if (is_cast(i, DType::F32, DType::BF16)) {
      for (int clamp = body[i].args[0]; is_clamp(body[clamp]) && uses[clamp] == 1; clamp = body[clamp].args[0]) {
        if (const int source = unrounded(body[clamp].args[0]); source >= 0) body[clamp].args[0] = source;
      }
    }
  }
  if (has_changed) simplify(loop);
}

}  // namespace weft::cpu
