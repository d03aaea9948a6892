// Ops that join, pad and rearrange tensors.
#include <algorithm>

#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Vals in_common_dtype(Vals parts) {
  DType dtype = parts[0].dtype();
  for (const Val x : parts) dtype = promote(dtype, x.dtype());
  for (Val& x : parts) x = cast(x, dtype);
  return parts;
}

Val cat(const Call& c) {
  Vals parts = in_common_dtype(c.tensors("tensors"));
  const Val first = parts[0];
  // PyTorch lets an empty vector stand beside tensors of any sizes.
  std::erase_if(parts, [](Val x) { return x.rank() == 1 && x.count() == 0; });
  if (parts.empty()) return first;
  return concatenate(parts, c.axis(expect_rank(parts[0], "input", 1, INT64_MAX).rank()));
}

Val stack(const Call& c) {
  Vals parts = in_common_dtype(c.tensors("tensors"));
  const Dims sizes = parts[0].sizes();
  const int64_t axis = c.axis(std::ssize(sizes) + 1);
  for (Val& x : parts) x = unsqueeze(expect_sizes(x, "input", sizes), axis);
  return concatenate(parts, axis);
}

Val constant_pad(const Call& c) {
  const Val x = c.self();
  const Dims amounts = c.integers("pad");
  check(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * x.rank(), "got padding ", amounts,
        ", expected a pair for each of some last axes of ", x);
  Dims before(x.rank());
  Dims after(x.rank());
  for (int64_t pair = 0; pair < std::ssize(amounts) / 2; ++pair) {
    before[x.rank() - 1 - pair] = amounts[2 * pair];
    after[x.rank() - 1 - pair] = amounts[2 * pair + 1];
  }
  return pad(x, before, after, fill_value(c.number("value"), x.dtype()));
}

Val repeat(const Call& c) {
  const Val x = c.self();
  const Dims repeats = c.integers("repeats");
  check(std::ssize(repeats) >= x.rank(), "got repeats ", repeats, ", expected one for each axis of ", x);
  const Dims sizes = joined(Dims(repeats.size() - x.rank(), 1), x.sizes());
  Dims spaced;
  Dims tiled;
  Dims result;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    spaced.insert(spaced.end(), {1, sizes[axis]});
    tiled.insert(tiled.end(), {repeats[axis], sizes[axis]});
    result.push_back(checked_mul(repeats[axis], sizes[axis]));
  }
  return reshape(expand(reshape(x, spaced), tiled), result);
}

Val rolled(Val x, int64_t axis, int64_t shift) {
  if (x.count() == 0) return x;
  const int64_t size = x.size(axis);
  const int64_t moved = shift % size < 0 ? shift % size + size : shift % size;
  return concatenate({narrow(x, axis, size - moved, moved), narrow(x, axis, 0, size - moved)}, axis);
}

Val roll(const Call& c) {
  const Val x = c.self();
  const Dims shifts = c.integers("shifts");
  const Dims axes = c.integers("dims");
  check(shifts.size() == std::max<size_t>(axes.size(), 1), "got shifts ", shifts, " and axes ", axes,
        ", expected one shift for each axis");
  if (axes.empty()) return reshape(rolled(flatten(x), 0, shifts[0]), x.sizes());
  Val result = at_least_1d(x);
  for (size_t i = 0; i < axes.size(); ++i) result = rolled(result, wrap_axis(axes[i], x.rank()), shifts[i]);
  return reshape(result, x.sizes());
}

// Splits the last three axes into five, permutes those, and joins them into three again.
Val shuffled(Val x, const Dims& five, Dims order, const Dims& three) {
  const int64_t leading = x.rank() - 3;
  const Dims batch = part(x.sizes(), 0, leading);
  for (int64_t& axis : order) axis += leading;
  return reshape(permute(reshape(x, joined(batch, five)), joined(axis_range(0, leading), order)), joined(batch, three));
}

Val pixel_shuffle(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 3, INT64_MAX);
  const int64_t r = c.integer("upscale_factor");
  check(r > 0 && x.size(-3) % checked_mul(r, r) == 0, "got factor ", r,
        ", expected its square to divide the channels of ", x);
  const int64_t channels = x.size(-3) / (r * r);
  return shuffled(x, {channels, r, r, x.size(-2), x.size(-1)}, {0, 3, 1, 4, 2},
                  {channels, checked_mul(x.size(-2), r), checked_mul(x.size(-1), r)});
}

Val pixel_unshuffle(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 3, INT64_MAX);
  const int64_t r = c.integer("downscale_factor");
  check(r > 0 && x.size(-2) % r == 0 && x.size(-1) % r == 0, "got factor ", r,
        ", expected it to divide the height and width of ", x);
  const int64_t height = x.size(-2) / r;
  const int64_t width = x.size(-1) / r;
  return shuffled(x, {x.size(-3), height, r, width, r}, {0, 2, 4, 1, 3},
                  {checked_mul(x.size(-3), checked_mul(r, r)), height, width});
}

Val channel_shuffle(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 3, INT64_MAX);
  const int64_t groups = c.integer("groups");
  check(groups > 0 && x.size(1) % groups == 0, "got ", groups, " groups, expected a divisor of the channels of ", x);
  const Val grouped = reshape(x, joined({x.size(0), groups, x.size(1) / groups}, part(x.sizes(), 2, x.rank())));
  return reshape(transpose(grouped, 1, 2), x.sizes());
}

// The arguments that im2col and col2im share.
struct Patches {
  explicit Patches(const Call& c)
      : kernel(c.integers("kernel_size", 2)),
        dilation(c.integers("dilation", 2)),
        padding(c.integers("padding", 2)),
        stride(c.integers("stride", 2)) {
    check(std::ranges::min(kernel) > 0 && std::ranges::min(padding) >= 0, "got kernel ", kernel, " and padding ",
          padding, ", expected a positive kernel and no negative padding");
  }

  // [..., H, W], already padded, -> [..., kernel height, kernel width, rows, columns]
  Val of(Val image) const {
    const int64_t h = image.rank() - 2;
    Placement placement = Placement::whole(image.sizes());
    for (int64_t d = 0; d < 2; ++d) placement = placement.unfold(h + d, kernel[d], stride[d], dilation[d]);
    return view(image, placement.permute(joined(axis_range(0, h), {h + 2, h + 3, h, h + 1})));
  }

  Val padded(Val image, int64_t sign = 1) const {
    const Dims amounts = joined(Dims(image.rank() - 2), {sign * padding[0], sign * padding[1]});
    return pad(image, amounts, amounts, zeros(image, {}));
  }

  Dims kernel, dilation, padding, stride;
};

Val im2col(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 3, 4);
  const Patches patches(c);
  const Val all = patches.of(patches.padded(x));
  return reshape(all, joined(part(x.sizes(), 0, x.rank() - 3),
                             {all.size(-5) * all.size(-4) * all.size(-3), all.size(-2) * all.size(-1)}));
}

Val col2im(const Call& c) {
  const Val columns = expect_rank(c.self(), "input", 2, 3);
  const Patches patches(c);
  const Dims plane = patches.padded(zeros(columns, c.integers("output_size", 2))).sizes();
  const Val positions = patches.of(reshape(iota(c.program(), element_count(plane)), plane));
  const int64_t taps = element_count(patches.kernel);
  check(columns.size(-2) % taps == 0 && columns.size(-1) == positions.count() / taps, "got ", columns, ", expected ",
        positions.count() / taps, " columns whose length is a multiple of ", taps);
  const Dims planes = joined(part(columns.sizes(), 0, columns.rank() - 2), {columns.size(-2) / taps});
  const Dims image = c.integers("output_size", 2);
  if (prefers_routine({columns}) && element_count(image) > 0) {
    const Dims batch{element_count(planes) / planes.back(), planes.back()};
    const Dims geometry = joined(joined(patches.stride, patches.padding), patches.dilation);
    const Val sums = emit_routine({routines::kOverlapAdd, {geometry.begin(), geometry.end()}},
                                  {reshape(columns, joined(batch, positions.sizes()))},
                                  {{compute_type(columns.dtype()), joined(batch, image)}})[0];
    return reshape(cast(sums, columns.dtype()), joined(planes, image));
  }
  const Val base = zeros(columns, joined(planes, {element_count(plane)}));
  const Selection selection = Selection::slices(base.sizes(), base.rank() - 1, positions);
  const Val sums = scatter(base, selection, reshape(columns, selection.sizes), Combine::Add);
  return patches.padded(reshape(sums, joined(planes, plane)), -1);
}

}  // namespace

void add_assembly(Registry& table) {
  table.add("cat(tensors, dim)", {Concatenated, Assembles, TakesComplex, ReadsAllApart, CastsToOut}, cat);
  table.add("stack(tensors, dim)", {Assembles, TakesComplex, ReadsAllApart, CastsToOut}, stack);
  table.add("repeat(self, repeats)", TakesComplex, repeat);
  table.add("roll(self, shifts, dims)", {Rolled, Assembles, MistracedStrides, TakesComplex}, roll);
  table.add("constant_pad_nd(self, pad, value)", {TakesComplex, Image, Assembles}, constant_pad);
  table.add("pixel_shuffle(self, upscale_factor)", {Image, TakesComplex}, pixel_shuffle);
  table.add("pixel_unshuffle(self, downscale_factor)", {Image, TakesComplex}, pixel_unshuffle);
  table.add("channel_shuffle(self, groups)", Image, channel_shuffle);
  table.add("im2col(self, kernel_size, dilation, padding, stride)", TakesComplex, im2col);
  table.add("col2im(self, output_size, kernel_size, dilation, padding, stride)", TakesComplex, col2im);
}

}  // namespace weft::ops
