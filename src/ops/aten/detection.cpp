// torchvision's ops for detectors: suppression of overlapping boxes, pooling over boxes and deformable convolution.
#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/matrices.h"
#include "ops/builder/require.h"
#include "ops/builder/sampling.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

struct Suppression {
  explicit Suppression(const Call& c) {
    const Val scores = expect_rank(expect_float(c.tensor("scores"), "scores"), "scores", 1);
    const Val boxes =
        expect_sizes(expect_dtype(c.tensor("boxes"), "boxes", scores.dtype()), "boxes", {scores.count(), 4});
    order = sorted(scores, 0, true).positions;
    is_kept = emit_routine({routines::kSuppress, {c.real("threshold")}},
                           {widen(take_along(boxes, 0, unsqueeze(order, 1)))}, {{DType::Bool, scores.sizes()}})[0];
  }

  Val order, is_kept;
};

// Images are taken as one volume, [1, C, N, H, W], whose depth a box's image picks.
class BoxPooling {
 public:
  BoxPooling(const Call& c, Val like, const Dims& images)
      : ratio_(c.integer("sampling_ratio")), bins_{c.integer("pooled_height"), c.integer("pooled_width")} {
    const Val given =
        expect_rank(expect_dtype(c.tensor("rois"), "boxes", expect_float(like, "input").dtype()), "boxes", 2);
    check(given.size(1) == 5 && bins_[0] > 0 && bins_[1] > 0 && ratio_ <= kMostSamples, "got boxes ", given,
          ", output size ", bins_, " and sampling ratio ", ratio_,
          ", expected [K, 5], a positive size and a ratio of at most ", kMostSamples);
    element_count(images);
    volume_ = {1, images[1], images[0], images[2], images[3]};
    output = {given.size(0), images[1], bins_[0], bins_[1]};
    const auto column = [&](int64_t k) { return widen(narrow(given, 1, k, 1)); };
    const auto scaled = [&](int64_t k) { return column(k) * c.real("spatial_scale") - (c.flag("aligned") ? 0.5 : 0); };
    const auto extent = [&](int64_t k) {
      return c.flag("aligned") ? scaled(k + 2) - scaled(k) : maximum(scaled(k + 2) - scaled(k), 1);
    };
    const Val image = apply("trunc", {column(0)});
    boxes_ = concatenate({require(image, (image >= 0) & (image < images[0]), Rule::BoxImages), scaled(2), scaled(1),
                          extent(2), extent(1)},
                         1);
  }

  Val pooled(Val x) const {
    if (x.count() == 0 || element_count(output) == 0) return zeros(x, output);
    const Val volume = unsqueeze(transpose(x, 0, 1), 0);
    const Val points =
        takes_routine() ? by_routine(routines::kAlignBoxes, volume, point_sizes()) : sample(volume, taps());
    return cast(transpose(reshape(points, {output[1], output[0], bins_[0], bins_[1]}), 0, 1), x.dtype());
  }

  Val gradient(Val g) const {
    const Val points = reshape(transpose(expect_sizes(g, "gradient", output), 0, 1), point_sizes());
    Val volume = zeros(g, volume_);
    if (g.count() > 0)
      volume = takes_routine() ? by_routine(routines::kSpreadBoxes, points, volume_)
                               : spread(points, taps(), part(volume_, 2, 5));
    return cast(transpose(pick(volume, 0, 0), 0, 1), g.dtype());
  }

  Dims output;

 private:
  static constexpr int64_t kMostSamples = 1024;

  Dims point_sizes() const { return {1, output[1], output[0] * bins_[0] * bins_[1]}; }
  bool takes_routine() const { return ratio_ < 1 || prefers_routine({boxes_}); }

  Val by_routine(Name name, Val x, const Dims& sizes) const {
    return emit_routine({name, {ratio_, bins_[0], bins_[1]}, 16 * static_cast<double>(element_count(output))},
                        {x, boxes_}, {{boxes_.dtype(), sizes}})[0];
  }

  // From [taps, K, PH or 1, PW or 1].
  Val per_point(Val x) const {
    return reshape(expand(x, {x.size(0), output[0], bins_[0], bins_[1]}), {1, x.size(0), point_sizes()[2]});
  }

  std::vector<AxisTaps> taps() const {
    const auto column = [&](int64_t k) { return along(pick(boxes_, 1, k), 1, 4); };
    std::vector<AxisTaps> axes{{per_point(column(0)), full(boxes_.program(), {}, 1, boxes_.dtype())}};
    const Val tap = along(iota(boxes_.program(), 2 * ratio_, boxes_.dtype()), 0, 4);
    const Val side = apply("fmod", {tap, 2});
    for (int64_t d = 0; d < 2; ++d) {
      const int64_t size = volume_[3 + d];
      const Val bin = column(3 + d) / bins_[d];
      const Val at = column(1 + d) + along(iota(tap.program(), bins_[d], tap.dtype()), 2 + d, 4) * bin +
                     ((tap - side) / 2 + 0.5) * bin / ratio_;
      const Val is_near = (at >= -1) & (at <= size);
      const Val inside = where(is_near, clamp(at, 0, size - 1), 0);
      const Val fraction = inside - floor(inside);
      axes.push_back({per_point(where(is_near, minimum(floor(inside) + side, size - 1), -1)),
                      per_point(where(eq(side, 0), 1 - fraction, fraction) / ratio_)});
    }
    return axes;
  }

  int64_t ratio_;
  Dims bins_, volume_;
  Val boxes_;
};

// Samples the input into columns, [N * offset groups, channels of one, taps * pixels], and multiplies those.
class DeformableConvolution {
 public:
  explicit DeformableConvolution(const Call& c)
      : x_(expect_rank(expect_float(c.self(), "input"), "input", 4)),
        weight_(expect_rank(expect_dtype(c.tensor("weight"), "weight", x_.dtype()), "weight", 4)),
        groups_(c.integer("groups")),
        offset_groups_(c.integer("offset_groups")),
        output_{x_.size(0), weight_.size(0)} {
    check(groups_ > 0 && offset_groups_ > 0 && weight_.count() > 0 &&
              x_.size(1) == checked_mul(weight_.size(1), groups_) && weight_.size(0) % groups_ == 0 &&
              x_.size(1) % offset_groups_ == 0,
          "got ", x_, ", the weight ", weight_, ", ", groups_, " groups and ", offset_groups_,
          " offset groups, expected channels that agree");
    Vals regular;
    for (const int64_t d : {0, 1}) {
      const auto setting = [&](Name name, int64_t lowest) {
        const int64_t value = c.integer(text(name, d == 0 ? "_h" : "_w"));
        check(value >= lowest && value <= INT32_MAX, "got ", name, " ", value, ", expected ", lowest, " to ",
              INT32_MAX);
        return value;
      };
      const auto [stride, padding, dilation] =
          std::array{setting("stride", 1), setting("pad", 0), setting("dilation", 1)};
      const int64_t slack = x_.size(2 + d) + 2 * padding - checked_mul(dilation, weight_.size(2 + d) - 1) - 1;
      check(slack >= 0, "got the weight ", weight_, ", expected it to fit ", x_, " with its padding");
      output_.push_back(slack / stride + 1);
      regular.push_back(along(iota(c.program(), weight_.size(2 + d)) * dilation, d, 4) +
                        along(iota(c.program(), output_.back()) * stride - padding, 2 + d, 4));
    }
    const Dims grid = joined(part(weight_.sizes(), 2, 4), part(output_, 2, 4));
    points_ = {x_.size(0) * offset_groups_, 1, element_count(grid)};
    per_tap_ = with_size(output_, 1, offset_groups_ * grid[0] * grid[1]);
    const Val offsets = reshape(operand(c, "offset", with_size(per_tap_, 1, 2 * per_tap_[1])),
                                {points_[0], grid[0], grid[1], 2, grid[2], grid[3]});
    const Val side = unsqueeze(iota(c.program(), 2, offsets.dtype()), 1);
    for (const int64_t d : {0, 1}) {
      const Val at = reshape(pick(offsets, 3, d) + cast(regular[d], offsets.dtype()), points_);
      const Val is_finite = abs(at) < kInfinity;
      taps_.push_back({floor(at) + side, where(is_finite, where(eq(side, 0), 1 - (at - floor(at)), at - floor(at)),
                                               where(eq(at, at), 0, at))});
    }
    slopes_ = side * 2 - 1;
    if (c.flag("use_mask")) mask_ = reshape(operand(c, "mask", per_tap_), points_);
    bias_ = operand(c, "bias", {weight_.size(0)});
  }

  Val output() const {
    return cast(reshape(matrix_product(filters(), columns()), output_) + along(bias_, 1, 4), x_.dtype());
  }

  // Of the input, weight, offset, mask and bias.
  Vals gradients(const Call& c) const {
    const Val g = reshape(cast(expect_sizes(c.grad(), "gradient", output_), x_.dtype()),
                          {x_.size(0), groups_, weight_.size(0) / groups_, pixels()});
    const Val dcolumns = reshape(matrix_product(transposed(filters()), g), with_size(points_, 1, images().size(1)));
    const Val dsamples = masked(dcolumns);
    Vals doffsets;
    for (const int64_t d : {0, 1}) {
      std::vector<AxisTaps> differentiated = taps_;
      differentiated[d].weights = slopes_;
      doffsets.push_back(
          reshape(sum(dsamples * sample(images(), differentiated), {1}), {x_.size(0), per_tap_[1], 1, pixels()}));
    }
    Vals all{
        reshape(spread(dsamples, taps_, part(x_.sizes(), 2, 4)), x_.sizes()),
        reshape(sum(matrix_product(g, transposed(columns())), {0}), weight_.sizes()),
        reshape(concatenate(doffsets, 2), c.tensor("offset").sizes()),
        mask_ ? reshape(sum(dcolumns * sample(images(), taps_), {1}), per_tap_) : zeros(g, c.tensor("mask").sizes()),
        flatten(sum(g, {0, 3}))};
    for (Val& gradient : all) gradient = cast(gradient, x_.dtype());
    return all;
  }

 private:
  Val operand(const Call& c, Name name, const Dims& sizes) const {
    return widen(expect_sizes(expect_dtype(c.tensor(name), name, x_.dtype()), name, sizes));
  }
  int64_t pixels() const { return output_[2] * output_[3]; }
  Val masked(Val x) const { return mask_ ? x * mask_ : x; }
  Val images() const { return reshape(x_, {points_[0], x_.size(1) / offset_groups_, x_.size(2), x_.size(3)}); }
  Val filters() const {
    return reshape(weight_, {groups_, weight_.size(0) / groups_, weight_.count() / weight_.size(0)});
  }
  Val columns() const {
    return reshape(cast(masked(sample(images(), taps_)), x_.dtype()),
                   {x_.size(0), groups_, filters().size(2), pixels()});
  }

  Val x_, weight_;
  int64_t groups_, offset_groups_;
  Dims output_, points_, per_tap_;
  std::vector<AxisTaps> taps_;
  Val slopes_, mask_, bias_;
};

Vals box_pooling_rule(const Forward& f) { return {BoxPooling(f, f.self(), f.self().sizes()).gradient(f.g)}; }

}  // namespace

void add_detection(Registry& table) {
  table.declare("torchvision.nms[count=weft.nms_count,fill=weft.nms](boxes, scores, threshold)", SizedByData);
  table.add("weft.nms_count(boxes, scores, threshold)", OnlyOnCpu,
            [](const Call& c) { return total(cast(Suppression(c).is_kept, DType::I64)); });
  table.add("weft.nms(boxes, scores, threshold, size)", OnlyOnCpu, [](const Call& c) {
    const Suppression s(c);
    return call_op(c, "weft.masked_select", {s.order, s.is_kept, c.value("size")});
  });
  table.add("torchvision.roi_align(self, rois, spatial_scale, pooled_height, pooled_width, sampling_ratio, aligned)",
            {Summing, OnlyOnCpu, box_pooling_rule}, [](const Call& c) {
              const Val x = expect_rank(c.self(), "input", 4);
              return BoxPooling(c, x, x.sizes()).pooled(x);
            });
  table.add(
      "torchvision._roi_align_backward(grad, rois, spatial_scale, pooled_height, pooled_width, batch_size, channels, "
      "height, width, sampling_ratio, aligned)",
      {Summing, OnlyOnCpu}, [](const Call& c) {
        const Dims images{c.integer("batch_size"), c.integer("channels"), c.integer("height"), c.integer("width")};
        return BoxPooling(c, c.grad(), images).gradient(c.grad());
      });
  constexpr Name kDeformable =
      "self, weight, offset, mask, bias, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, "
      "offset_groups, use_mask)";
  table.add(text("torchvision.deform_conv2d[backward=torchvision._deform_conv2d_backward](", kDeformable),
            {Multiplying, backward_op}, [](const Call& c) { return DeformableConvolution(c).output(); });
  table.add(text("torchvision._deform_conv2d_backward(grad, ", kDeformable), Multiplying,
            [](const Call& c) { return DeformableConvolution(c).gradients(c); });
}

}  // namespace weft::ops
