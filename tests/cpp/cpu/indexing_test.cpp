#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"

namespace weft::test::indexing_test {
namespace {

// `varies` says along which axes of the positions the indices change.
void expect_gather_and_scatter(Rng& rng, DType dtype, const Dims& table_sizes, const Dims& positions,
                               const prim::Indexing& indexing, const Dims& varies, LayoutKind kind) {
  std::vector<Tensor> indices;
  for (const int64_t axis : indexing.indexed) {
    Dims sizes = positions;
    for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = varies[d] != 0 ? sizes[d] : 1;
    const auto size = static_cast<double>(table_sizes[axis]);
    Tensor index = random_tensor(rng, DType::I64, sizes, kind, {indexing.wraps_negative ? -size : 0, size - 1});
    for (size_t d = 0; d < sizes.size(); ++d) index.layout.strides[d] *= varies[d];
    index.layout.sizes = positions;
    indices.push_back(index);
  }
  const Tensor table = random_tensor(rng, dtype, table_sizes, kind);
  KernelCase gather{prim::Gather{indexing}, {table}, {blank_tensor(rng, dtype, positions, kind)}, "gather"};
  gather.inputs.insert(gather.inputs.end(), indices.begin(), indices.end());
  expect_matches_reference(gather);

  using enum prim::Combine;
  for (const prim::Combine combine : {Replace, Add, rng.pick({Multiply, Max, Min})}) {
    if (is_complex(dtype) && combine != Replace) continue;
    SCOPED_TRACE(text("combine ", static_cast<int>(combine)));
    KernelCase scatter{prim::Scatter{indexing, combine},
                       {table, random_tensor(rng, dtype, positions, kind)},
                       {blank_tensor(rng, dtype, table_sizes, kind)},
                       "scatter"};
    scatter.inputs.insert(scatter.inputs.end(), indices.begin(), indices.end());
    expect_matches_reference(scatter);
  }
}

TEST(Indexing, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 240 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Rng rng(seed);
    Dims table(rng.integer(1, 3));
    for (int64_t& size : table) size = rng.pick({1, 2, 5, 11});
    const Dims axes = rng.permutation(table.size());
    const auto first_walked = axes.begin() + rng.integer(1, std::ssize(table));
    Dims walks(first_walked, axes.end());
    for (int64_t free = rng.integer(0, 2); free > 0; --free) {
      walks.insert(walks.begin() + rng.integer(0, std::ssize(walks)), -1);
    }
    Dims positions;
    Dims varies;
    for (const int64_t axis : walks) {
      positions.push_back(rng.integer(1, axis < 0 ? 6 : table[axis]));
      varies.push_back(rng.chance(axis < 0 ? 0.8 : 0.4) ? 1 : 0);
    }
    // Complex elements reach the primitives as pairs of real ones.
    const auto dtype = static_cast<DType>(seed % static_cast<int>(kDTypes.size()));
    expect_gather_and_scatter(rng, is_complex(dtype) ? DType::F32 : dtype, table, positions,
                              {{axes.begin(), first_walked}, walks, rng.chance(0.5)}, varies,
                              rng.pick({LayoutKind::Contiguous, LayoutKind::Any}));
  }
}

TEST(Indexing, SharesWorkAmongThreads) {
  Rng rng(1);
  const auto expect = [&](const Dims& table, const Dims& positions, const prim::Indexing& indexing,
                          const Dims& varies) {
    expect_gather_and_scatter(rng, DType::F32, table, positions, indexing, varies, LayoutKind::Contiguous);
  };
  expect({300, 101}, {3, 600, 101}, {{0}, {-1, -1, 1}, false}, {1, 1, 0});  // an embedding
  expect({40, 70}, {40, 330}, {{1}, {0, -1}, true}, {1, 1});                // along rows
  expect({50, 9, 20}, {400, 9, 20}, {{0}, {-1, 1, 2}, false}, {1, 1, 0});   // with a walking axis in the middle
  expect({500}, {13000}, {{0}, {-1}, false}, {1});                          // any two may collide
}

TEST(Indexing, NaNWinsMaximaAndMinima) {
  const Tensor table = tensor_of(DType::F32, {3}, {NAN, 1, 1});
  for (const prim::Combine combine : {prim::Combine::Max, prim::Combine::Min}) {
    expect_matches_reference(
        {prim::Scatter{{{0}, {-1}, false}, combine},
         {table, tensor_of(DType::F32, {4}, {2, NAN, 2, 0}), tensor_of(DType::I64, {4}, {0, 1, 1, 2})},
         {table}});
  }
}

TEST(Indexing, NamesABadIndexAndTheValidRange) {
  const Tensor table = tensor_of(DType::F32, {3}, {1, 2, 3});
  const Tensor value = tensor_of(DType::F32, {1}, {0});
  const auto index = [](double at) { return tensor_of(DType::I64, {1}, {at}); };
  expect_index_error({prim::Gather{{{0}, {-1}, false}}, {table, index(-1)}, {value}},
                     "index -1 is out of range for an axis of size 3: expected 0 to 2");
  expect_index_error({prim::Gather{{{0}, {-1}, true}}, {table, index(-4)}, {value}}, "expected -3 to 2");
  expect_index_error({prim::Scatter{{{0}, {-1}, true}, prim::Combine::Add}, {table, value, index(3)}, {table}},
                     "index 3 is out of range");
}

}  // namespace
}  // namespace weft::test::indexing_test
