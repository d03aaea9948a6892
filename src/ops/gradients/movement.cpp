// Gradients of the primitives that move elements: views, assembly, indexing and sorting.
#include <algorithm>
#include <cstdlib>

#include "ops/builder/complex.h"
#include "ops/builder/reduce.h"
#include "ops/builder/selection.h"
#include "ops/gradients/primitive_rules.h"

namespace weft::ops {
namespace {

bool stays(const Dims& step) {
  return std::ranges::all_of(step, [](int64_t amount) { return amount == 0; });
}

// Sums over the axes along which the view repeats its source.
Val without_repeats(const ViewTangent& part) {
  Dims axes = identity_order(part.map.steps.size());
  std::erase_if(axes, [&](int64_t axis) { return !stays(part.map.steps[axis]); });
  return sum(part.tangent, axes);
}

// True only if no two positions of the view are one element. Its strides must nest, were the source contiguous.
bool is_one_to_one(const Placement& view, const Dims& source_sizes) {
  const Dims strides = Layout::contiguous(source_sizes).strides;
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (size_t j = 0; j < view.sizes.size(); ++j) {
    int64_t stride = 0;
    for (size_t d = 0; d < strides.size(); ++d) stride += view.map.steps[j][d] * strides[d];
    if (view.sizes[j] > 1) runs.emplace_back(std::abs(stride), view.sizes[j]);
  }
  std::ranges::sort(runs);
  int64_t extent = 1;
  for (const auto& [stride, size] : runs) {
    if (stride < extent) return false;
    extent += (size - 1) * stride;
  }
  return true;
}

// Tangents of views that share no element.
struct Mosaic {
  ViewBounds bounds;
  Vals parts{};
  prim::Assemble assemble{};

  Val finish(const Dims& sizes) {
    int64_t covered = 0;
    for (const Val x : parts) covered += x.count();
    if (covered == element_count(sizes)) return emit_one(assemble, parts, parts[0].dtype(), sizes);
    AffineMap whole = Placement::whole(sizes).map;
    for (size_t d = 0; d < sizes.size(); ++d) whole.steps[d][d] = sizes[d] > 1 ? 1 : 0;
    parts.insert(parts.begin(), zeros(parts[0], sizes));
    assemble.places.insert(assemble.places.begin(), whole);
    return emit_one(assemble, parts, parts[0].dtype(), sizes);
  }
};

// For a view that overlaps itself, as sliding windows do.
Val scattered_back(Val g, const AffineMap& map, const Dims& sizes) {
  const Dims flat{element_count(sizes)};
  const Val positions = view(reshape(iota(g.program(), flat[0]), sizes), {map, g.sizes()});
  return reshape(scatter(zeros(g, flat), Selection::slices(flat, 0, positions), g, Combine::Add), sizes);
}

Selection selection_of(const prim::Indexing& indexing, const Vals& inputs, int64_t first_index) {
  return {indexing, {inputs.begin() + first_index, inputs.end()}, inputs[first_index].sizes()};
}

Val count_where(Val mask, Val like) { return cast(mask, like.dtype()); }

// Of the updates to one element, only the last is seen.
Vals replacement_gradients(Val g, const Selection& selection) {
  const Val order = reshape(iota(g.program(), element_count(selection.sizes)), selection.sizes);
  const Val last = scatter(full(g.program(), g.sizes(), -1, DType::I64), selection, order, Combine::Replace);
  return {scatter(g, selection, zeros(g, {}), Combine::Replace),
          where(eq(gather(last, selection), order), gather(g, selection), 0)};
}

// Equal extremes share the gradient.
Vals extreme_gradients(Val g, const Selection& selection, Val table, Val updates, Val result) {
  const Val table_wins = eq(table, result) | ne(table, table);
  const Val update_wins = eq(updates, gather(result, selection)) | ne(updates, updates);
  const Val share = g / scatter(count_where(table_wins, g), selection, count_where(update_wins, g), Combine::Add);
  return {where(table_wins, share, 0), where(update_wins, gather(share, selection), 0)};
}

Vals factor_gradients(Val g, const Selection& selection, Val table, Val updates) {
  const auto total_at = [&](Val factors, Combine combine) {
    return scatter(full(g.program(), g.sizes(), combine == Combine::Multiply, g.dtype()), selection, factors, combine);
  };
  const Val others = product_of_others(
      updates, [&](Val x) { return gather(total_at(x, Combine::Add), selection); },
      [&](Val x) { return gather(total_at(x, Combine::Multiply), selection); });
  return {g * total_at(updates, Combine::Multiply), gather(g * table, selection) * others};
}

}  // namespace

std::optional<Placement> inverse_view(const Placement& view, const Dims& source_sizes) {
  if (element_count(view.sizes) != element_count(source_sizes)) return std::nullopt;
  const size_t rank = view.sizes.size();
  Placement inverse{{Dims(rank), std::vector<Dims>(source_sizes.size(), Dims(rank))}, source_sizes};
  for (size_t j = 0; j < rank; ++j) {
    if (view.sizes[j] == 1) continue;
    const Dims& steps = view.map.steps[j];
    if (std::ranges::count(steps, 0) + 1 != std::ssize(steps)) return std::nullopt;
    const auto d = std::ranges::find_if(steps, [](int64_t step) { return step != 0; }) - steps.begin();
    if (view.sizes[j] != source_sizes[d]) return std::nullopt;
    inverse.map.start[j] = view.map.start[d];
    inverse.map.steps[d][j] = steps[d];
  }
  return inverse;
}

Val gradient_of_views(const std::vector<ViewTangent>& views, const Dims& sizes) {
  Val gradient;
  const auto add = [&](Val term) { gradient = gradient ? gradient + term : term; };
  std::vector<Mosaic> mosaics;
  for (const ViewTangent& part : views) {
    const Val g = without_repeats(part);
    const Placement placement{part.map, g.sizes()};
    if (const std::optional<Placement> inverse = inverse_view(placement, sizes)) {
      add(view(g, *inverse));
    } else if (is_one_to_one(placement, sizes)) {
      const ViewBounds bounds(placement.map, placement.sizes);
      if (mosaics.empty() || !mosaics.back().bounds.join(bounds)) mosaics.push_back({bounds});
      mosaics.back().parts.push_back(g);
      mosaics.back().assemble.places.push_back(part.map);
    } else {
      add(scattered_back(g, part.map, sizes));
    }
  }
  for (Mosaic& mosaic : mosaics) add(mosaic.finish(sizes));
  return gradient;
}

Vals input_gradients(const prim::Assemble& assemble, const NodeTangents& at) {
  Val g = at.tangents[0];
  int64_t written = 0;
  for (const Val x : at.inputs) written += x.count();
  Vals gradients(at.inputs.size());
  for (size_t i = gradients.size(); i-- > 0;) {
    const Placement place{assemble.places[i], at.inputs[i].sizes()};
    gradients[i] = view(g, place);
    if (written > g.count() && i > 0) g = overwrite(g, place, zeros(g, place.sizes));
  }
  return gradients;
}

Vals input_gradients(const prim::Gather& read, const NodeTangents& at) {
  const Val g = at.tangents[0];
  return {scatter(zeros(g, at.inputs[0].sizes()), selection_of(read.indexing, at.inputs, 1), g, Combine::Add)};
}

Vals input_gradients(const prim::Scatter& write, const NodeTangents& at) {
  const Val g = at.tangents[0];
  const Selection selection = selection_of(write.indexing, at.inputs, 2);
  switch (write.combine) {
    case Combine::Add:
      return {g, gather(g, selection)};
    case Combine::Replace:
      return replacement_gradients(g, selection);
    case Combine::Multiply:
      return factor_gradients(g, selection, at.inputs[0], at.inputs[1]);
    default:
      return extreme_gradients(g, selection, at.inputs[0], at.inputs[1], at.outputs[0]);
  }
}

// As in PyTorch, the parts of a complex gradient are the gradients of the parts.
Vals input_gradients(const prim::Complex&, const NodeTangents& at) {
  return {real(at.tangents[0]), imag(at.tangents[0])};
}

Vals input_gradients(const prim::Sort& sort, const NodeTangents& at) {
  const Val g = at.tangents[0];
  const Dims sizes = at.inputs[0].sizes();
  return {scatter(zeros(g, sizes), Selection::elements(sizes, sort.axis, at.outputs[1]), g, Combine::Add)};
}

}  // namespace weft::ops
