// Convolution and its input gradient with vectors along the image's rows: for few result channels, which would leave
// vectors over channels empty, and for integers.
#include <array>
#include <cmath>

#include "core/element.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/routine.h"
#include "devices/cpu/sliding.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
class PlanarConv final : public Kernel {
 public:
  PlanarConv(const KernelRequest& request, const prim::ConvGeometry& geometry)
      : dtype_(request.inputs[0].dtype),
        source_(request.inputs[0].access.layout()),
        weight_(request.inputs[1].access.layout()),
        result_(request.outputs[0].access.layout()),
        is_gradient_(!std::holds_alternative<prim::Conv>(request.primitive)),
        sources_(source_.sizes[1] / geometry.groups),
        targets_(result_.sizes[1] / geometry.groups),
        groups_(geometry.groups) {
    for (size_t a = 0; a < 3; ++a) {
      axes_[a] = {source_.sizes[a + 2],
                  result_.sizes[a + 2],
                  weight_.sizes[a + 2],
                  geometry.stride[a],
                  geometry.padding[a],
                  geometry.dilation[a],
                  false,
                  is_gradient_};
    }
    period_ = is_gradient_ ? geometry.stride[2] : 1;
    pieces_ = ceil_div(axes_[2].targets, kPiece);
    tasks_ = result_.sizes[0] * axes_[0].targets * axes_[1].targets * pieces_;
    const double work = static_cast<double>(element_count(result_.sizes)) *
                        static_cast<double>(element_count(weight_.sizes)) / static_cast<double>(result_.sizes[1]);
    parts_ = static_cast<int>(std::min<int64_t>(tasks_, parts_for(work / 2, request.threads)));
  }

  std::string name() const override { return "planar"; }

  void run(const Launch& launch) const override {
    const Scratch<T> weights(element_count(weight_.sizes));
    for (int64_t row = 0, length = weight_.sizes[4]; row < element_count(weight_.sizes) / length; ++row) {
      read_block(batch_entry({dtype_, weight_, launch.inputs[1]}, 4, row), dtype_, {0, weight_.strides[4]},
                 &weights[row * length], 0, 1, length);
    }
    const bool is_finite =
        std::all_of(weights.get(), weights.get() + element_count(weight_.sizes), [](T w) { return std::isfinite(w); });
    launch.run_parts(parts_, [&](int part) { run_part(launch, weights.get(), is_finite, part); });
  }

 private:
  using Lane = Wrapping<T>;
  static constexpr int64_t kBlock = 4 * kLanes<T>;
  static constexpr int64_t kPiece = 1024;  // of a row, and also the most by which taps that are staged together differ
  static constexpr int64_t kChannelsAtOnce = 16;
  static constexpr int64_t kPitch = 2 * kPiece + kLanes<T>;

  // Targets of one row that read through the same taps.
  struct Phase {
    int64_t image;
    std::array<Taps, 3> taps;
    int64_t count;
    bool is_finite;
    const T* weights;
    T* staged;
    T* sums;  // [channels, kPiece]
  };

  void run_part(const Launch& launch, const T* weights, bool is_finite, int part) const {
    const int64_t channels = result_.sizes[1];
    const Scratch<T> staged(std::min(sources_, kChannelsAtOnce) * kPitch);
    const Scratch<T> sums(channels * kPiece);
    const Scratch<T> block(launch.sink != nullptr ? channels * kPiece : 0);
    const Range own = share(tasks_, parts_, part);
    for (int64_t task = own.begin; task < own.end; ++task) {
      const int64_t line = task / pieces_;
      const auto [image, z, y] = std::array{line / axes_[1].targets / axes_[0].targets,
                                            line / axes_[1].targets % axes_[0].targets, line % axes_[1].targets};
      const Range columns{task % pieces_ * kPiece, std::min(axes_[2].targets, (task % pieces_ + 1) * kPiece)};
      const Dims& strides = result_.strides;
      T* const to = launch.sink != nullptr ? block.get()
                                           : static_cast<T*>(launch.outputs[0]) + image * strides[0] + z * strides[2] +
                                                 y * strides[3] + columns.begin * strides[4];
      const BlockStrides lying =
          launch.sink != nullptr ? BlockStrides{1, channels} : BlockStrides{strides[1], strides[4]};
      for (int64_t first = 0; first < std::min(period_, columns.size()); ++first) {
        const Phase phase{image,
                          {axes_[0].taps(z), axes_[1].taps(y), axes_[2].all_taps(columns.begin + first)},
                          ceil_div(columns.size() - first, period_),
                          is_finite,
                          weights,
                          staged.get(),
                          sums.get()};
        for (int64_t k = 0; k < channels; ++k) std::fill_n(&sums[k * kPiece], round_up(phase.count, kBlock), T{});
        for (int64_t group = 0; group < groups_; ++group) add_group(launch.inputs[0], phase, group);
        write_block(sums.get(), kPiece, to + first * lying.column, compute_type(dtype_),
                    {lying.row, phase.count > 1 ? lying.column * period_ : 0}, channels, phase.count);
      }
      const int64_t row = line * axes_[2].targets;
      if (launch.sink != nullptr)
        launch.sink->accept(part, to, channels, {row + columns.begin, row + columns.end}, {0, channels});
    }
  }

  void add_group(const void* source, const Phase& phase, int64_t group) const {
    const auto& [down, across, along] = phase.taps;
    const int64_t step = is_gradient_ ? 1 : axes_[2].stride;
    // Padding times a weight that is not finite must add nothing, so those go tap by tap.
    const int64_t together = step == 1 && phase.is_finite ? std::max<int64_t>(kPiece / along.source_step, 1) : 1;
    for (int64_t row = 0; row < down.count * across.count; ++row) {
      const auto [i, j] = std::array{row / across.count, row % across.count};
      const int64_t offset = phase.image * source_.strides[0] +
                             (down.source + i * down.source_step) * source_.strides[2] +
                             (across.source + j * across.source_step) * source_.strides[3];
      const int64_t tap_row =
          ((down.tap + i * down.tap_step) * axes_[1].kernel + across.tap + j * across.tap_step) * axes_[2].kernel;
      for (int64_t t = 0; t < along.count; t += together) {
        const Taps taps{std::min(together, along.count - t), along.source + t * along.source_step, along.source_step,
                        tap_row + along.tap + t * along.tap_step, along.tap_step};
        const int64_t span = round_up(phase.count, kBlock) + (taps.count - 1) * taps.source_step;
        Range inside = steps_inside(taps.source, step, axes_[2].sources);
        inside.end = std::min(inside.end, span);
        for (int64_t c = 0; c < sources_ && inside.size() > 0; c += kChannelsAtOnce) {
          const Range channels{c, std::min(sources_, c + kChannelsAtOnce)};
          const int64_t first = offset + (group * sources_ + c) * source_.strides[1] +
                                (taps.source + inside.begin * step) * source_.strides[4];
          read_block(static_cast<const char*>(source) + first * size_of(dtype_), dtype_,
                     {source_.strides[1], inside.size() > 1 ? step * source_.strides[4] : 0},
                     phase.staged + inside.begin, kPitch, channels.size(), inside.size());
          for (T* staged = phase.staged; staged < phase.staged + channels.size() * kPitch; staged += kPitch) {
            std::fill(staged, staged + inside.begin, T{});
            std::fill(staged + inside.end, staged + span, T{});
          }
          for (int64_t k = 0; k < targets_; ++k) add_taps(phase, group, k, channels, taps, inside);
        }
      }
    }
  }

  void add_taps(const Phase& phase, int64_t group, int64_t k, Range channels, const Taps& taps, Range inside) const {
    const int64_t filter = axes_[0].kernel * axes_[1].kernel * axes_[2].kernel;
    const int64_t channel_step = is_gradient_ ? targets_ * filter : filter;
    const T* const weights = phase.weights +
                             (group * sources_ * targets_ + (is_gradient_ ? k : k * sources_)) * filter +
                             channels.begin * channel_step + taps.tap;
    T* const sums = phase.sums + (group * targets_ + k) * kPiece;
    if (std::is_integral_v<T> || !phase.is_finite) {
      const Range own = phase.is_finite ? Range{0, phase.count} : inside;
      for (int64_t c = 0; c < channels.size(); ++c) {
        for (int64_t t = 0; t < taps.count; ++t) {
          const auto weight = static_cast<Lane>(weights[c * channel_step + t * taps.tap_step]);
          const T* const from = phase.staged + c * kPitch + t * taps.source_step;
          WEFT_INDEPENDENT
          for (int64_t i = own.begin; i < own.end; ++i)
            sums[i] = static_cast<T>(static_cast<Lane>(sums[i]) + weight * static_cast<Lane>(from[i]));
        }
      }
    } else if constexpr (std::is_floating_point_v<T>) {
      for (int64_t first = 0; first < phase.count; first += kBlock) {
        Vec<T> totals[kBlock / kLanes<T>];
        for (auto& total : totals) total = splat(T{});
        for (int64_t c = 0; c < channels.size(); ++c) {
          for (int64_t t = 0; t < taps.count; ++t) {
            const auto weight = splat(weights[c * channel_step + t * taps.tap_step]);
            const T* const from = phase.staged + c * kPitch + t * taps.source_step + first;
            for (int64_t v = 0; v < std::ssize(totals); ++v)
              totals[v] = hn::MulAdd(load(from + v * kLanes<T>), weight, totals[v]);
          }
        }
        for (int64_t v = 0; v < std::ssize(totals); ++v)
          store(hn::Add(load(sums + first + v * kLanes<T>), totals[v]), sums + first + v * kLanes<T>);
      }
    }
  }

  DType dtype_;
  Layout source_, weight_, result_;
  bool is_gradient_;
  int64_t sources_, targets_;  // channels of one group
  int64_t groups_;
  std::array<SlidingAxis, 3> axes_{};
  int64_t period_, pieces_, tasks_;
  int parts_;
};

}  // namespace

std::unique_ptr<Kernel> make_planar_conv(const KernelRequest& request) {
  if (std::holds_alternative<prim::ConvWeightGrad>(request.primitive)) return nullptr;
  return visit_compute_type(request.inputs[0].dtype, [&]<class T>(T) -> std::unique_ptr<Kernel> {
    const prim::ConvGeometry& geometry = *conv_geometry(request.primitive);
    const Dims sizes = request.outputs[0].access.sizes();
    // With a stride each tap is staged by itself, which only a lone result channel repays.
    const bool reads_rows =
        geometry.stride[2] <= (sizes[1] == 1 ? 4 : 1) || !std::holds_alternative<prim::Conv>(request.primitive);
    const bool leaves_vectors_empty = 4 * sizes[1] <= kLanes<T> && sizes[4] / geometry.stride[2] >= 2 * kLanes<T>;
    if (std::is_floating_point_v<T> && !(reads_rows && leaves_vectors_empty)) return nullptr;
    return std::make_unique<PlanarConv<T>>(request, geometry);
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
