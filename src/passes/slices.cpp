#include "passes/slices.h"

#include <algorithm>
#include <cstdlib>

namespace weft {
namespace {

AffineMap map_of(const Slice& slice) {
  AffineMap map{{}, std::vector<Dims>(slice.size(), Dims(slice.size()))};
  for (size_t d = 0; d < slice.size(); ++d) {
    map.start.push_back(slice[d].start);
    map.steps[d][d] = slice[d].size > 1 ? slice[d].step : 0;
  }
  return map;
}

// The map of a slice of the view.
AffineMap restricted(AffineMap map, const Slice& slice) {
  for (size_t j = 0; j < slice.size(); ++j) {
    for (size_t d = 0; d < map.start.size(); ++d) {
      map.start[d] += slice[j].start * map.steps[j][d];
      map.steps[j][d] *= slice[j].size > 1 ? slice[j].step : 0;
    }
  }
  return map;
}

// The map into a source of which only `held` exists.
AffineMap relative_to(AffineMap map, const Slice& held) {
  for (size_t d = 0; d < held.size(); ++d) {
    map.start[d] = (map.start[d] - held[d].start) / held[d].step;
    for (Dims& steps : map.steps) steps[d] /= held[d].step;
  }
  return map;
}

Slice behind_view(const AffineMap& whole, const Slice& slice, const Dims& source) {
  const AffineMap map = restricted(whole, slice);
  Slice read;
  for (size_t d = 0; d < source.size(); ++d) {
    AxisSlice axis{map.start[d], 1, 1};
    for (size_t j = 0; j < slice.size(); ++j) {
      const int64_t step = map.steps[j][d];
      if (step == 0) continue;
      const int64_t first = map.start[d] + std::min<int64_t>(step, 0) * (slice[j].size - 1);
      axis = axis.size > 1 ? AxisSlice{0, 1, source[d]} : AxisSlice{first, std::abs(step), slice[j].size};
    }
    read.push_back(axis);
  }
  return read;
}

// Nothing unless the slice's elements are a slice of the source too.
std::optional<Slice> behind_reshape(const Dims& sizes, const Slice& slice, const Dims& source) {
  const Access elements = Access::of(Layout::contiguous(sizes)).viewed(map_of(slice), sizes_of(slice)).value();
  Axis runs = elements.joined(0, sizes.size());
  Slice read(source.size());
  int64_t unit = 1;
  for (size_t d = source.size(); d-- > 0; unit *= source[d]) {
    AxisSlice& axis = read[d] = {elements.offset / unit % source[d], 1, 1};
    if (runs.empty() || runs.back().stride >= unit * source[d]) continue;
    Run& run = runs.back();
    if (run.stride % unit != 0) return std::nullopt;
    axis.step = run.stride / unit;
    axis.size = std::min(run.size, ceil_div(source[d] - axis.start, axis.step));
    if (axis.size == run.size) {
      runs.pop_back();
    } else if (axis.size * axis.step == source[d] && run.size % axis.size == 0) {
      run = {run.size / axis.size, unit * source[d]};
    } else {
      return std::nullopt;
    }
  }
  return runs.empty() ? std::optional(read) : std::nullopt;
}

}  // namespace

Slice whole_slice(const Dims& sizes) {
  Slice slice;
  for (const int64_t size : sizes) slice.push_back({0, 1, size});
  return slice;
}

Dims sizes_of(const Slice& slice) {
  Dims sizes;
  for (const AxisSlice& axis : slice) sizes.push_back(axis.size);
  return sizes;
}

Slice computable_slice(const Program& program, const Node& node, Slice wanted) {
  const TensorType& type = program.type(node.outputs[0]);
  Slice whole = whole_slice(type.sizes);
  if (wanted == whole) return whole;
  // A function of integers may raise on an element that nobody reads.
  if (is_any_of<prim::Cast, prim::View, prim::Reduce>(node) ||
      (is_any_of<prim::Map>(node) && is_float(program.type(node.inputs.back()).dtype))) {
    return wanted;
  }
  if (is_any_of<prim::Reshape>(node) && behind_reshape(type.sizes, wanted, program.type(node.inputs[0]).sizes)) {
    return wanted;
  }
  // Only rows are left out of products, so that a weight stays as it is packed.
  const bool has_row_count = node.inputs.size() > 2 && program.type(node.inputs.back()).sizes.empty();
  const auto* const attention = node.as<prim::Attention>();
  if ((is_matrix_product(node.primitive) && !has_row_count) ||
      (attention != nullptr && !attention->rule.causal && attention->rule.dropout == 0)) {
    whole.end()[-2] = wanted.end()[-2];
  }
  return whole;
}

Slice slice_read(const Program& program, const Node& node, size_t input, const Slice& slice) {
  const Dims& sizes = program.type(node.outputs[0]).sizes;
  const Dims& source = program.type(node.inputs[input]).sizes;
  Slice read = whole_slice(source);
  if (element_count(sizes) == 0) return read;
  if (const auto* const view = node.as<prim::View>()) return behind_view(view->map, slice, source);
  if (sizes_of(slice) == sizes) return read;
  if (is_any_of<prim::Reshape>(node)) return behind_reshape(sizes, slice, source).value();
  if (is_any_of<prim::Map, prim::Cast, prim::Reduce>(node)) {
    for (size_t d = 0; d < sizes.size(); ++d) read[d] = sizes[d] == source[d] ? slice[d] : read[d];
  } else if (input == 0 || (is_any_of<prim::Attention>(node) && input == 3)) {
    read.end()[-2] = slice.end()[-2];
  }
  return read;
}

std::vector<ValueId> copy_sliced(const Program& from, const Node& node, const Slice& slice, std::vector<ValueId> inputs,
                                 Program& to) {
  Primitive primitive = node.primitive;
  if (auto* const view = std::get_if<prim::View>(&primitive))
    view->map = relative_to(restricted(view->map, slice), slice_read(from, node, 0, slice));
  std::vector<TensorType> types;
  for (const ValueId output : node.outputs) {
    TensorType& type = types.emplace_back(TensorType{from.type(output).dtype, sizes_of(slice)});
    type.sizes.resize(from.type(output).sizes.size());  // attention's log-sum-exp has no last axis
  }
  to.set_origin(from.origin(node.outputs[0]), from.graph_node(node.outputs[0]));
  return to.add(std::move(primitive), std::move(inputs), std::move(types));
}

ValueId view_within(Program& program, ValueId value, const Slice& held, const Slice& wanted) {
  if (held == wanted) return value;
  return program.add(prim::View{relative_to(map_of(wanted), held)}, {value},
                     {{program.type(value).dtype, sizes_of(wanted)}})[0];
}

}  // namespace weft
