#include "devices/cpu/kernels/winograd/product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

void PlaneMultiplier::multiply(const Product& product, const Planes& b, bool is_over_tiles) {
  const Planes& a = product.left;
  const Planes& c = product.sums;
  const int64_t most = std::max(product.users.all.end, product.channels);
  if (std::ssize(by_one_) < most || pitch_ != a.pitch) {
    by_one_ = offsets_of(most, 1);
    by_pitch_ = offsets_of(most, pitch_ = a.pitch);
  }
  const auto work_at = [&](int64_t point) {
    return product.users.of(point).size() * product.channels * (c.pitch / kLanes<float>);
  };
  int64_t work = 0;
  for (int64_t point = 0; point < kPoints; ++point) work += work_at(point);
  prefetcher().spread_over(work);

  const MicroKernel& kernel = micro_kernel_for(DType::F32);
  Prefetcher& planes = prefetchers_[1];
  for (int64_t point = 0; point < kPoints; ++point) {
    const Range tiles = product.users.of(point);
    planes.clear();
    planes.add({b.data + (point + 1) * b.stride, 1, b.stride * kFloatBytes});
    if (product.precedes_transform)
      planes.add({a.data + (point + kPoints) * a.stride, 1, a.stride * kFloatBytes, 0, true});
    planes.spread_over(work_at(point));
    kernel.run({{a.row(tiles.begin) + point * a.stride, (is_over_tiles ? by_one_ : by_pitch_).data(),
                 (is_over_tiles ? by_pitch_ : by_one_).data()},
                {b.row(is_over_tiles ? tiles.begin : 0) + point * b.stride, b.pitch, kernel.nr},
                {c.row(is_over_tiles ? 0 : tiles.begin) + point * c.stride, c.pitch, product.accumulate},
                is_over_tiles ? product.channels : tiles.size(),
                c.pitch,
                is_over_tiles ? tiles.size() : product.channels,
                prefetchers_});
  }
  prefetcher().clear();
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
