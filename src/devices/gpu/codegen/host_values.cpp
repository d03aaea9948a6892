#include "devices/gpu/codegen/host_values.h"

#include <algorithm>

namespace weft::gpu {
namespace {

Scalar evaluate_map(const Instruction& map, DType compute, const std::vector<Scalar>& values) {
  union Lane {
    float f32;
    double f64;
    int64_t i64;
  };
  std::array<Lane, 3> operands{};
  std::array<const void*, 3> addresses{};
  for (size_t k = 0; k < map.args.size(); ++k) {
    values[map.args[k]].store(&operands[k], compute);
    addresses[k] = &operands[k];
  }
  map.op->loop(compute)(operands.data(), addresses.data(), 1);
  return Scalar::load(operands.data(), compute);
}

std::optional<HostValue> applied(Instruction instruction, const std::vector<std::optional<HostValue>>& known) {
  Loop joined;
  for (int& arg : instruction.args) {
    const std::optional<HostValue>& operand = known[arg];
    if (!operand) return std::nullopt;
    const int first = static_cast<int>(joined.body.size());
    for (Instruction part : operand->body) {
      for (int& inner : part.args) inner += first;
      joined.body.push_back(std::move(part));
    }
    arg = static_cast<int>(joined.body.size()) - 1;
  }
  joined.stores.push_back({static_cast<int>(joined.body.size())});
  joined.body.push_back(std::move(instruction));
  simplify(joined);
  return HostValue{std::move(joined.body)};
}

}  // namespace

HostValue HostValue::constant(Scalar value, DType dtype) {
  return {{{.kind = Instruction::Kind::Constant, .dtype = dtype, .value = value}}};
}

std::vector<BufferId> HostValue::inputs() const {
  std::vector<BufferId> numbers;
  for (const Instruction& load : body) {
    if (load.kind == Instruction::Kind::Load) numbers.push_back(load.place.buffer);
  }
  return numbers;
}

int64_t HostValue::evaluate(DType compute, std::span<void* const> buffers) const {
  using Kind = Instruction::Kind;
  std::vector<Scalar> values;
  values.reserve(body.size());
  for (const Instruction& step : body) {
    Scalar value = step.value;
    if (step.kind == Kind::Load) value = Scalar::load(buffers[step.place.buffer], step.dtype);
    if (step.kind == Kind::Cast) value = values[step.args[0]];
    if (step.kind == Kind::Map) value = evaluate_map(step, compute_type(body[step.args.back()].dtype), values);
    values.push_back(value.rounded_to(step.dtype));
  }
  int64_t bits = 0;
  values.back().store(&bits, compute);
  return bits;
}

HostValues::HostValues(const Problem& problem, const Buffers& buffers, std::vector<Step>& steps) {
  for (BufferId i = 0; i < std::ssize(problem.inputs); ++i) {
    if (problem.inputs[i].is_number) buffers_[i].body.push_back({.dtype = problem.inputs[i].dtype, .place = {i}});
  }
  std::vector<int> writers(buffers.count());
  for (const Step& step : steps) {
    for (const BufferId buffer : step.use().writes) ++writers[buffer];
  }
  for (Step& step : steps) {
    if (step.call || !step.loop || !step.loop->sizes.empty()) continue;
    const std::vector<std::optional<HostValue>> values = in(*step.loop);
    std::erase_if(step.loop->stores, [&](const Store& store) {
      const std::optional<HostValue>& value = values[store.value];
      const BufferId id = store.place.buffer;
      if (!value || store.reduction || writers[id] != 1 || buffers[id].role != BufferRole::Temporary ||
          buffers[id].bytes != size_of(value->dtype())) {
        return false;
      }
      buffers_[id] = *value;
      return true;
    });
    simplify(*step.loop);
  }
  std::erase_if(steps, [](const Step& step) { return step.loop && step.loop->stores.empty(); });
  for (Step& step : steps) {
    if (step.donation && (find(step.donation->from) != nullptr || find(step.donation->to) != nullptr)) {
      step.donation.reset();
    }
  }
}

const HostValue* HostValues::find(BufferId buffer) const {
  const auto found = buffers_.find(buffer);
  return found != buffers_.end() ? &found->second : nullptr;
}

std::vector<std::optional<HostValue>> HostValues::in(const Loop& loop) const {
  std::vector<std::optional<HostValue>> values;
  for (const Instruction& instruction : loop.body) {
    const HostValue* loaded = instruction.kind == Instruction::Kind::Load ? find(instruction.place.buffer) : nullptr;
    if (loaded != nullptr) {
      values.emplace_back(*loaded);
    } else {
      values.push_back(instruction.has_place() ? std::nullopt : applied(instruction, values));
    }
  }
  return values;
}

}  // namespace weft::gpu
