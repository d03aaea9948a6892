#include "devices/cuda/results.h"

#include <algorithm>

#include "core/error.h"

namespace weft::cuda {
namespace {

using Kind = Instruction::Kind;

Axis joined_in(const Dims& order, const Dims& sizes, const Dims& strides) {
  Axis axis;
  for (const int64_t d : order) append_run(axis, {sizes[d], strides[d]});
  return axis;
}

// Whether `place` meets each element of `layout` once, and in the layout's order if its own axes are sorted.
bool goes_over(const Loop& loop, const Place& place, const Layout& layout) {
  return place.offset == 0 && joined_in(axes_by_stride(place.strides), loop.sizes, place.strides) ==
                                  joined_in(axes_by_stride(layout.strides), layout.sizes, layout.strides);
}

// Where `other` is while `known` is at each element of `layout`.
std::optional<Operand> beside(const Loop& loop, const Place& known, const Layout& layout, const Place& other,
                              DType dtype) {
  if (!goes_over(loop, known, layout)) return std::nullopt;
  const Dims order = axes_by_stride(layout.strides);
  Dims sizes;
  for (const int64_t d : order) sizes.push_back(layout.sizes[d]);
  const Access flat{{joined_in(axes_by_stride(known.strides), loop.sizes, other.strides)}, other.offset};
  const std::optional<Access> sorted = flat.reshaped(sizes);
  if (!sorted || !sorted->is_simple()) return std::nullopt;
  Operand operand{other.buffer, dtype, *sorted};
  for (size_t i = 0; i < order.size(); ++i) operand.access.axes[order[i]] = sorted->axes[i];
  return operand;
}

// Has the loop load one of its values. The load becomes its first instruction.
void load_in_place_of(Loop& loop, int value, DType dtype, Place place) {
  for (Instruction& instruction : loop.body) {
    for (int& arg : instruction.args) ++arg;
  }
  for (Store& store : loop.stores) ++store.value;
  loop.body[value] = {.kind = Kind::Cast, .dtype = loop.body[value].dtype, .args = {0}};
  loop.body.insert(loop.body.begin(), {.dtype = dtype, .place = std::move(place)});
  simplify(loop);
}

// As above, from the element of `from` that has the position in `layout` which `known` is at.
bool load_in_place_of(Loop& loop, int value, const Place& known, const Layout& layout, const Operand& from) {
  if (!goes_over(loop, known, layout)) return false;
  const Dims order = axes_by_stride(known.strides);  // `known` may lie in the loop, which is about to change
  load_in_place_of(loop, value, from.dtype, {from.buffer, from.access.offset, known.strides});
  std::vector<Axis> axes = axes_along(loop, order);
  axes[0] = joined_in(axes_by_stride(layout.strides), layout.sizes, from.access.layout().strides);
  clear_axes(loop);
  return append_axes(loop, axes, element_count(layout.sizes));
}

bool has_result(const Loop& loop) { return std::ranges::count(loop.body, Kind::Result, &Instruction::kind) > 0; }

std::optional<int> find_load(const Loop& loop, BufferId buffer) {
  const auto found = std::ranges::find_if(loop.body, [&](const Instruction& i) { return i.place.buffer == buffer; });
  return found != loop.body.end() ? std::optional<int>(found - loop.body.begin()) : std::nullopt;
}

int64_t stores_to(const Loop& loop, BufferId buffer) {
  return std::ranges::count_if(loop.stores, [&](const Store& store) { return store.place.buffer == buffer; });
}

// False where it fills another part of the same shape, as the loops of a cat do.
bool may_write_over(const Step& step, const Loop& loop, const Place& place) {
  if (std::ranges::count(step.use().writes, place.buffer) == 0) return false;
  if (step.call || step.donation || step.loop.value().sizes != loop.sizes) return true;
  return std::ranges::any_of(step.loop.value().stores, [&](const Store& store) {
    Layout both{loop.sizes, place.strides};
    both.sizes.push_back(2);
    both.strides.push_back(std::abs(store.place.offset - place.offset));
    return store.place.buffer == place.buffer && (store.place.strides != place.strides || may_overlap_itself(both));
  });
}

Layout result_positions(const KernelCall& call) {
  const ResultShape shape = result_shape(call);
  if (is_any_of<prim::MatMul>(call.primitive)) {
    return {{shape.batch, shape.rows, shape.columns}, {shape.batch_stride(), shape.row_stride(), 1}};
  }
  const Dims sizes = call.outputs[0].access.sizes();
  Dims pixels = sizes;
  pixels[1] = 1;
  Layout positions{sizes, Layout::contiguous(pixels).strides};
  for (int64_t& stride : positions.strides) stride *= shape.row_stride();
  positions.strides[1] = 1;
  return positions;
}

}  // namespace

Epilogue::Epilogue(const KernelCall& call, const Loop& loop)
    : loop_(loop),
      positions_(result_positions(call)),
      result_(std::ranges::find(loop.body, Kind::Result, &Instruction::kind) - loop.body.begin()) {
  if (!has_result(loop)) fail(ErrorKind::Unsupported, "nothing reads the product");
}

std::optional<int> Epilogue::find(const std::function<bool(const Instruction&)>& holds) const {
  const auto found = std::ranges::find_if(loop_.body, holds);
  return found != loop_.body.end() ? std::optional<int>(found - loop_.body.begin()) : std::nullopt;
}

std::optional<int> Epilogue::find_cast(int value, DType dtype) const {
  return find([&](const Instruction& i) { return i.kind == Kind::Cast && i.dtype == dtype && i.args[0] == value; });
}

std::optional<Operand> Epilogue::operand_at(const Place& place, DType dtype) const {
  return beside(loop_, loop_.body[result_].place, positions_, place, dtype);
}

std::vector<Epilogue::Cut> Epilogue::cuts_at(int value, DType dtype, const Dims& order, Buffers& buffers) const {
  std::vector<Cut> cuts;
  for (size_t s = 0; s < loop_.stores.size() && loop_.body[value].dtype == dtype; ++s) {
    const Store& store = loop_.stores[s];
    const BufferId buffer = store.place.buffer;
    if (store.value != value || store.reduction || find_load(loop_, buffer) || stores_to(loop_, buffer) > 1) continue;
    Loop rest = loop_;
    rest.stores.erase(rest.stores.begin() + static_cast<std::ptrdiff_t>(s));
    load_in_place_of(rest, value, dtype, store.place);
    const std::optional<Operand> stored = operand_at(store.place, dtype);
    if (!stored || has_result(rest)) continue;
    cuts.push_back({*stored, rest.stores.empty() ? std::nullopt : std::optional(std::move(rest))});
  }
  const Operand scratch = buffers.add_temporary(-1, dtype, Layout::dense(sizes(), order), false);
  Loop rest = loop_;
  if (load_in_place_of(rest, value, loop_.body[result_].place, positions_, scratch) && !has_result(rest) &&
      !rest.is_copy()) {
    cuts.push_back({scratch, std::move(rest)});
  }
  return cuts;
}

Operand NarrowOutputs::place(const Operand& output, const Dims& order,
                             const std::function<bool(const Operand&)>& suits) {
  const Layout layout = Layout::dense(output.access.sizes(), order);
  if (output.buffer == kNoBuffer) return offer_.buffers.add_temporary(-1, dtype_, layout, false);
  if (output.dtype == dtype_) return output;

  bool is_read_by_loops = offer_.buffers[output.buffer].role == BufferRole::Temporary && !offer_.step.constant;
  std::vector<size_t> readers;
  for (size_t i = 0; i < offer_.later.size(); ++i) {
    const Step& step = offer_.later[i];
    if (step.call && std::ranges::count(step.call->inputs, output.buffer, &Operand::buffer) > 0) {
      is_read_by_loops = false;
    }
    if (step.loop && find_load(*step.loop, output.buffer)) {
      readers.push_back(i);
      changed_.try_emplace(i, *step.loop);
    }
  }
  if (!is_read_by_loops) fail(ErrorKind::Unsupported, "its result is wanted in float32");

  if (const std::optional<Operand> direct = only_rounding(output, readers); direct && suits(*direct)) {
    changed_[readers[0]] = {};
    return narrowings_.emplace_back(gpu::Narrowing{output, *direct}).narrow;
  }
  const Operand narrow = offer_.buffers.add_temporary(-1, dtype_, layout, false);
  for (const size_t reader : readers) {
    Loop& loop = changed_[reader];
    while (const std::optional<int> load = find_load(loop, output.buffer)) {
      const Place& place = loop.body[*load].place;
      if (narrow.access == output.access) {
        load_in_place_of(loop, *load, dtype_, {narrow.buffer, place.offset, place.strides});
      } else if (!load_in_place_of(loop, *load, place, output.access.layout(), narrow)) {
        fail(ErrorKind::Unsupported, "its result is wanted in another layout");
      }
    }
  }
  return narrowings_.emplace_back(gpu::Narrowing{output, narrow}).narrow;
}

// Where the only reader stores, if it just rounds and may as well have run at once.
std::optional<Operand> NarrowOutputs::only_rounding(const Operand& wide, const std::vector<size_t>& readers) const {
  if (readers.size() != 1) return std::nullopt;
  const Loop& loop = changed_.at(readers[0]);
  if (loop.body.size() != 2 || loop.body[1].kind != Kind::Cast || loop.body[1].dtype != dtype_ ||
      loop.stores.size() != 1 || loop.stores[0].reduction) {
    return std::nullopt;
  }
  const Place& to = loop.stores[0].place;
  const auto writes_it = [&](const Step& step) { return may_write_over(step, loop, to); };
  if (offer_.buffers[to.buffer].role == BufferRole::Input ||
      std::ranges::any_of(offer_.later.first(readers[0]), writes_it)) {
    return std::nullopt;
  }
  return beside(loop, loop.body[0].place, wide.access.layout(), to, dtype_);
}

std::vector<gpu::Narrowing> NarrowOutputs::commit() {
  for (auto& [index, loop] : changed_) {
    offer_.later[index].loop = std::move(loop);
    offer_.later[index].donation.reset();
  }
  return std::move(narrowings_);
}

}  // namespace weft::cuda
