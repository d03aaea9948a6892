#include "ops/builder/views.h"

#include <algorithm>

#include "ops/builder/complex.h"

namespace weft::ops {
namespace {

// Zeroes the steps that are never taken, so that equal views compare equal and composing them cannot overflow.
Placement canonical(Placement placement) {
  const bool empty = element_count(placement.sizes) == 0;
  if (empty) std::ranges::fill(placement.map.start, 0);
  for (size_t axis = 0; axis < placement.sizes.size(); ++axis) {
    if (empty || placement.sizes[axis] == 1) std::ranges::fill(placement.map.steps[axis], 0);
  }
  return placement;
}

// Adds to `position` where `move` along the axes of a view leads in its source.
Dims moved(Dims position, const AffineMap& map, const Dims& move) {
  for (size_t j = 0; j < move.size(); ++j) {
    for (size_t d = 0; d < position.size(); ++d) position[d] += move[j] * map.steps[j][d];
  }
  return position;
}

Dims long_axes(const Dims& sizes) {
  Dims axes = identity_order(sizes.size());
  std::erase_if(axes, [&](int64_t axis) { return sizes[axis] == 1; });
  return axes;
}

class Assembly {
 public:
  void place(Val part, const Placement& placement) {
    if (part.count() == 0) return;
    parts_.push_back(part);
    assemble_.places.push_back(canonical(placement).map);
  }

  Val finish(Val like, const Dims& sizes) const {
    if (parts_.empty()) return reshape(like, sizes);
    if (parts_.size() == 1) return parts_[0];
    return emit_one(assemble_, parts_, like.dtype(), sizes);
  }

 private:
  Vals parts_;
  prim::Assemble assemble_;
};

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail(ErrorKind::Memory, a, " + ", b, " overflows a 64-bit size");
  return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail(ErrorKind::Memory, a, " * ", b, " overflows a 64-bit size");
  return product;
}

int64_t wrap_axis(int64_t axis, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  if (axis < -count || axis >= count) {
    fail(ErrorKind::Index, "got axis ", axis, ", which is out of range: expected ", -count, " to ", count - 1);
  }
  return axis < 0 ? axis + count : axis;
}

Dims axis_range(int64_t first, int64_t last) { return part(identity_order(last), first, last); }

Dims part(const Dims& dims, int64_t first, int64_t last) { return {dims.begin() + first, dims.begin() + last}; }

Dims joined(Dims a, const Dims& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Dims with_size(Dims sizes, int64_t axis, int64_t size) {
  sizes[axis] = size;
  return sizes;
}

Dims broadcast_sizes(const Dims& a, const Dims& b) {
  Dims sizes = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  auto size = sizes.end() - std::ssize(shorter);
  for (const int64_t other : shorter) {
    check(other == *size || other == 1 || *size == 1, "got sizes ", a, " and ", b, ", expected them to broadcast");
    if (*size == 1) *size = other;
    ++size;
  }
  return sizes;
}

Placement Placement::whole(const Dims& sizes) {
  Placement placement{{Dims(sizes.size()), std::vector<Dims>(sizes.size(), Dims(sizes.size()))}, sizes};
  for (size_t axis = 0; axis < sizes.size(); ++axis) placement.map.steps[axis][axis] = 1;
  return placement;
}

Placement Placement::slice(int64_t axis, int64_t start, int64_t length, int64_t step) const {
  Placement result = *this;
  for (size_t d = 0; d < map.start.size(); ++d) {
    result.map.start[d] += start * map.steps[axis][d];
    result.map.steps[axis][d] *= length > 1 ? step : 0;
  }
  result.sizes[axis] = length;
  return result;
}

Placement Placement::select(int64_t axis, int64_t index) const {
  Placement result = slice(axis, index, 1);
  result.map.steps.erase(result.map.steps.begin() + axis);
  result.sizes.erase(result.sizes.begin() + axis);
  return result;
}

Placement Placement::permute(const Dims& order) const {
  Placement result{{map.start, {}}, {}};
  for (const int64_t axis : order) {
    result.map.steps.push_back(map.steps[axis]);
    result.sizes.push_back(sizes[axis]);
  }
  return result;
}

Placement Placement::expand(const Dims& to) const {
  check(to.size() >= sizes.size(), "got sizes ", sizes, ", expected them to broadcast to ", to);
  Placement result{{map.start, std::vector<Dims>(to.size(), Dims(map.start.size()))}, to};
  for (size_t axis = 0, target = to.size() - sizes.size(); axis < sizes.size(); ++axis, ++target) {
    if (sizes[axis] == 1) continue;
    check(sizes[axis] == to[target], "got sizes ", sizes, ", expected them to broadcast to ", to);
    result.map.steps[target] = map.steps[axis];
  }
  return result;
}

Placement Placement::diagonal(int64_t offset, int64_t first, int64_t second) const {
  check(first != second, "got axis ", first, " twice, expected two different axes");
  const int64_t row = -std::clamp<int64_t>(offset, -sizes[first], 0);
  const int64_t column = std::clamp<int64_t>(offset, 0, sizes[second]);
  const int64_t length = std::min(sizes[first] - row, sizes[second] - column);
  Placement result = slice(first, row, length).slice(second, column, length);
  for (size_t d = 0; d < map.start.size(); ++d) result.map.steps[first][d] += result.map.steps[second][d];
  Dims order = identity_order(sizes.size());
  std::erase_if(order, [&](int64_t axis) { return axis == first || axis == second; });
  return result.permute(joined(order, {first}));
}

Placement Placement::unfold(int64_t axis, int64_t size, int64_t step, int64_t dilation) const {
  check(size >= 0 && step > 0 && dilation > 0, "got window size ", size, ", step ", step, " and dilation ", dilation,
        ", expected them to be positive");
  const int64_t extent = checked_add(checked_mul(size - 1, dilation), 1);
  check(extent <= sizes[axis], "got a window of ", extent, ", expected at most the axis's size, ", sizes[axis]);
  Placement result = slice(axis, 0, checked_add((sizes[axis] - extent) / step, 1), step);
  result.map.steps.push_back(slice(axis, 0, size, dilation).map.steps[axis]);
  result.sizes.push_back(size);
  return result;
}

Val view(Val x, Placement placement) {
  if (is_complex(x.dtype())) return complex(view(real(x), placement), view(imag(x), placement));
  placement = canonical(std::move(placement));
  AffineMap& map = placement.map;
  if (const auto* inner = x.made_by<prim::View>()) {
    map.start = moved(inner->map.start, inner->map, map.start);
    for (Dims& step : map.steps) step = moved(Dims(inner->map.start.size()), inner->map, step);
    x = x.source();
  }
  if (placement.sizes == x.sizes() && map == canonical(Placement::whole(x.sizes())).map) return {x.program(), x.id()};
  return emit_one(prim::View{map}, {x}, x.dtype(), placement.sizes);
}

Val expand(Val x, const Dims& sizes) { return view(x, Placement::whole(x.sizes()).expand(sizes)); }

Val permute(Val x, const Dims& order) { return view(x, Placement::whole(x.sizes()).permute(order)); }

Val transpose(Val x, int64_t first, int64_t second) {
  Dims order = identity_order(x.rank());
  if (first != second) std::swap(order[first], order[second]);
  return permute(x, order);
}

Val narrow(Val x, int64_t axis, int64_t start, int64_t length) {
  return view(x, Placement::whole(x.sizes()).slice(axis, start, length));
}

Val reshape(Val x, const Dims& sizes) {
  check(element_count(sizes) == x.count(), "got sizes ", sizes, ", expected the ", x.count(), " elements of ", x);
  if (is_complex(x.dtype())) return complex(reshape(real(x), sizes), reshape(imag(x), sizes));
  if (const std::optional<Scalar> value = constant_of(x)) return full(x.program(), sizes, *value, x.dtype());
  if (x.made_by<prim::Reshape>() != nullptr) x = x.source();

  // Adding and dropping axes of size 1 is a View, which composes with the broadcasts around it.
  const Dims from = long_axes(x.sizes());
  const Dims to = long_axes(sizes);
  if (!std::ranges::equal(from, to, [&](int64_t a, int64_t b) { return x.size(a) == sizes[b]; })) {
    return emit_one(prim::Reshape{}, {x}, x.dtype(), sizes);
  }
  AffineMap map{Dims(x.rank()), std::vector<Dims>(sizes.size(), Dims(x.rank()))};
  for (size_t i = 0; i < to.size(); ++i) map.steps[to[i]][from[i]] = 1;
  return view(x, {map, sizes});
}

Val flatten(Val x) { return reshape(x, {x.count()}); }

Val unsqueeze(Val x, int64_t axis) {
  Placement placement = Placement::whole(x.sizes());
  placement.map.steps.insert(placement.map.steps.begin() + axis, Dims(x.rank()));
  placement.sizes.insert(placement.sizes.begin() + axis, 1);
  return view(x, placement);
}

Val at_least_1d(Val x) { return x.rank() == 0 ? unsqueeze(x, 0) : x; }

Val along(Val vector, int64_t axis, int64_t rank) {
  return reshape(vector, with_size(Dims(rank, 1), axis, vector.count()));
}

Val concatenate(const Vals& parts, int64_t axis) {
  Dims sizes = with_size(parts[0].sizes(), axis, 0);
  for (const Val x : parts) {
    check(x.rank() == parts[0].rank() && with_size(x.sizes(), axis, sizes[axis]) == sizes, "got ", parts[0], " and ", x,
          ", expected the same sizes except on axis ", axis);
    sizes[axis] = checked_add(sizes[axis], x.size(axis));
  }
  Assembly assembly;
  int64_t start = 0;
  for (const Val x : parts) {
    assembly.place(x, Placement::whole(sizes).slice(axis, start, x.size(axis)));
    start += x.size(axis);
  }
  return assembly.finish(parts[0], sizes);
}

Val assemble(const std::vector<std::pair<Val, Placement>>& parts, const Dims& sizes) {
  Assembly assembly;
  for (const auto& [x, placement] : parts) assembly.place(x, placement);
  return assembly.finish(parts[0].first, sizes);
}

Val overwrite(Val base, const Placement& placement, Val source) {
  check(source.sizes() == placement.sizes, "got ", source, " to write, expected sizes ", placement.sizes);
  Assembly assembly;
  assembly.place(base, Placement::whole(base.sizes()));
  assembly.place(source, placement);
  return assembly.finish(base, base.sizes());
}

Val pad(Val x, const Dims& before, const Dims& after, Val fill) {
  Dims sizes = x.sizes();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t cut_before = std::min<int64_t>(before[axis], 0);
    const int64_t kept = checked_add(sizes[axis] + cut_before, std::min<int64_t>(after[axis], 0));
    check(kept >= 0, "got padding ", before[axis], " and ", after[axis], ", expected to crop at most ", sizes[axis]);
    sizes[axis] = checked_add(checked_add(sizes[axis], before[axis]), after[axis]);
    x = narrow(x, axis, -cut_before, kept);
  }
  if (x.count() == 0) return expand(fill, sizes);

  // The border is cut into slabs, so that no element is written twice.
  Assembly assembly;
  Placement inside = Placement::whole(sizes);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t first = std::max<int64_t>(before[axis], 0);
    const int64_t last = first + x.size(axis);
    for (const Placement& slab : {inside.slice(axis, 0, first), inside.slice(axis, last, sizes[axis] - last)}) {
      if (slab.sizes[axis] > 0) assembly.place(expand(fill, slab.sizes), slab);
    }
    inside = inside.slice(axis, first, x.size(axis));
  }
  assembly.place(x, inside);
  return assembly.finish(x, sizes);
}

}  // namespace weft::ops
