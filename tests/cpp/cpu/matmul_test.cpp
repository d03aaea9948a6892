#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "devices/cpu/machine.h"
#include "devices/devices.h"
#include "support/graph_case.h"

namespace weft::test::matmul_test {
namespace {

struct Shape {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Dims batch;

  Dims with_batch(int64_t height, int64_t width) const {
    Dims sizes = batch;
    sizes.insert(sizes.end(), {height, width});
    return sizes;
  }
  Dims left() const { return with_batch(rows, depth); }
  Dims right() const { return with_batch(depth, columns); }
  Dims result() const { return with_batch(rows, columns); }
};

KernelCase product(const Shape& shape, const Tensor& left, const Tensor& right) {
  const Tensor result = Tensor::empty(compute_type(left.dtype), Layout::contiguous(shape.result()));
  return {prim::MatMul{}, {left, right}, {result}, "matmul"};
}

// Row-major or column-major matrices, as models have them.
Tensor plain_matrices(Rng& rng, DType dtype, Dims sizes, bool transposed) {
  const auto swap_last_two = [](Dims& dims) { std::swap(dims.end()[-1], dims.end()[-2]); };
  if (!transposed) return random_tensor(rng, dtype, sizes, LayoutKind::Contiguous);
  swap_last_two(sizes);
  Tensor tensor = random_tensor(rng, dtype, sizes, LayoutKind::Contiguous);
  swap_last_two(tensor.layout.sizes);
  swap_last_two(tensor.layout.strides);
  return tensor;
}

Tensor any_matrices(Rng& rng, DType dtype, const Dims& sizes) {
  return rng.chance(0.5) ? plain_matrices(rng, dtype, sizes, rng.chance(0.5)) : random_tensor(rng, dtype, sizes);
}

DType any_float(Rng& rng) {
  return rng.pick({DType::F32, DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16});
}

void expect_each_transposition(Rng& rng, const Shape& shape, DType dtype = DType::F32) {
  for (const bool left_transposed : {false, true}) {
    const Tensor left = plain_matrices(rng, dtype, shape.left(), left_transposed);
    for (const bool right_transposed : {false, true}) {
      expect_matches_reference(product(shape, left, plain_matrices(rng, dtype, shape.right(), right_transposed)));
    }
  }
}

TEST(MatMul, GivesZerosPastItsRowCount) {
  for (uint64_t seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Rng rng(seed);
    const Shape shape{rng.pick({1, 5, 70}), rng.pick({3, 64, 2100}), rng.pick({1, 20, 130})};
    const DType dtype = any_float(rng);
    KernelCase test = product(shape, any_matrices(rng, dtype, shape.left()), any_matrices(rng, dtype, shape.right()));
    test.inputs.push_back(tensor_of(DType::I64, {}, {static_cast<double>(rng.integer(-1, shape.rows + 1))}));
    expect_matches_reference(test);
  }
}

TEST(MatMul, ShortFloatsOfOddAndEvenDepth) {
  Rng rng(1);
  for (const DType dtype : {DType::BF16, DType::F16}) {
    for (const int64_t depth : {1, 2, 31, 64, 301, 1400}) {
      expect_each_transposition(rng, {rng.pick({1, 2, 14}), depth, rng.pick({3, 16, 75})}, dtype);
    }
  }
}

// Rows of the identity pick out each weight, with few exceptions, with about as many as fit, and with many.
TEST(MatMul, CompressedWeightsKeepEveryBit) {
  Rng rng(0);
  constexpr int64_t kDepth = 160;
  constexpr int64_t kColumns = 165;
  std::vector<double> values(kDepth * kColumns);
  for (size_t i = 0; i < values.size(); ++i) {
    const double odd = std::array{0.0, 0.001, 0.003, 0.004, 0.005, 0.3}[i % kColumns / 16 % 6];
    const double usual = std::ldexp(rng.real(1, 2), static_cast<int>(rng.integer(-6, 6))) * rng.pick({1, -1});
    values[i] = rng.chance(odd) ? usual * rng.pick({0.0, 0x1p-20, 0x1p-100}) : usual;
  }
  values[100] = 0x1p127;
  const Tensor weight = tensor_of(DType::BF16, {kDepth, kColumns}, values);
  values = values_of(weight);
  for (const std::string& target : cpu_targets()) {
    for (const int64_t rows : {1, 2, 5, 32}) {
      for (int64_t first = 0; first < kDepth; first += rows) {
        std::vector<double> picks(rows * kDepth);
        for (int64_t r = 0; r < rows; ++r) picks[r * kDepth + first + r] = 1;
        GraphCase graph;
        const NodeRef x = graph.input(tensor_of(DType::BF16, {rows, kDepth}, picks));
        graph.graph->add_output({graph.op("mm", {x, graph.input(weight, InputKind::FrozenTensor)})});
        const std::vector<double> got = values_of(graph.run(cpu_device(target))[0]);
        ASSERT_TRUE(std::equal(got.begin(), got.end(), values.begin() + first * kColumns)) << target << ", " << rows;
      }
    }
  }
}

TEST(MatMul, EachRegisterTile) {
  Rng rng(1);
  for (int64_t rows = 1; rows <= 13; ++rows) {
    for (const int64_t columns : {1, 4, 8, 15, 16, 17, 32, 47, 48, 64, 65}) {
      const Shape shape{rows, 5, columns};
      const DType dtype = (rows + columns) % 2 == 0 ? DType::F32 : DType::F64;
      expect_matches_reference(product(shape, plain_matrices(rng, dtype, shape.left(), false),
                                       plain_matrices(rng, dtype, shape.right(), false)));
    }
  }
}

TEST(MatMul, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const auto side = [&] { return rng.integer(1, rng.pick({1, 4, 20, 70, 150})); };
    Shape shape{side(), side(), side()};
    for (int64_t axes = rng.pick({0, 0, 1, 2}); axes > 0; --axes) shape.batch.push_back(rng.integer(1, 3));
    const DType dtype = any_float(rng);
    const Tensor left = any_matrices(rng, dtype, shape.left());
    expect_matches_reference(product(shape, left, any_matrices(rng, dtype, shape.right())));
  }
}

TEST(MatMul, Skinny) {
  Rng rng(2);
  for (const Shape& shape : {Shape{1, 300, 530}, Shape{3, 1100, 37}, Shape{11, 70, 544}, Shape{17, 133, 70},
                             Shape{310, 290, 1}, Shape{101, 1100, 3}, Shape{1, 9000, 1}, Shape{250, 1, 130}}) {
    expect_each_transposition(rng, shape);
  }
  for (const DType dtype : {DType::F64, DType::BF16}) {
    expect_each_transposition(rng, {2, 600, 21}, dtype);
    expect_each_transposition(rng, {53, 600, 2}, dtype);
  }
}

// Each shape is long in the one or two directions whose blocks it crosses, which keeps the reference quick.
TEST(MatMul, CrossesEachCacheBlock) {
  Rng rng(3);
  const int64_t deep = cpu::cache_sizes().l1 / 40;  // more than one slice
  const int64_t wide = cpu::cache_sizes().l2 / 4 / deep + 77;
  for (const Shape& shape : {Shape{21, deep, wide}, Shape{1601, deep, 9}, Shape{19, 7, 4200}, Shape{1700, 3, 70}}) {
    const bool transposed = shape.rows % 3 == 0;
    expect_matches_reference(product(shape, plain_matrices(rng, DType::F32, shape.left(), false),
                                     plain_matrices(rng, DType::F32, shape.right(), transposed)));
  }
  expect_each_transposition(rng, {101, 450, 71}, DType::F64);
}

TEST(MatMul, ThreadsShareALongDepth) {
  Rng rng(4);
  expect_each_transposition(rng, {20, 6000, 24});
  expect_each_transposition(rng, {5, 9000, 16, {2}});
}

TEST(MatMul, BroadcastBatches) {
  Rng rng(5);
  const Shape shape{14, 37, 50, {3, 4}};
  for (int repeated = 1; repeated < 16; ++repeated) {  // a bit for each batch axis of each operand
    std::array operands{any_matrices(rng, DType::F32, shape.left()), any_matrices(rng, DType::F32, shape.right())};
    for (int bit = 0; bit < 4; ++bit) {
      if ((repeated >> bit & 1) != 0) operands[bit / 2].layout.strides[bit % 2] = 0;
    }
    expect_matches_reference(product(shape, operands[0], operands[1]));
  }
}

TEST(MatMul, AxesOfSeveralRuns) {
  for (uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const auto runs = [&] { return Dims{rng.integer(1, 5), rng.integer(1, rng.pick({1, 6, 20, 70}))}; };
    const Dims batch{rng.integer(1, 2), rng.pick({1, 1, 2})};
    const Dims rows = runs();
    const Dims depth = runs();
    const Dims columns = runs();
    const Shape shape{element_count(rows), element_count(depth), element_count(columns), {element_count(batch)}};
    const DType dtype = any_float(rng);
    const Tensor left = random_tensor(rng, dtype, {batch[0], batch[1], rows[0], rows[1], depth[0], depth[1]});
    const Tensor right = random_tensor(rng, dtype, {batch[1], batch[0], depth[1], depth[0], columns[0], columns[1]});
    KernelCase test = product(shape, left, right);
    test.reshaped_inputs = {shape.left(), shape.right()};
    expect_matches_reference(test);
  }
}

// Small whole numbers add up exactly, so however the threads divide the work they must agree.
TEST(MatMul, AnyThreadCount) {
  Rng rng(6);
  for (const Shape& shape : {Shape{130, 90, 200}, Shape{12, 8000, 30}, Shape{25, 60, 70, {7}}, Shape{2, 300, 900}}) {
    const auto whole_numbers = [&](const Dims& sizes) {
      return tensor_of(DType::F32, sizes, values_of(random_tensor(rng, DType::I8, sizes)));
    };
    const Tensor left = whole_numbers(shape.left());
    const KernelCase test = product(shape, left, whole_numbers(shape.right()));
    expect_matches_reference(test);
    for (const auto& target : cpu_targets()) {
      const std::vector<double> alone = values_of(run_tuned_kernel(test, target)[0]);
      for (const int threads : {2, 4, 7, 16}) {
        EXPECT_TRUE(values_of(run_tuned_kernel(test, target, threads)[0]) == alone) << target << ", " << threads;
      }
    }
  }
}

TEST(MatMul, InfinityAndNaNStayInTheirRowAndColumn) {
  Rng rng(7);
  for (const Shape& shape : {Shape{9, 21, 19}, Shape{9, 150, 3}}) {
    const Tensor left = plain_matrices(rng, DType::F32, shape.left(), false);
    const Tensor right = plain_matrices(rng, DType::F32, shape.right(), true);
    static_cast<float*>(left.data)[shape.depth] = INFINITY;
    static_cast<float*>(right.data)[shape.depth - 1] = NAN;
    expect_matches_reference(product(shape, left, right));
  }
}

}  // namespace
}  // namespace weft::test::matmul_test
