#include "devices/cpu/loops/program.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/error.h"
#include "core/memory.h"
#include "devices/cpu/loops/roundings.h"
#include "devices/cpu/machine.h"
#include "passes/coverage.h"
#include "passes/verify/invalid_plan.h"

namespace weft::cpu {
namespace {

using Kind = TileOp::Kind;

constexpr int64_t kSmallestTile = 256;
constexpr int64_t kLargestTile = 4096;
constexpr int64_t kMostRunningColumns = 16384;
// From this width on, a call for each row costs less than gathering the rows would.
constexpr int64_t kWideRow = 256;
constexpr int64_t kTransposedWidth = 32;
constexpr int64_t kColumnQuantum = 32;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// Turns instructions into ops, joining those for which there is a chain.
class Translator {
 public:
  Translator(LoopProgram& program, bool joins_chains)
      : program_(program),
        joins_chains_(joins_chains),
        loop_(program.space.loop),
        uses_(loop_.body.size()),
        only_stored_(loop_.body.size(), true),
        values_(loop_.body.size(), -1) {
    for (const Instruction& instruction : loop_.body) {
      if (is_float(instruction.dtype) && compute_type(instruction.dtype) == DType::F32) bool_tile_ = DType::F32;
      for (const int arg : instruction.args) {
        ++uses_[arg];
        only_stored_[arg] = false;
      }
    }
    for (const Store& store : loop_.stores) {
      ++uses_[store.value];
      if (store.reduction) only_stored_[store.value] = false;
    }
  }

  void run() {
    for (const Store& store : loop_.stores) {
      const DType dtype = loop_.body[store.value].dtype;
      if (store.reduction) {
        add_reduction(store, *store.reduction, value_to_reduce(store.value), dtype);
      } else if (is_short_float(dtype) && is_only_copied(store.value)) {
        cover("own width", "copy of short floats");
        const int value = add_load(loop_.body[store.value], DType::I16, DType::I16);
        program_.stores.push_back({value, add_stream(store.place, DType::I16)});
      } else {
        const int value = value_as(store.value, tile_type(dtype));
        program_.stores.push_back({value, add_stream(store.place, stream_type(dtype))});
      }
    }
  }

 private:
  // A call that the next instruction may still join.
  struct Pending {
    std::string name;
    ElementOp::Loop function = nullptr;
    std::vector<int> args;
  };

  DType tile_type(DType dtype) const {
    if (dtype == DType::Bool) return bool_tile_;
    return is_integer(dtype) ? dtype : compute_type(dtype);
  }

  DType stream_type(DType dtype) const { return dtype == DType::Bool && bool_tile_ == DType::U8 ? DType::U8 : dtype; }

  int add_stream(const Place& place, DType dtype) {
    program_.streams.push_back({place, dtype, program_.space.row_stride(place), program_.space.column_stride(place)});
    return static_cast<int>(program_.streams.size()) - 1;
  }

  int add(const TileOp& op) {
    program_.ops.push_back(op);
    return static_cast<int>(program_.ops.size()) - 1;
  }

  int add_call(const Pending& call, DType tile) {
    TileOp op{.dtype = tile, .function = call.function, .arg_count = static_cast<int>(call.args.size())};
    verify(call.args.size() <= op.args.size(), "the chain '", call.name, "' has ", call.args.size(),
           " inputs, expected at most ", op.args.size());
    std::ranges::copy(call.args, op.args.begin());
    if (tile == DType::F32 && !call.name.empty()) cover("chain", call.name);
    if (tile != compute_type(tile) && !call.name.empty()) cover("own width", to_text(tile));
    if (!call.name.empty()) program_.description += text(program_.description.empty() ? "" : ", ", call.name);
    return add(op);
  }

  int add_constant(Kind kind, const Instruction& constant, DType tile) {
    TileOp op{kind, tile};
    constant.value.store(&op.bits, tile);
    return add(op);
  }

  bool is_only_copied(int index) const {
    return loop_.body[index].kind == Instruction::Kind::Load && only_stored_[index];
  }

  int add_load(const Instruction& load, DType stored, DType tile) {
    const bool repeats = program_.space.row_stride(load.place) == 0 && loop_.sizes[program_.space.row_axes - 1] > 1;
    return add({repeats ? Kind::ReadRepeated : Kind::Read, tile, -1, add_stream(load.place, stored)});
  }

  int convert(int value, DType dtype) {
    const DType tile = tile_type(dtype);
    return add_call({"", program_.functions->conversion(program_.ops[value].dtype, dtype, tile), {value}}, tile);
  }

  // Writing a tile of floats rounds it too.
  int round(int value, int index) {
    const DType dtype = loop_.body[index].dtype;
    // Every type reaches a short float through float32.
    if (is_short_float(dtype) && program_.ops[value].dtype != DType::F32) value = convert(value, DType::F32);
    const DType tile = program_.ops[value].dtype;
    const bool is_rounded_later = tile == DType::F32 && tile_type(dtype) == tile && only_stored_[index];
    return tile == dtype || is_rounded_later ? value : convert(value, dtype);
  }

  // Integers are reduced at their own width.
  int value_to_reduce(int index) {
    const Instruction& cast = loop_.body[index];
    const bool only_widens = cast.kind == Instruction::Kind::Cast && cast.dtype == DType::I64 &&
                             is_integer(stream_type(loop_.body[cast.args[0]].dtype));
    if (only_widens) index = cast.args[0];
    return value_as(index, tile_type(loop_.body[index].dtype));
  }

  void add_reduction(const Store& store, prim::Reduction kind, int value, DType dtype) {
    std::vector<TileReduction>& all = program_.reductions;
    auto same = std::ranges::find_if(
        all, [&](const TileReduction& other) { return other.kind == kind && other.value == value; });
    if (same == all.end()) {
      constexpr std::array kNames{"sum", "product", "max", "min", "moments"};
      program_.description += text(program_.description.empty() ? "" : ", ", kNames[static_cast<size_t>(kind)]);
      same = all.insert(same, {kind, dtype, value, program_.functions->reducer(kind, program_.ops[value].dtype), {}});
    }
    same->outputs.push_back(store);
    if (program_.accumulator_stream >= 0) return;
    Place accumulators{.strides = Dims(loop_.sizes.size())};
    program_.accumulator_count = 1;
    for (size_t d = loop_.sizes.size(); d-- > 0;) {
      if (store.place.strides[d] == 0) continue;
      accumulators.strides[d] = program_.accumulator_count;
      program_.accumulator_count *= loop_.sizes[d];
    }
    program_.accumulator_stream = add_stream(accumulators, DType::F64);
  }

  bool is_single_value(int index) const {
    const Instruction& instruction = loop_.body[index];
    return instruction.kind == Instruction::Kind::Constant && !std::isnan(instruction.value.to_double());
  }

  // Such as a norm's statistics. Spreading them over a tile would cost as much as the arithmetic.
  bool is_single_in_row(int index) const {
    const Instruction& load = loop_.body[index];
    return load.kind == Instruction::Kind::Load && load.dtype == DType::F32 && !program_.transposes &&
           program_.space.column_stride(load.place) == 0 && loop_.sizes.back() >= kWideRow;
  }

  // The stages for a constant bound are wrong for a NaN.
  bool can_be_single(const Instruction& map, int index) const {
    return is_single_value(index) || (is_single_in_row(index) && !is_one_of(map.op->name, {"maximum", "minimum"}));
  }

  int add_single(int index) {
    const Instruction& instruction = loop_.body[index];
    if (instruction.kind == Instruction::Kind::Constant) return add_constant(Kind::Single, instruction, DType::F32);
    if (program_.space.row_stride(instruction.place) != 0) program_.row_by_row = true;
    return add({Kind::ReadSingle, DType::F32, -1, add_stream(instruction.place, DType::F32)});
  }

  // The type of the tiles that it works on. Integers keep their width where wrapping early changes nothing.
  DType compute_of(const Instruction& map) const {
    const DType dtype = loop_.body[map.args.back()].dtype;
    const bool is_uniform = std::ranges::all_of(
        map.args, [&](int arg) { return loop_.body[arg].dtype == dtype || loop_.body[arg].dtype == DType::Bool; });
    const bool keeps_width = is_uniform && (map.dtype == dtype || gives_truth(map)) &&
                             program_.functions->function(map.op->name, tile_type(dtype)) != nullptr;
    return keeps_width ? tile_type(dtype) : compute_type(dtype);
  }

  static bool gives_truth(const Instruction& map) {
    return map.op->name.starts_with("logical_") ||
           is_one_of(map.op->name, {"eq", "ne", "lt", "le", "gt", "ge", "outside"});
  }

  bool can_start_chain(int index) const {
    const Instruction& map = loop_.body[index];
    return map.kind == Instruction::Kind::Map && uses_[index] == 1 && compute_of(map) == DType::F32 &&
           (map.dtype == DType::F32 || (map.dtype == DType::Bool && gives_truth(map)));
  }

  int value_as(int index, DType tile) {
    const Instruction& instruction = loop_.body[index];
    if (instruction.kind == Instruction::Kind::Constant && tile != tile_type(instruction.dtype)) {
      return add_constant(Kind::Fill, instruction, tile);
    }
    const int value = value_of(index);
    return program_.ops[value].dtype == tile ? value : convert(value, tile);
  }

  Pending call_of(const Instruction& map) {
    const DType compute = compute_of(map);
    std::vector<int> args = map.args;
    if (is_one_of(map.op->name, {"add", "mul", "logical_or"}) &&
        (can_be_single(map, args[0]) || (!can_start_chain(args[0]) && can_start_chain(args[1])))) {
      std::swap(args[0], args[1]);
    }
    Pending call{std::string(map.op->name), program_.functions->function(map.op->name, compute)};
    if (call.function == nullptr) call.function = map.op->loop(compute);
    const bool vectorised = compute == DType::F32 && program_.functions->chain(call.name) != nullptr;
    size_t singles = 0;
    while (vectorised && singles + 1 < args.size() && can_be_single(map, args[singles + 1])) ++singles;
    while (singles > 0 && program_.functions->chain(call.name + std::string(singles, '#')) == nullptr) --singles;
    call.name.append(singles, '#');
    if (vectorised && can_start_chain(args[0])) {
      const Pending before = call_of(loop_.body[args[0]]);
      const std::string joined = text(before.name, " ", call.name);
      const bool joins = joins_chains_ && program_.functions->chain(joined) != nullptr;
      call.args = joins ? before.args : std::vector{add_call(before, compute)};
      if (joins) {
        call.name = joined;
        cover(Optimisation::Chains);
      }
    } else {
      call.args = {value_as(args[0], compute)};
    }
    for (size_t i = 1; i < args.size(); ++i) {
      call.args.push_back(i <= singles ? add_single(args[i]) : value_as(args[i], compute));
    }
    if (vectorised) call.function = program_.functions->chain(call.name);
    if (call.function == nullptr) fail(ErrorKind::Unsupported, map.op->name, " is not defined for ", compute);
    return call;
  }

  int translate(int index) {
    const Instruction& instruction = loop_.body[index];
    const DType tile = tile_type(instruction.dtype);
    const auto add_source = [&](Kind kind) {
      return add(
          {kind, tile, -1, add_stream(instruction.place, stream_type(instruction.dtype)), instruction.value.bits()});
    };
    switch (instruction.kind) {
      case Instruction::Kind::Load: {
        const int value = add_load(instruction, stream_type(instruction.dtype), tile);
        // Memory from outside may hold a true that is not 1.
        return instruction.dtype == DType::Bool && tile == DType::U8 ? convert(value, DType::Bool) : value;
      }
      case Instruction::Kind::Result:
        program_.result_bytes = size_of(tile);
        return add_source(Kind::Result);
      case Instruction::Kind::Index:
        return add_source(Kind::Index);
      case Instruction::Kind::Random:
        return add_source(Kind::Random);
      case Instruction::Kind::Constant:
        return add_constant(Kind::Fill, instruction, tile);
      case Instruction::Kind::Cast:
        return round(value_of(instruction.args[0]), index);
      case Instruction::Kind::Map:
        break;
    }
    const int value = add_call(call_of(instruction), compute_of(instruction));
    return gives_truth(instruction) ? value : round(value, index);
  }

  int value_of(int index) {
    if (values_[index] < 0) values_[index] = translate(index);
    return values_[index];
  }

  LoopProgram& program_;
  bool joins_chains_;
  DType bool_tile_ = DType::U8;  // float32 beside float32, so that masks stay in the vectors of the values they select
  const Loop& loop_;
  std::vector<int> uses_;
  std::vector<bool> only_stored_;
  std::vector<int> values_;
};

// The last op that reads each value; ops.size() if a store or a reduction does.
std::vector<int> last_uses(const LoopProgram& program) {
  const auto end = static_cast<int>(program.ops.size());
  std::vector<int> last(end);
  for (int i = 0; i < end; ++i) {
    for (const int arg : std::span(program.ops[i].args).first(program.ops[i].arg_count)) last[arg] = i;
  }
  for (const TileStore& store : program.stores) last[store.value] = end;
  for (const TileReduction& reduction : program.reductions) last[reduction.value] = end;
  return last;
}

// Lets calls write straight to memory, unless that would destroy an input that is still needed.
void choose_direct_stores(LoopProgram& program, BufferId shared, const std::vector<int>& last) {
  const auto is_shared = [&](const TileStore& store) {
    const BufferId buffer = program.streams[store.stream].place.buffer;
    return buffer == shared || loads_from(program.space.loop, buffer);
  };
  std::stable_partition(program.stores.begin(), program.stores.end(), std::not_fn(is_shared));
  for (const TileStore& store : program.stores) {
    const Stream& stream = program.streams[store.stream];
    TileOp& op = program.ops[store.value];
    bool safe = op.kind == Kind::Call && op.stream < 0 && op.dtype == stream.dtype;
    for (size_t i = 0; i < program.ops.size() && is_shared(store); ++i) {
      const TileOp& input = program.ops[i];
      const bool may_overlap =
          input.kind == Kind::Result ||
          (input.kind == Kind::Read && program.streams[input.stream].place.strides == stream.place.strides);
      if (may_overlap && last[i] > store.value) safe = false;
    }
    if (safe) op.stream = store.stream;
  }
}

void assign_slots(LoopProgram& program, const std::vector<int>& last) {
  std::vector<int> free;
  const auto is_kept = [](const TileOp& op) { return op.kind == Kind::Fill || op.kind == Kind::ReadRepeated; };
  for (int i = 0; i < std::ssize(program.ops); ++i) {
    TileOp& op = program.ops[i];
    if (op.kind == Kind::Single || op.kind == Kind::ReadSingle) continue;
    // A call may write over an argument only if their elements are the same size.
    std::vector<int> free_afterwards;
    for (const int arg : std::span(op.args).first(op.arg_count)) {
      const TileOp& source = program.ops[arg];
      std::vector<int>& list = source.dtype == op.dtype ? free : free_afterwards;
      if (last[arg] == i && source.slot >= 0 && !is_kept(source) && std::ranges::count(list, source.slot) == 0) {
        list.push_back(source.slot);
      }
    }
    if (free.empty() || is_kept(op)) {
      op.slot = program.slot_count++;
    } else {
      op.slot = free.back();
      free.pop_back();
    }
    free.insert(free.end(), free_afterwards.begin(), free_afterwards.end());
  }
}

void choose_column_reducers(LoopProgram& program) {
  if (program.accumulator_stream < 0) return;
  const Stream& accumulators = program.streams[program.accumulator_stream];
  const Dims& sizes = program.space.loop.sizes;
  if (accumulators.column == 0 || accumulators.row != 0 || sizes.back() > kMostRunningColumns) return;
  for (TileReduction& reduction : program.reductions) {
    if (reduction.dtype == DType::F32) reduction.by_columns = program.functions->column_reducer(reduction.kind);
    if (reduction.by_columns.add != nullptr) program.running_plane = round_up(sizes.back(), kColumnQuantum);
  }
}

void choose_tile_size(LoopProgram& program) {
  int64_t element_bytes = program.ops.empty() ? 4 : 1;
  for (const TileOp& op : program.ops) element_bytes = std::max(element_bytes, size_of(op.dtype));
  const int64_t live_tiles = program.slot_count + std::ssize(program.stores) + 1;
  const int64_t fitting = cache_sizes().l1 * 3 / 4 / (live_tiles * element_bytes);
  program.tile_size = std::clamp(fitting / kSmallestTile * kSmallestTile, kSmallestTile,
                                 kLargestTile * std::max<int64_t>(4 / element_bytes, 1));
  program.slot_size = std::min(program.tile_size * 3 / 2 + kColumnQuantum, program.space.rows * program.space.columns);
  // The extra line keeps slots from falling on the same cache sets.
  program.slot_bytes = round_up(program.slot_size * element_bytes, kAlignment) + kAlignment;
}

bool lies_across(LoopSpace& space) {
  return std::ranges::any_of(space.loop.places(), [&](const Place* place) {
    return place->buffer != kNoBuffer && std::abs(space.row_stride(*place)) == 1 &&
           std::abs(space.column_stride(*place)) > 1;
  });
}

}  // namespace

LoopProgram::LoopProgram(LoopSpace loop_space, BufferId shared, const LoopFunctions& loop_functions, bool joins_chains)
    : space(std::move(loop_space)), functions(&loop_functions) {
  if (joins_chains) turn_roundings_into_maps(space.loop);
  transposes = lies_across(space);
  Translator(*this, joins_chains).run();
  const std::vector<int> last = last_uses(*this);
  choose_direct_stores(*this, shared, last);
  assign_slots(*this, last);
  choose_column_reducers(*this);
  choose_tile_size(*this);
}

TileShape LoopProgram::tile_shape(TileShape segment, int64_t result_stride) const {
  const int64_t width = transposes ? std::max(kTransposedWidth, tile_size / segment.rows) : tile_size;
  const int64_t pieces = std::max<int64_t>((segment.columns + width / 2) / width, 1);
  const int64_t columns = std::min(segment.columns, round_up(ceil_div(segment.columns, pieces), kColumnQuantum));
  if (row_by_row) return {1, columns};
  const bool reduces_down = accumulator_stream >= 0 && streams[accumulator_stream].column != 0;
  const auto has_gaps = [&](const Stream& stream) {
    return stream.place.buffer != kNoBuffer && stream.column == 1 && stream.row != 0 && stream.row != columns;
  };
  if (columns >= kWideRow && !transposes && (!reduces_down || running_plane > 0) &&
      ((result_bytes > 0 && result_stride != columns) || std::ranges::any_of(streams, has_gaps))) {
    return {1, columns};
  }
  const int64_t rows = std::max<int64_t>(tile_size / columns, 1);
  return {reduces_down ? std::min(rows, kMostRowsToReduce) : rows, columns};
}

}  // namespace weft::cpu
