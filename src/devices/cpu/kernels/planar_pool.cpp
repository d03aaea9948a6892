// Pooling with vectors along the image's rows: for images that lie row by row, and for all that pool.cpp does not take.
#include <array>
#include <cmath>
#include <limits>

#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/sliding.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T, class Position = int64_t>
class PlanarPool {
 public:
  explicit PlanarPool(const RoutineCall& call) : call_(call), x_(call.in[0]), is_max_(call.out.size() == 2) {
    const prim::PoolWindow& window = *pool_window(call.primitive);
    for (size_t a = 0; a < 3; ++a) {
      axes_[a] = {x_.sizes()[a + 2], call.out[0].sizes()[a + 2],
                  window.kernel[a],  window.stride[a],
                  window.padding[a], window.dilation[a],
                  window.adaptive,   std::holds_alternative<prim::SumPoolBackward>(call.primitive)};
    }
  }

  void run(Range lines) {
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const std::array taps{axes_[0].taps(line / axes_[1].targets % axes_[0].targets),
                            axes_[1].taps(line % axes_[1].targets)};
      const auto* const plane =
          static_cast<const char*>(batch_entry(x_, 2, line / axes_[1].targets / axes_[0].targets));
      for (int64_t first = 0; first < axes_[2].targets; first += kPiece) {
        const int64_t count = std::min(kPiece, axes_[2].targets - first);
        std::fill_n(results_.begin(), count, is_max_ ? kLowest : T{});
        std::fill_n(positions_.begin(), has_positions() ? count : 0, -1);
        for (int64_t i = 0, z = taps[0].source; i < taps[0].count; ++i, z += taps[0].source_step) {
          for (int64_t j = 0, y = taps[1].source; j < taps[1].count; ++j, y += taps[1].source_step) {
            fold_row(plane + (z * x_.strides()[2] + y * x_.strides()[3]) * size_of(x_.dtype),
                     (z * axes_[1].sources + y) * axes_[2].sources, first, count);
          }
        }
        write(results_.data(), call_.out[0], line, first, count);
        if (has_positions()) write_positions(line, first, count);
      }
    }
  }

 private:
  using Lane = Wrapping<T>;
  static constexpr int64_t kPiece = 512;

  static constexpr T kLowest =
      std::is_integral_v<T> ? std::numeric_limits<T>::min() : -std::numeric_limits<T>::infinity();

  bool has_positions() const { return is_max_ && call_.out[1].data != nullptr; }

  static void write(const auto* from, const Tensor& to, int64_t line, int64_t first, int64_t count) {
    if (to.data == nullptr) return;
    write_block(from, 0, static_cast<char*>(batch_entry(to, 4, line)) + first * to.strides()[4] * size_of(to.dtype),
                to.dtype, {0, to.strides()[4]}, 1, count);
  }

  void write_positions(int64_t line, int64_t first, int64_t count) const {
    const int64_t step = call_.out[1].strides()[4];
    int64_t* const to = static_cast<int64_t*>(batch_entry(call_.out[1], 4, line)) + first * step;
    WEFT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) to[i * step] = positions_[i];
  }

  void read(const char* row, int64_t source, int64_t step, int64_t count) {
    read_block(row + source * x_.strides()[4] * size_of(x_.dtype), x_.dtype,
               {0, count > 1 ? step * x_.strides()[4] : 0}, values_.data(), 0, 1, count);
  }

  // Folds value i, which has the position `first + i * step`, into target `target + i * kTargetStep`.
  template <int64_t kTargetStep>
  void fold(int64_t target, int64_t count, int64_t first, int64_t step) {
    T* const results = results_.data() + target;
    Position* const positions = positions_.data() + target;
    for (int64_t i = 0; !is_max_ && i < count; ++i) {
      results[i * kTargetStep] =
          static_cast<T>(static_cast<Lane>(results[i * kTargetStep]) + static_cast<Lane>(values_[i]));
    }
    for (int64_t i = 0, most = is_max_ && !has_positions() ? count : 0; i < most; ++i) {
      const T best = results[i * kTargetStep];
      const bool is_greater = values_[i] > best;
      const bool is_nan = std::isnan(values_[i]);
      results[i * kTargetStep] = (is_greater | is_nan) ? values_[i] : best;
    }
    auto position = static_cast<std::make_unsigned_t<Position>>(first);
    for (int64_t i = 0, most = has_positions() ? count : 0; i < most;
         ++i, position += static_cast<std::make_unsigned_t<Position>>(step)) {
      const T value = values_[i];
      const T best = results[i * kTargetStep];
      const Position winner = positions[i * kTargetStep];
      const bool wins = (winner < 0) | (value > best) | std::isnan(value);
      results[i * kTargetStep] = wins ? value : best;
      positions[i * kTargetStep] = wins ? static_cast<Position>(position) : winner;
    }
  }

  void fold_row(const char* row, int64_t row_position, int64_t first, int64_t count) {
    const SlidingAxis& axis = axes_[2];
    if (axis.adaptive || axis.backward || axis.kernel > axis.sources) {
      for (int64_t target = 0; target < count; ++target) {
        const Taps taps = axis.taps(first + target);
        for (int64_t t = 0; t < taps.count; t += kPiece) {
          const int64_t source = taps.source + t * taps.source_step;
          read(row, source, taps.source_step, std::min(kPiece, taps.count - t));
          fold<0>(target, std::min(kPiece, taps.count - t), row_position + source, taps.source_step);
        }
      }
      return;
    }
    for (int64_t t = 0, start = axis.all_taps(first).source; t < axis.kernel; ++t, start += axis.dilation) {
      const auto [begin, end] = steps_inside(start, axis.stride, axis.sources);
      const int64_t inside = std::min(end, count) - begin;
      if (inside <= 0) continue;
      read(row, start + begin * axis.stride, axis.stride, inside);
      fold<1>(begin, inside, row_position + start + begin * axis.stride, axis.stride);
    }
  }

  const RoutineCall& call_;
  const Tensor& x_;
  bool is_max_;
  std::array<SlidingAxis, 3> axes_{};
  std::array<T, kPiece> values_{}, results_{};
  std::array<Position, kPiece> positions_{};
};

void run_planar_pool(const RoutineCall& call) {
  const Dims& sizes = call.out[0].sizes();
  const int64_t lines = element_count(sizes) / sizes[4];
  const double each = 4 * static_cast<double>(element_count(call.in[0].sizes())) / static_cast<double>(lines);
  // Positions as wide as the values share their masks.
  const Dims& image = call.in[0].sizes();
  if (compute_type(call.in[0].dtype) == DType::F32 && image[2] * image[3] * image[4] <= INT32_MAX) {
    return call.share_out(lines, each, [&](Range own) { PlanarPool<float, int32_t>(call).run(own); });
  }
  visit_compute_type(call.in[0].dtype, [&]<class T>(T) {
    call.share_out(lines, each, [&](Range own) { PlanarPool<T>(call).run(own); });
  });
}

}  // namespace

std::unique_ptr<Kernel> make_planar_pool(const KernelRequest& request) {
  return make_routine(request, "planar pool", run_planar_pool, nullptr);
}

bool suits_planar_pool(const KernelRequest& request) {
  constexpr int64_t kShortestRow = 64;
  const prim::PoolWindow& window = *pool_window(request.primitive);
  const Layout x = request.inputs[0].access.layout();
  const Layout y = request.outputs[0].access.layout();
  return is_any_of<prim::MaxPool, prim::SumPool>(request.primitive) && !window.adaptive && window.stride[2] <= 4 &&
         y.sizes[4] >= kShortestRow && x.strides[4] == 1 && (y.strides[4] == 1 || !request.outputs[0].is_wanted);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
