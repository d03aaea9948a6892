// The kernels of sorts, scans and routines, at sizes that reach their threads, blocks and edges. The reference device
// works the same ops out from other primitives.
#include <gtest/gtest.h>

#include <cmath>

#include "cpu/kernel_harness.h"
#include "devices/devices.h"
#include "support/comparison.h"

namespace weft::test::routines_test {
namespace {

using Arguments = std::vector<Argument>;

class Routines : public testing::Test {
 protected:
  NodeRef tensor(const Dims& sizes, DType dtype = DType::F64, ValueRange range = {-1, 1}) {
    return g.input(random_tensor(rng, dtype, sizes, rng.chance(0.4) ? LayoutKind::Contiguous : LayoutKind::Any, range));
  }
  NodeRef listing(const std::vector<double>& values) {
    return g.input(tensor_of(DType::I64, {std::ssize(values)}, values));
  }

  // `results` is 0 for an op that gives a bare tensor.
  void compare(const std::string& op, const Arguments& args, int results = 0) {
    static const std::unique_ptr<Threads> pool = make_thread_pool(3);
    const NodeRef node = g.op(op, args);
    for (int i = 0; i < std::max(results, 1); ++i)
      g.graph->add_output({results > 0 ? g.op("getitem", {node, i}) : node});
    std::vector<const Device*> devices;
    for (const std::string& target : cpu_targets()) devices.push_back(&cpu_device(target));
    EXPECT_TRUE(expect_like_reference(devices, g, {.threads = rng.chance(0.7) ? pool.get() : nullptr})) << g.listing();
    g = {};
  }

  Rng rng{7};
  GraphCase g;
};

TEST_F(Routines, SortAndSelect) {
  for (const Dims& sizes : std::vector<Dims>{{1, 60'000}, {9, 700}, {300, 25}}) {
    for (const DType dtype : {DType::F32, DType::F64, DType::BF16, DType::I64, DType::I8}) {
      const auto range = rng.pick<ValueRange>({{-100, 100}, {0, 3}, {5, 5}});
      compare("sort", {tensor(sizes, dtype, range), 1, rng.chance(0.5)}, 2);
      compare("topk", {tensor(sizes, dtype, {-100, 100}), 20, 1, rng.chance(0.5), true}, 2);
      compare("kthvalue", {tensor(sizes, dtype, range), rng.integer(1, sizes[1]), 1, false}, 2);
    }
  }
}

TEST_F(Routines, SelectAFewAmongTies) {
  for (const int64_t length : {64, 131, 1000}) {
    for (const DType dtype : {DType::F32, DType::F64, DType::I16}) {
      for (const int64_t k : {1, 3, 8, 60}) {
        const auto range = rng.pick<ValueRange>({{-100, 100}, {0, 3}, {5, 5}});
        compare("topk", {tensor({7, length}, dtype, range), k, 1, rng.chance(0.5), true}, 2);
        compare("kthvalue", {tensor({length, 7}, dtype, range), k, 0, false}, 2);
      }
    }
  }
}

TEST_F(Routines, ShortRowsAndTransposes) {
  for (const DType dtype : {DType::F32, DType::F64, DType::I64, DType::I32, DType::I16, DType::U8}) {
    for (const int64_t columns : {2, 3, 4, 9, 17, 31, 50}) {
      const auto x = [&] { return tensor({301, columns}, dtype, {0, 99}); };
      compare("sum.dim_IntList", {x(), Dims{1}, false});
      compare("argmax", {x(), 1, false});
      compare("reshape", {g.op("t", {x()}), Dims{-1}});
      compare("repeat", {x(), Dims{1, 3}});
    }
  }
}

TEST_F(Routines, SortKeysOfEveryMagnitude) {
  for (const DType dtype : {DType::F32, DType::F64, DType::I64}) {
    std::vector<double> values(5000);
    for (double& value : values) {
      value = std::ldexp(rng.real(-1, 1), static_cast<int>(rng.integer(-150, 63)));
      if (is_float(dtype) && rng.chance(0.1)) value = rng.pick<double>({0.0, -0.0, NAN, -NAN, INFINITY, -INFINITY});
    }
    for (const bool descending : {false, true})
      compare("sort", {g.input(tensor_of(dtype, {5000}, values)), 0, descending}, 2);
  }
}

TEST_F(Routines, Scans) {
  for (const Dims& sizes : std::vector<Dims>{{150'000}, {40, 3, 600}, {700, 5}}) {
    for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
      compare("cumsum", {tensor(sizes, DType::I64, {-9, 9}), axis});
      compare("cumsum", {tensor(sizes, DType::F32), axis});
      compare("cumprod", {tensor(sizes, DType::F32, {0.99, 1.01}), axis});
      compare(rng.chance(0.5) ? "cummax" : "cummin", {tensor(sizes, DType::I32, {-99, 99}), axis}, 2);
    }
  }
}

TEST_F(Routines, Counting) {
  for (const int64_t room : {10, 90'000, 160'000})
    compare("nonzero_static", {tensor({300, 500}, DType::Bool, {0, 1}), room});
  compare("weft.bincount", {tensor({100'000}, DType::I64, {0, 40}), {}, 41});
  compare("weft.bincount", {tensor({100'000}, DType::I64, {0, 4000}), tensor({100'000}), 4001});
  for (const bool right : {false, true}) {
    const NodeRef table = g.op("getitem", {g.op("sort", {tensor({3, 100}, DType::I64, {0, 50}), 1, false}), 0});
    compare("searchsorted.Tensor", {table, tensor({3, 3001}, DType::I64, {-5, 55}), false, right});
  }
}

TEST_F(Routines, ImagesAtPlaces) {
  for (const int64_t channels : {1, 3, 20, 70}) {
    const Dims image{2, channels, 17, 23};
    const Dims larger{2, channels, 40, 31};
    compare("upsample_bicubic2d", {tensor(image), Dims{40, 31}, false});
    compare("upsample_nearest2d", {tensor(image, DType::U8, {0, 255}), Dims{40, 31}});
    compare("upsample_bilinear2d_backward", {tensor(larger), Dims{40, 31}, image, true});
    compare("_upsample_bilinear2d_aa", {tensor(larger, DType::F32), Dims{7, 5}, false});
    for (const int64_t side : {2, 19}) {  // too few points to stage the image, and enough
      const auto grid = [&] { return tensor({2, side, side, 2}, DType::F64, {-1.3, 1.3}); };
      compare("grid_sampler_2d", {tensor(image), grid(), rng.integer(0, 2), rng.integer(0, 2), false});
      compare("grid_sampler_2d_backward",
              {tensor({2, channels, side, side}), tensor(image), grid(), rng.pick({0, 2}), 0, true, Dims{1, 1}}, 2);
    }
  }
  compare("col2im", {tensor({3, 5 * 6, 20 * 38}), Dims{40, 38}, Dims{3, 2}, Dims{1, 2}, Dims{1, 1}, Dims{2, 1}});
}

TEST_F(Routines, BagsAndDistances) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    compare("_embedding_bag",
            {tensor({50, 70}, dtype), tensor({3000}, DType::I64, {0, 49}),
             g.op("arange.start_step", {0, 3000, 10, DType::I64}), false, 0, false, tensor({3000}, dtype), false, 3},
            1);
  }
  for (const double order : {1.0, 2.0}) {
    compare("_cdist_forward", {tensor({2, 140, 9}), tensor({1, 70, 9}), order});
    compare("_pdist_forward", {tensor({270, 3}), order});
    compare("_pdist_forward", {tensor({5, 600}), order});
  }
}

TEST_F(Routines, FourierTransforms) {
  for (const Dims& sizes : std::vector<Dims>{{1, 20'480}, {40, 400}, {3, 61 * 22}, {19, 1009}}) {
    const auto complex = [&](int64_t length) { return tensor({sizes[0], length}, DType::C128); };
    compare("_fft_c2c", {complex(sizes[1]), Dims{0, 1}, 1, rng.chance(0.5)});
    compare("_fft_r2c", {tensor(sizes), Dims{1}, 1, true});
    compare("_fft_c2r", {complex(sizes[1] / 2 + 1), Dims{1}, 1, sizes[1]});
  }
}

TEST_F(Routines, RecurrencesByTeamsAndTogether) {
  for (const auto& [batch, width] : {std::pair<int64_t, int64_t>{50, 20}, {2, 190}}) {
    const auto live = static_cast<double>(batch);
    const auto state = [&, batch = batch, width = width] { return tensor({batch, width}); };
    const int64_t rows = 2 * batch + batch / 2 + 1;
    const auto sizes = [&] { return listing({live, live, live / 2, 1}); };
    const auto weight = [&, width = width] { return tensor({4 * width, width}, DType::F64, {-0.1, 0.1}); };
    for (const bool reverse : {false, true}) {
      compare("weft.recurrence",
              {tensor({rows, 4 * width}), weight(), tensor({4 * width}), state(), state(), sizes(), "lstm", reverse},
              5);
      compare("weft.recurrence_backward",
              {tensor({rows, width}), state(), state(), weight(), tensor({rows, 5 * width}), tensor({rows, width}),
               sizes(), "lstm", reverse},
              5);
    }
  }
}

TEST_F(Routines, GroupedProducts) {
  const auto ends = [&] { return listing({0, 3, 3, 4, 90, 92, 95}); };
  compare("_grouped_mm", {tensor({100, 40}), tensor({7, 40, 70}), ends()});
  compare("_grouped_mm", {tensor({40, 100}), tensor({100, 70}), ends()});
  compare("_grouped_mm", {tensor({7, 40, 70}), tensor({70, 100}), ends()});
}

TEST_F(Routines, PlainProducts) {
  for (const DType dtype : {DType::I64, DType::I8}) {
    compare("bmm", {tensor({2, 70, 140}, dtype, {-99, 99}), tensor({2, 140, 37}, dtype, {-99, 99})});
  }
  for (const DType dtype : {DType::F32, DType::F64, DType::F16}) {
    expect_matches_reference({prim::MatMul{},
                              {random_tensor(rng, dtype, {3, 1000, 3, 4}, LayoutKind::Sliced),
                               random_tensor(rng, dtype, {3, 1000, 4, 2}, LayoutKind::Flipped)},
                              {blank_tensor(rng, compute_type(dtype), {3, 1000, 3, 2})},
                              "tiny"});
  }
}

TEST_F(Routines, PlanarConvolutions) {
  for (const int64_t width : {140, 1100}) {
    for (const int64_t dilation : {1, 3, 700}) {
      const int64_t sources = rng.pick({1, 20});
      const DType dtype = rng.pick({DType::F32, DType::BF16});
      const auto source = [&] { return random_tensor(rng, dtype, {2, sources, 1, 3, width}); };
      const Tensor result = blank_tensor(rng, DType::F32, {2, 1, 1, 3, width});
      const prim::ConvGeometry same{{1, 1, 1}, {0, 1, dilation}, {1, 1, dilation}, 1};
      expect_matches_reference(
          {prim::Conv{same}, {source(), random_tensor(rng, dtype, {1, sources, 1, 3, 3})}, {result}, "planar"});
      const prim::ConvGeometry strided{{1, 2, rng.integer(1, 3)}, {0, 1, 2}, {1, 1, dilation}, 1};
      expect_matches_reference({prim::ConvInputGrad{strided},
                                {source(), random_tensor(rng, dtype, {sources, 1, 1, 3, 4})},
                                {result},
                                "planar"});
    }
  }
  const Tensor infinite = tensor_of(DType::F32, {1, 1, 1, 1, 3}, {INFINITY, 1, 2});
  expect_matches_reference({prim::ConvInputGrad{{{1, 1, 1}, {0, 0, 0}, {1, 1, 1}, 1}},
                            {random_tensor(rng, DType::F32, {1, 1, 1, 1, 40}), infinite},
                            {blank_tensor(rng, DType::F32, {1, 1, 1, 1, 42})},
                            "planar"});
  compare("convolution", {tensor({2, 4, 9, 11}, DType::I64, {-9, 9}),
                          tensor({6, 2, 3, 3}, DType::I64, {-9, 9}),
                          {},
                          Dims{2, 3},
                          Dims{1, 2},
                          Dims{2, 1},
                          false,
                          Dims{0, 0},
                          2});
}

}  // namespace
}  // namespace weft::test::routines_test
