// Copies between devices, one of which stands for a GPU: it takes and gives only runs of bytes.
#include "devices/transfer.h"

#include <gtest/gtest.h>

#include <atomic>

#include "devices/devices.h"
#include "runtime/device.h"
#include "runtime/lowering.h"
#include "support/random_tensor.h"

namespace weft::test::transfer_test {
namespace {

class RemoteDevice final : public Device {
 public:
  std::string name() const override { return "remote"; }
  std::string description() const override { return "the reference device, said to be out of the host's reach"; }
  Lowering lower(Problem& problem, int threads) const override { return reference_device().lower(problem, threads); }
  bool is_host() const override { return false; }

  void upload(void* to, const void* from, int64_t bytes) const override {
    moved += bytes;
    Device::upload(to, from, bytes);
  }

  void download(void* to, const void* from, int64_t bytes) const override {
    moved += bytes;
    Device::download(to, from, bytes);
  }

  mutable std::atomic<int64_t> moved = 0;
};

const RemoteDevice& remote(int index) {
  static const auto* const devices = new std::array<RemoteDevice, 2>;
  return (*devices)[index];
}

TEST(Transfer, KeepsValuesForAnyDevicesLayoutsAndDtypes) {
  Rng rng(0);
  for (int round = 0; round < 400; ++round) {
    const auto device = [&] { return rng.pick<const Device*>({&cpu_device(), &remote(0), &remote(1)}); };
    const auto dtype = [&] { return rng.pick({DType::F32, DType::F16, DType::I64}); };
    Dims sizes(rng.integer(0, 3));
    for (int64_t& size : sizes) size = rng.integer(rng.chance(0.1) ? 0 : 1, 4);
    Dims source_sizes = sizes;
    for (int64_t& size : source_sizes) size = rng.chance(0.2) ? 1 : size;
    const Tensor from = random_tensor(rng, dtype(), source_sizes);
    const Tensor got = blank_tensor(rng, dtype(), sizes);
    const Tensor want = blank_like(got);
    const Device& to_device = *device();
    transfer(to_device, got, *device(), from);
    transfer(reference_device(), want, reference_device(), from);
    ASSERT_EQ(values_of(got), values_of(want)) << describe(from) << " to " << describe(got);
    ASSERT_TRUE(gaps_are_untouched(got));
  }
}

TEST(Transfer, SendsEachDistinctElementOnce) {
  Tensor row = tensor_of(DType::F32, {3}, {1, 2, 3});
  row.layout = {{2, 3}, {0, 1}};
  const Tensor to = remote(0).empty(DType::F32, Layout::contiguous({2, 3}));
  remote(0).moved = 0;
  transfer(remote(0), to, cpu_device(), row);
  EXPECT_EQ(remote(0).moved, 3 * sizeof(float));
  EXPECT_EQ(values_of(to), (std::vector<double>{1, 2, 3, 1, 2, 3}));
}

}  // namespace
}  // namespace weft::test::transfer_test
