// What the op table decides before anything runs: the dtypes of results, and which calls are errors.
#include <gtest/gtest.h>

#include <utility>

#include "core/error.h"
#include "support/graph_case.h"

namespace weft::test::op_rules_test {
namespace {

using enum DType;
using Arguments = std::vector<Argument>;

class OpRules : public testing::Test {
 protected:
  // One element seen many times, so that sizes may be far too large to allocate.
  NodeRef t(const Dims& sizes, DType dtype = F32, double value = 1) {
    Tensor tensor = tensor_of(dtype, {}, {value});
    tensor.layout = {sizes, Dims(sizes.size())};
    return call_.input(tensor);
  }
  NodeRef vector(DType dtype, double value = 1) { return t({3}, dtype, value); }
  NodeRef zero_dim(DType dtype) { return t({}, dtype); }

  GraphCase finish(const std::string& op, const Arguments& args) {
    call_.graph->add_output({call_.op(op, args)});
    return std::exchange(call_, {});
  }

  Tensor result(const std::string& op, const Arguments& args) { return finish(op, args).run(cpu_device())[0]; }
  std::string dtype_of(const std::string& op, const Arguments& args) { return to_text(result(op, args).dtype); }
  Scalar value_of(const std::string& op, const Arguments& args) {
    const Tensor tensor = result(op, args);
    return Scalar::load(tensor.data, tensor.dtype);
  }

  // On every device, the message names the op and holds each of `parts`.
  void expect_error(ErrorKind kind, const std::string& op, const Arguments& args,
                    std::initializer_list<std::string_view> parts) {
    const GraphCase call = finish(op, args);
    for (const Device* device : {&reference_device(), &cpu_device()}) {
      try {
        call.run(*device);
        ADD_FAILURE() << "no error from\n" << to_text(*call.graph);
      } catch (const Error& error) {
        const std::string_view message = error.what();
        EXPECT_EQ(error.kind(), kind) << message;
        EXPECT_TRUE(message.starts_with(op + ": ")) << message;
        for (const std::string_view part : parts) EXPECT_NE(message.find(part), std::string_view::npos) << message;
      }
    }
  }

  Arguments convolution(NodeRef x, NodeRef weight, int64_t stride = 1, int64_t padding = 0, int64_t groups = 1) {
    return {x, weight, {}, Dims{stride}, Dims{padding}, Dims{1}, false, Dims{0}, groups};
  }

 private:
  GraphCase call_;
};

TEST_F(OpRules, TensorsPromoteAsInPyTorch) {
  const struct {
    DType a, b, common;
  } cases[] = {{Bool, Bool, Bool}, {Bool, U8, U8},    {U8, I8, I16},    {U8, I32, I32},  {I16, I64, I64},
               {I64, F16, F16},    {I32, BF16, BF16}, {F16, BF16, F32}, {F16, F32, F32}, {F32, F64, F64}};
  for (const auto [a, b, common] : cases) {
    EXPECT_EQ(dtype_of("mul.Tensor", {vector(a), vector(b)}), to_text(common));
    EXPECT_EQ(dtype_of("mul.Tensor", {zero_dim(b), zero_dim(a)}), to_text(common));
    EXPECT_EQ(dtype_of("cat", {Arguments{vector(a), vector(b)}, 0}), to_text(common));
  }
}

TEST_F(OpRules, NumbersAndZeroDimTensorsCountOnlyInAHigherCategory) {
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(I8), 5}), "int8");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(Bool), 5}), "int64");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(I64), 2.5}), "float32");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(F16), 2.5}), "float16");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(I32), zero_dim(I64)}), "int32");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(F16), zero_dim(F64)}), "float16");
  EXPECT_EQ(dtype_of("mul.Tensor", {vector(I32), zero_dim(F64)}), "float64");
  EXPECT_EQ(dtype_of("mul.Tensor", {zero_dim(BF16), 2.5}), "bfloat16");
}

TEST_F(OpRules, EachKindOfOpHasItsOwnResultDType) {
  EXPECT_EQ(dtype_of("sin", {vector(I64)}), "float32");
  EXPECT_EQ(dtype_of("sin", {vector(BF16)}), "bfloat16");
  EXPECT_EQ(dtype_of("div.Tensor", {vector(I32), vector(I32)}), "float32");
  EXPECT_EQ(dtype_of("div.Tensor_mode", {vector(I32), vector(I8), "floor"}), "int32");
  EXPECT_EQ(dtype_of("lt.Tensor", {vector(F64), vector(U8)}), "bool");
  EXPECT_EQ(dtype_of("logical_and", {vector(F32), vector(I64)}), "bool");
  EXPECT_EQ(dtype_of("sum", {vector(Bool), {}}), "int64");
  EXPECT_EQ(dtype_of("sum", {vector(F16), {}}), "float16");
  EXPECT_EQ(dtype_of("cumsum", {vector(I8), 0, F64}), "float64");
  EXPECT_EQ(dtype_of("argmax", {vector(F32), {}, false}), "int64");
  EXPECT_EQ(dtype_of("any", {vector(U8)}), "uint8");
}

TEST_F(OpRules, ValuesSurvivePromotion) {
  constexpr int64_t kBeyondDouble = (int64_t{1} << 53) + 1;
  EXPECT_EQ(value_of("add.Tensor", {vector(I64, 2), kBeyondDouble, 1}).to_int(), kBeyondDouble + 2);
  EXPECT_EQ(value_of("mul.Tensor", {vector(U8, 200), 2}).to_int(), 144);
  EXPECT_EQ(value_of("add.Tensor", {vector(U8, 200), vector(I8, 100), 1}).to_int(), 300);
  EXPECT_EQ(value_of("gt.Scalar", {vector(I32, 3), 2.5}).to_int(), 1);
  // The number is beyond float16's range, but the product is not.
  EXPECT_EQ(value_of("mul.Tensor", {vector(F16, 0x1p-10), 0x1p20}).to_double(), 1024);
  EXPECT_EQ(value_of("sum", {t({5000}, BF16), F32}).to_double(), 5000);
}

TEST_F(OpRules, BadShapesAreErrors) {
  constexpr auto kValue = ErrorKind::Value;
  expect_error(kValue, "add.Tensor", {t({2, 3}), t({4}), 1}, {"[2, 3]", "[4]", "broadcast"});
  expect_error(kValue, "mm", {t({2, 3}), t({4, 5})}, {"float32[2, 3]", "float32[4, 5]", "multiplied"});
  expect_error(kValue, "mm", {t({3}), t({3, 5})}, {"float32[3]", "expected 2 axes"});
  expect_error(kValue, "view", {t({2, 3}), Dims{4, 2}}, {"[4, 2]", "6 elements"});
  expect_error(kValue, "view", {t({2, 3}), Dims{-1, -1}}, {"-1", "expected"});
  expect_error(kValue, "cat", {Arguments{t({2, 3}), t({2, 4})}, 0}, {"[2, 3]", "[2, 4]", "except on axis 0"});
  expect_error(kValue, "convolution", convolution(t({1, 3, 8, 8}), t({4, 2, 3, 3})), {"[1, 3, 8, 8]", "2 channels"});
  expect_error(kValue, "convolution", convolution(t({1, 2, 2, 2}), t({4, 2, 3, 3})), {"spans 3", "at most"});
  expect_error(kValue, "native_layer_norm", {t({2, 3}), Dims{2}, {}, {}, 1e-5}, {"[2]", "last sizes"});
  expect_error(kValue, "_native_batch_norm_legit.no_stats", {t({2, 3}), t({4}), {}, true, 0.1, 1e-5},
               {"weight float32[4]", "[3]"});
  expect_error(kValue, "zeros", {Dims{2, -3}}, {"[2, -3]", "negative"});
}

TEST_F(OpRules, BadDTypesAreErrors) {
  constexpr auto kValue = ErrorKind::Value;
  expect_error(kValue, "mm", {t({2, 3}), t({3, 5}, F64)}, {"float64[3, 5]", "expected dtype float32"});
  expect_error(kValue, "sub.Tensor", {vector(Bool), vector(Bool), 1}, {"got bool", "integers or floats"});
  expect_error(kValue, "bitwise_not", {vector(F32)}, {"got float32", "expected integers"});
  expect_error(kValue, "_softmax", {vector(I64), 0, false}, {"int64[3]", "floating-point"});
  expect_error(kValue, "mean", {vector(I32), {}}, {"int32[3]", "floating-point"});
  expect_error(kValue, "where.self", {vector(F32), vector(F32), vector(F32)}, {"condition", "expected dtype bool"});
  expect_error(kValue, "index_select", {vector(F32), 0, vector(F32)}, {"indices float32[3]", "int64"});
  expect_error(kValue, "add.Tensor", {vector(I32), vector(I32), 0.5}, {"0.5", "expected an integer"});
  expect_error(kValue, "full", {Dims{2}, 300, I8}, {"300", "int8"});
}

TEST_F(OpRules, BadAttributesAreErrors) {
  constexpr auto kValue = ErrorKind::Value;
  expect_error(kValue, "convolution", convolution(t({1, 2, 8}), t({4, 2, 3}), 0), {"stride [0]", "expected 1"});
  expect_error(kValue, "convolution", convolution(t({1, 2, 8}), t({4, 2, 3}), 1, -1), {"padding [-1]", "expected 0"});
  expect_error(kValue, "convolution", convolution(t({1, 6, 8}), t({4, 2, 3}), 1, 0, 3), {"3 groups", "divisor"});
  expect_error(kValue, "avg_pool2d", {t({1, 8, 8}), Dims{2}, Dims{}, Dims{2}, false, true, {}}, {"padding 2", "half"});
  expect_error(kValue, "avg_pool2d", {t({1, 8, 8}), Dims{2}, Dims{}, Dims{0}, false, true, 0}, {"divisor of 0"});
  expect_error(kValue, "gelu", {vector(F32), "fast"}, {"'fast'", "'none' or 'tanh'"});
  expect_error(kValue, "native_dropout", {vector(F32), 1.5, true}, {"1.5", "0 to 1"});
  expect_error(kValue, "slice.Tensor", {vector(F32), 0, 0, 2, 0}, {"step 0", "positive"});
  expect_error(kValue, "permute", {t({2, 3}), Dims{0, 0}}, {"[0, 0]", "at most once"});
  expect_error(kValue, "transpose.int", {t({2, 3}), 0}, {"got 2 arguments", "expected 'dim1'"});
  expect_error(kValue, "t", {"word"}, {"'word'", "expected a tensor"});
  expect_error(kValue, "remainder.Tensor", {vector(I64), vector(I64, 0)}, {"ZeroDivisionError"});
}

TEST_F(OpRules, IndicesOutOfRangeAreErrors) {
  constexpr auto kIndex = ErrorKind::Index;
  expect_error(kIndex, "sum.dim_IntList", {t({2, 3}), Dims{2}, false, {}}, {"axis 2", "-2 to 1"});
  expect_error(kIndex, "select.int", {t({2, 3}), 1, -4}, {"index -4", "[2, 3]"});
  expect_error(ErrorKind::Value, "topk", {vector(F32), 4, 0, true, true}, {"k = 4", "0 to 3"});
  expect_error(kIndex, "amax", {t({2, 0}), Dims{1}, false}, {"[2, 0]", "empty"});
  expect_error(kIndex, "embedding", {t({5, 2}), vector(I64, 5)}, {"index 5", "size 5"});
  expect_error(kIndex, "index_select", {t({5, 2}), 0, vector(I64, -1)}, {"index -1", "size 5"});
  expect_error(kIndex, "index.Tensor", {t({5, 2}), Arguments{vector(I64, -6)}}, {"index -6", "size 5"});
  expect_error(kIndex, "nll_loss_backward", {t({}), t({3, 5}), vector(I64, 7), {}, 1, -100, t({})},
               {"index 7", "size 5"});
  expect_error(kIndex, "scatter_add", {t({4}), 0, vector(I64, 9), vector(F32)}, {"index 9", "size 4"});
}

TEST_F(OpRules, SizesThatOverflowAreErrors) {
  constexpr auto kMemory = ErrorKind::Memory;
  constexpr int64_t kHuge = int64_t{1} << 40;
  expect_error(kMemory, "zeros", {Dims{kHuge, kHuge}}, {"1099511627776", "overflow"});
  expect_error(kMemory, "ones", {Dims{int64_t{1} << 62}}, {"float32", "overflow"});
  expect_error(kMemory, "expand", {t({1}), Dims{kHuge, kHuge}}, {"overflow"});
  expect_error(kMemory, "mm", {t({kHuge, 2}), t({2, kHuge})}, {"overflow"});
  expect_error(kMemory, "repeat", {t({kHuge}), Dims{kHuge}}, {"overflow"});
  expect_error(kMemory, "constant_pad_nd", {vector(F32), Dims{INT64_MAX, 1}, 0}, {"overflow"});
  expect_error(kMemory, "arange", {1e30}, {"overflow"});
  expect_error(kMemory, "sym.mul", {kHuge, kHuge}, {"overflow"});
}

TEST_F(OpRules, ValidCallsThatWeftLacksAreUnsupported) {
  constexpr auto kUnsupported = ErrorKind::Unsupported;
  expect_error(kUnsupported, "linalg_eig", {t({3, 3})}, {"no such op"});
  expect_error(kUnsupported, "erf", {vector(C64)}, {"complex64[3]"});
  expect_error(kUnsupported, "index.Tensor", {vector(F32), Arguments{vector(Bool)}}, {"mask"});
}

}  // namespace
}  // namespace weft::test::op_rules_test
