#include "devices/gpu/kernels/loop_body.h"

namespace weft::gpu {

ResultReader sum_of_parts(Writer& w, const PartialSums& sums) {
  if (!sums) return {};
  return [&w, parts = *sums](const std::string& offset) {
    const Dims sizes = parts.access.sizes();
    const Array array = w.array(parts);
    w.add("$0 result = 0;\nfor (I term = 0; term < $1; ++term) {", {array.type, w.size(sizes[0])});
    const std::string term = array.load(fill("term * $0 + $1", {w.size(sizes[1]), offset}));
    w.add("result = $0;\n}", {w.apply("add", parts.dtype, {"result", term})});
    return std::string("result");
  };
}

std::string loop_offset(Writer& w, const Names& at, const Dims& strides) {
  Names terms;
  for (size_t d = 0; d < at.size(); ++d) {
    if (strides[d] != 0) terms.push_back(strides[d] == 1 ? at[d] : fill("$0 * $1", {at[d], w.size(strides[d])}));
  }
  return w.let("I", join(terms, " + ", "0"));
}

ElementForm form_in(const Writer& w, const Loop& loop, DType dtype) {
  const bool moves_bits = loop.is_copy() && w.host().find(loop.body[0].place.buffer) == nullptr;
  return moves_bits ? ElementForm::of_bits(w.stored(dtype)) : ElementForm::of_values(w.stored(dtype));
}

LoopBody::LoopBody(Writer& w, const Loop& loop, Names at, const ResultReader& result, Names given)
    : w_(w), loop_(loop), at_(std::move(at)), on_host_(w.host().in(loop)), values_(std::move(given)) {
  values_.resize(loop.body.size());
  for (size_t i = 0; i < loop.body.size(); ++i) {
    if (!on_host_[i] && values_[i].empty()) values_[i] = compute(loop.body[i], result);
  }
}

const std::string& LoopBody::value(int instruction) {
  const std::optional<HostValue>& number = on_host_[instruction];
  if (number && values_[instruction].empty()) values_[instruction] = w_.value(*number);
  return values_[instruction];
}

const std::string& LoopBody::offset(const Place& place) {
  std::string& known = offsets_[place.strides];
  if (known.empty()) known = loop_offset(w_, at_, place.strides);
  return known;
}

Array LoopBody::array(const Place& place, DType dtype) {
  return w_.array(operand_at(loop_, place, dtype), form_in(w_, loop_, dtype));
}

std::string LoopBody::compute(const Instruction& instruction, const ResultReader& result) {
  using Kind = Instruction::Kind;
  const Place& place = instruction.place;
  const auto operand = [&](int arg, DType dtype) { return w_.convert(value(arg), loop_.body[arg].dtype, dtype); };
  if (instruction.kind == Kind::Cast) return operand(instruction.args[0], instruction.dtype);
  if (instruction.kind == Kind::Result) return result(offset(place));
  if (instruction.kind == Kind::Load) {
    const Array from = array(place, instruction.dtype);
    return w_.let(from.type, from.load(offset(place)));
  }
  if (instruction.kind == Kind::Map) {
    const DType compute = compute_type(loop_.body[instruction.args.back()].dtype);
    Names operands;
    for (const int arg : instruction.args) operands.push_back(operand(arg, compute));
    return w_.convert(w_.apply(*instruction.op, compute, operands), compute, instruction.dtype);
  }
  w_.reach(operand_at(loop_, place, instruction.dtype));
  const std::string index = w_.let("i64", "(i64)$0 + $1", {offset(place), w_.size(place.offset)});
  return instruction.kind == Kind::Random ? w_.random(instruction.value.to_int(), index)
                                          : w_.convert(index, DType::I64, instruction.dtype);
}

int64_t positions_per_thread(const Target& target, const Loop& loop) {
  // In additions. A dearer loop waits for arithmetic and not for memory, so copies of it would only be slow to compile.
  constexpr int64_t kDearestToUnroll = 96;
  int64_t cost = 0;
  for (const Instruction& instruction : loop.body) cost += instruction.op != nullptr ? instruction.op->cost : 1;
  return target.is_cpu || loop.sizes.empty() || cost > kDearestToUnroll ? 1 : 4;
}

void write_positions(Writer& w, const Loop& loop, const PartialSums& result, const Names& outer, std::string_view step,
                     std::string_view end, const Names& given) {
  const int64_t count = positions_per_thread(w.target(), loop);
  const auto dtype_of = [&](const Store& store) { return loop.body[store.value].dtype; };
  for (int64_t i = 0; i < std::ssize(loop.stores); ++i) {
    w.add("I offsets$0[$1];\n$2 $3[$1];",
          {i, count, form_in(w, loop, dtype_of(loop.stores[i])).working_type, held_values(i)});
  }
  w.repeat("item", count);
  // Past the end, the thread repeats its own first position, which no other thread writes.
  const std::string position = w.let("I", "start + item * $0 < $1 ? start + item * $0 : start", {step, end});
  Names at = w.split(position, Dims(loop.sizes.begin() + std::ssize(outer), loop.sizes.end()));
  at.insert(at.begin(), outer.begin(), outer.end());
  LoopBody body(w, loop, at, sum_of_parts(w, result), given);
  for (int64_t i = 0; i < std::ssize(loop.stores); ++i) {
    const Store& store = loop.stores[i];
    if (!store.reduction) w.add("offsets$0[item] = $1;", {i, body.offset(store.place)});
    w.add("$0[item] = $1;", {held_values(i), body.value(store.value)});
  }
  w.add("}");
  w.repeat("item", count);
  w.add("if (start + item * $0 >= $1) break;", {step, end});
  for (int64_t i = 0; i < std::ssize(loop.stores); ++i) {
    const Store& store = loop.stores[i];
    if (store.reduction) continue;
    w.add(body.array(store.place, dtype_of(store)).store(fill("offsets$0[item]", {i}), held_values(i) + "[item]"));
  }
  w.add("}");
}

}  // namespace weft::gpu
