// Each family of generated kernels, over random layouts and over sizes that cross its tiles, groups and parts.
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "devices/cuda/dialect.h"
#include "gpu/gpu_case.h"
#include "ops/element_ops.h"
#include "support/comparison.h"

namespace weft::test::gpu_kernels_test {
namespace {

class Case : public GraphCase {
 public:
  Case(uint64_t round, bool may_be_float64) : rng(round), round_(round), may_be_float64_(may_be_float64) {}

  // The rounds go through these in order, so that few rounds cover the first.
  template <class T>
  T in_turn(std::initializer_list<T> choices) const {
    return choices.begin()[round_ % choices.size()];
  }

  DType float_type() {
    if (round_ < 2) return DType::F32;
    return rng.pick({DType::F32, DType::F16, DType::BF16, may_be_float64_ ? DType::F64 : DType::F32});
  }
  DType any_type() { return round_ < 2 || rng.chance(0.7) ? float_type() : DType::I64; }
  DType widest_type() const { return may_be_float64_ ? DType::C128 : DType::C64; }

  NodeRef tensor(DType dtype, const Dims& sizes) { return input(random_tensor(rng, dtype, sizes)); }
  NodeRef indices(const Dims& sizes, int64_t low, int64_t high) {
    return input(
        random_tensor(rng, DType::I64, sizes, LayoutKind::Any, {static_cast<double>(low), static_cast<double>(high)}));
  }
  Dims integers(size_t count, int64_t low, int64_t high) {
    Dims values(count);
    for (int64_t& value : values) value = rng.integer(low, high);
    return values;
  }

  NodeRef item(NodeRef list, int index) const { return op("getitem", {list, index}); }
  void output(NodeRef value) const { graph->add_output({value}); }
  void outputs(NodeRef list, int count) const {
    for (int i = 0; i < count; ++i) output(item(list, i));
  }
  // A new input with the type of `value`.
  NodeRef like(NodeRef value) {
    Graph probe = *graph;
    probe.add_output({value});
    const BoundGraph bound = decompose(probe, bindings());
    const TensorType& type = bound.program.type(std::get<ValueId>(bound.outputs.back()));
    return tensor(type.dtype, type.sizes);
  }

  Rng rng;

 private:
  uint64_t round_;
  bool may_be_float64_;
};

void conversions(Case& c) {
  const Dims sizes = c.integers(3, 2, 14);
  const NodeRef x = c.input(random_tensor(c.rng, DType::F32, sizes, LayoutKind::Any, {-300, 300}));
  for (const DType dtype : {DType::Bool, DType::U8, DType::I8, DType::I32, DType::F16, DType::BF16}) {
    c.output(c.op("mul.Tensor", {c.op("_to_copy", {x, dtype}), c.tensor(dtype, sizes)}));
  }
}

void transposes(Case& c) {
  const DType dtype = c.in_turn({DType::F32, DType::Bool, c.widest_type(), DType::F16});
  const NodeRef x = c.input(random_tensor(c.rng, dtype, {2, 208, 160}, LayoutKind::Contiguous));
  c.graph->add_output({.value = x, .order = Dims{0, 2, 1}});
}

// Rows that vectors divide, beside operands that are broadcast either way, one that starts at an odd offset, and an
// index.
void rows_of_vectors(Case& c) {
  const DType dtype = c.in_turn({DType::F32, DType::F16, DType::BF16, DType::I64});
  const int64_t width = c.in_turn({24, 40, 12, 4});
  const auto dense = [&](const Dims& sizes) {
    return c.input(random_tensor(c.rng, dtype, sizes, LayoutKind::Contiguous));
  };
  const NodeRef inner = c.op("slice.Tensor", {dense({3, 7, width + 8}), 2, 1, width + 1, 1});
  const NodeRef bounded = c.op("minimum", {c.op("maximum", {inner, dense({width})}), dense({3, 7, 1})});
  c.output(bounded);
  c.output(c.op("gt.Tensor", {c.op("tril", {bounded, 2}), dense({3, 7, width})}));
}

void reductions(Case& c) {
  const Dims sizes = c.in_turn<Dims>({{3, 7, 5000}, {900, 9, 37}, {70, 3, 300}, {2, 40000, 2}, {1, 1, 150000}});
  const Dims axes = c.in_turn<Dims>({{1, 2}, {0, 1}, {2}, {1}, {0, 1, 2}, {0, 2}});
  const NodeRef x = c.input(random_tensor(c.rng, c.float_type(), sizes, LayoutKind::Any, {3, 5}));
  c.outputs(c.op("var_mean.correction", {x, axes, 1, true}), 2);
  c.output(c.op("amax", {x, axes, true}));
  c.output(c.op("sum.dim_IntList", {c.op("gt.Scalar", {x, 4}), axes, true, {}}));
}

void matrix_products(Case& c) {
  // As batch, rows, depth and columns.
  const Dims n =
      c.in_turn<Dims>({{2, 70, 37, 90}, {1, 17, 2100, 20}, {3, 2, 700, 3}, {4, 130, 9, 140}, {1, 1, 50, 300}});
  const DType dtype = c.any_type();
  const NodeRef product = c.op("bmm", {c.tensor(dtype, {n[0], n[1], n[2]}), c.tensor(dtype, {n[0], n[2], n[3]})});
  const NodeRef y =
      c.op("relu", {dtype == DType::F32 ? c.op("add.Tensor", {product, c.tensor(dtype, {n[3]}), 1}) : product});
  c.graph->add_output({.value = y, .order = c.rng.permutation(3)});
}

void convolve(Case& c, int64_t groups, int64_t inputs, int64_t outputs) {
  const auto rank = c.in_turn<size_t>({2, 2, 1, 3});
  const DType dtype = c.float_type();
  Dims x_sizes{2, groups * inputs};
  Dims weight_sizes{groups * outputs, inputs};
  for (const int64_t size : c.integers(rank, 5, rank == 3 ? 6 : 13)) x_sizes.push_back(size);
  for (const int64_t size : c.integers(rank, 1, 3)) weight_sizes.push_back(size);
  const NodeRef x = c.tensor(dtype, x_sizes);
  const NodeRef weight = c.tensor(dtype, weight_sizes);
  const Dims stride = c.integers(rank, 1, 3);
  const Dims padding = c.integers(rank, 0, 2);
  const Dims dilation = c.integers(rank, 1, 2);
  const NodeRef y = c.op("convolution", {x, weight, {}, stride, padding, dilation, false, Dims(rank), groups});
  c.output(y);
  if (dtype == DType::F32) c.output(c.op("mean.dim", {y, Dims{0, 2}, true, {}}));
  c.outputs(c.op("convolution_backward", {c.like(y),
                                          x,
                                          weight,
                                          {},
                                          stride,
                                          padding,
                                          dilation,
                                          false,
                                          Dims(rank),
                                          groups,
                                          std::vector<bool>{true, true, false}}),
            2);
}

void convolutions(Case& c) {
  const Dims channels = c.integers(2, 5, 40);
  convolve(c, c.in_turn({1, 2}), channels[0], channels[1]);
}

void depthwise_convolutions(Case& c) { convolve(c, 11, c.in_turn({1, 1, 2}), c.in_turn({1, 2})); }

void attend(Case& c, bool drops) {
  const DType dtype = c.float_type();
  const int64_t batch = c.in_turn({1, 2});
  const int64_t key_heads = c.in_turn({1, 2});
  const Dims lengths = c.in_turn<Dims>({{20, 40}, {70, 75}, {66, 20}, {1, 1}});
  const Dims widths = c.in_turn<Dims>({{20, 18}, {5, 70}, {33, 130}});
  const NodeRef q = c.tensor(dtype, {batch, 2, lengths[0], widths[0]});
  const NodeRef k = c.tensor(dtype, {batch, key_heads, lengths[1], widths[0]});
  const NodeRef v = c.tensor(dtype, {batch, key_heads, lengths[1], widths[1]});
  const bool causal = c.in_turn({false, true, true});
  Argument mask;
  if (c.in_turn({true, false})) {
    const Tensor scores = random_tensor(c.rng, dtype, lengths, LayoutKind::Permuted);
    std::vector<double> values = values_of(scores);
    std::fill_n(values.begin(), std::min<size_t>(values.size(), lengths[1] + 35), -INFINITY);
    set_values(scores, values);
    mask = c.input(scores);
  }
  const std::string name = drops ? "weft.dropout_attention" : "_scaled_dot_product_flash_attention_for_cpu";
  const auto with_settings = [&, kept = drops ? c.tensor(DType::Bool, {batch, 2, lengths[0], lengths[1]})
                                              : NodeRef{}](std::vector<Argument> arguments) {
    arguments.insert(arguments.end(), {drops ? 0.3 : 0.0, causal, mask, {}});
    if (drops) arguments.emplace_back(kept);
    return arguments;
  };
  const NodeRef forward = c.op(name, with_settings({q, k, v}));
  c.outputs(forward, 2);
  // A short float's rounding would differ between devices before the gradient saw it.
  const NodeRef out = size_of(dtype) > 2 ? c.item(forward, 0) : c.like(c.item(forward, 0));
  c.outputs(c.op(name + "_backward", with_settings({c.like(out), q, k, v, out, c.item(forward, 1)})), 3);
}

void attention(Case& c) { attend(c, false); }
void dropout_attention(Case& c) { attend(c, true); }

void pools(Case& c) {
  const NodeRef x = c.tensor(c.float_type(), {2, 5, 11, 14});
  const Dims kernel = c.integers(2, 2, 4);
  const Dims stride = c.integers(2, 1, 3);
  const Dims padding = c.integers(2, 0, 1);
  const Dims dilation = c.integers(2, 1, 2);
  const NodeRef maxima = c.op("max_pool2d_with_indices", {x, kernel, stride, padding, dilation, true});
  c.outputs(maxima, 2);
  const NodeRef positions = c.in_turn({true, false}) ? c.item(maxima, 1) : c.op("flip", {c.item(maxima, 1), Dims{2}});
  c.output(c.op("max_pool2d_with_indices_backward",
                {c.like(c.item(maxima, 0)), x, kernel, stride, padding, dilation, true, positions}));
  if (c.in_turn({true, false})) {
    const NodeRef y = c.op("_adaptive_avg_pool2d", {x, c.integers(2, 3, 17)});
    c.output(y);
    c.output(c.op("_adaptive_avg_pool2d_backward", {c.like(y), x}));
  } else {
    const NodeRef y = c.op("avg_pool2d", {x, kernel, stride, padding, true, true, 2});
    c.output(y);
    c.output(c.op("avg_pool2d_backward", {c.like(y), x, kernel, stride, padding, true, true, 2}));
  }
}

void indexing(Case& c) {
  const DType dtype = c.any_type();
  const int64_t count = c.in_turn({300, 20, 1000});
  const NodeRef table = c.tensor(dtype, {3, 40, 6});
  const std::vector<Argument> rows{{}, c.indices({count}, -40, 39)};
  c.output(c.op("index.Tensor", {table, rows}));
  c.output(c.op("index_put", {table, rows, c.tensor(dtype, {3, count, 6}), false}));
  c.output(c.op("scatter_add", {table, 1, c.indices({2, count, 6}, 0, 39), c.tensor(dtype, {2, count, 6})}));
}

void scans(Case& c) {
  const Dims sizes = c.in_turn<Dims>({{9000, 2}, {70, 300}, {1, 80000}, {700, 33}});
  const NodeRef x = c.input(random_tensor(c.rng, c.any_type(), sizes, LayoutKind::Any, {0, 1}));
  c.output(c.op("cumsum", {x, c.in_turn({0, 1, 1, 0}), {}}));
}

void sorts(Case& c) {
  const DType dtype = c.any_type();
  const int64_t length = c.in_turn({700, 50, 129, 4100});
  const Tensor keys = random_tensor(c.rng, dtype, {3, length, 2}, LayoutKind::Sliced);
  std::vector<double> values = values_of(keys);
  for (double& value : values) {
    if (is_float(dtype) && c.rng.chance(0.3))
      value = c.rng.pick<double>({0.0, -0.0, 0.5, NAN, -NAN, INFINITY, -INFINITY});
  }
  set_values(keys, values);
  const NodeRef x = c.input(keys);
  c.outputs(c.in_turn({true, false}) ? c.op("sort.stable", {x, true, 1, c.rng.chance(0.5)})
                                     : c.op("topk", {x, 17, 1, c.rng.chance(0.5), true}),
            2);
}

struct Family {
  const char* name;
  void (*build)(Case&);
  bool starts_lesser = false;  // so that a short run meets both devices
};

constexpr Family kFamilies[] = {{"Conversions", conversions, true},
                                {"Transposes", transposes},
                                {"RowsOfVectors", rows_of_vectors, true},
                                {"Reductions", reductions, true},
                                {"MatrixProducts", matrix_products},
                                {"Convolutions", convolutions},
                                {"DepthwiseConvolutions", depthwise_convolutions},
                                {"Attention", attention},
                                {"DropoutAttention", dropout_attention, true},
                                {"Pools", pools},
                                {"Indexing", indexing},
                                {"Scans", scans, true},
                                {"Sorts", sorts, true}};

class OpenClKernels : public OpenCl, public testing::WithParamInterface<Family> {};

TEST_P(OpenClKernels, MatchTheReference) {
  for (uint64_t round = 0; round < gpu_rounds(1, 4) && !HasFailure(); ++round) {
    const bool is_lesser = ((round + round / 4) % 2 != 0) != GetParam().starts_lesser;
    Case c(round, !is_lesser && has_float64());
    GetParam().build(c);
    EXPECT_TRUE(expect_like_reference({is_lesser ? &lesser_device() : &device()}, c, {.seed = round})) << c.listing();
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, OpenClKernels, testing::ValuesIn(kFamilies),
                         [](const auto& family) { return family.param.name; });

TEST_F(Nvrtc, CompilesEachFamily) {
  for (const Family& family : kFamilies) {
    for (uint64_t round = 0; round < gpu_rounds(1, 4) && !HasFailure(); ++round) {
      Case c(round, true);
      family.build(c);
      compile_all(c);
    }
  }
}

// Writes over the second input: a copy of the first, or their quotient, for which a made-up divisor could be 0.
GraphCase update_in_place(const Tensor& x, const Tensor& y, bool copies) {
  GraphCase call;
  const NodeRef from = call.input(x);
  const NodeRef old = call.input(y);
  const NodeRef value = copies ? from : call.op(is_float(x.dtype) ? "maximum" : "floor_divide", {old, from});
  call.graph->add_output({.value = value, .overwrites_input = 1, .writes_directly = true});
  return call;
}

Tensor part_of(const Tensor& whole, int64_t first, int64_t length) {
  return {whole.dtype, Layout::contiguous({length}), static_cast<char*>(whole.data) + first * size_of(whole.dtype)};
}

constexpr std::pair<DType, bool> kVectorUpdates[] = {{DType::F32, false}, {DType::F16, false}, {DType::F64, false},
                                                     {DType::I8, false},  {DType::I64, false}, {DType::BF16, true},
                                                     {DType::C64, true}};

TEST_F(OpenCl, MovesVectorsAtAnyOffsetAndLeavesWhatIsPastTheEnd) {
  // Unlike the lesser device, it has 32-bit indices and float64.
  const gpu::GpuDevice& gpu =
      make_device(std::make_unique<EditedDriver>([](gpu::DriverInfo& info) { info.target.is_cpu = false; }));
  constexpr int64_t kRoom = 540;
  Rng rng(0);
  for (const auto& [dtype, copies] : kVectorUpdates) {
    if (dtype == DType::F64 && !has_float64()) continue;
    const int64_t kernels = gpu.counts().kernels_compiled;
    for (const int64_t length : {2, 3, 4, 7, 8, 9, 16, 523}) {
      for (const auto& [from, to] : {std::pair{0, 0}, {1, 0}, {0, 3}, {2, 4}, {5, 7}, {8, 16}}) {
        SCOPED_TRACE(text(dtype, ": ", length, " from ", from, " to ", to));
        const Tensor x = random_tensor(rng, dtype, {kRoom}, LayoutKind::Contiguous, {0, 0});
        set_values(part_of(x, from, length),
                   values_of(random_tensor(rng, dtype, {length}, LayoutKind::Contiguous, {1, 9})));
        const Tensor want = random_tensor(rng, dtype, {kRoom}, LayoutKind::Contiguous, {-99, 99});
        const Tensor x_there = copy_to(gpu, x);
        const Tensor got = copy_to(gpu, want);
        const GraphCase call = update_in_place(part_of(x, from, length), part_of(want, to, length), copies);
        std::vector<StepProfile> steps;
        run(reference_device(), call.graph, call.inputs);
        run(gpu, call.graph, {part_of(x_there, from, length), part_of(got, to, length)}, {.profile = &steps});
        ASSERT_EQ(std::memcmp(copy_from(gpu, got).data, want.data, kRoom * size_of(dtype)), 0);
        ASSERT_EQ(steps.size(), 1);
        ASSERT_TRUE(steps[0].description.ends_with("(vector map)")) << steps[0].description;
      }
    }
    EXPECT_LE(gpu.counts().kernels_compiled, kernels + 1);
  }
}

TEST_F(Nvrtc, CompilesVectorsOfEachWidth) {
  Rng rng(0);
  for (const auto& [dtype, copies] : kVectorUpdates) {
    const auto row = [&, type = dtype] { return random_tensor(rng, type, {9}, LayoutKind::Contiguous); };
    compile_all(update_in_place(row(), row(), copies));
  }
}

TEST(GpuGenerator, UsesVectorsOnlyWhereEveryRowLiesAlike) {
  const auto word_for = [](DType dtype, const Layout& layout) {
    Rng rng(0);
    GraphCase call;
    Tensor x = random_tensor(rng, dtype, {200}, LayoutKind::Contiguous);
    x.layout = layout;
    call.graph->add_output({.value = call.op("neg", {call.input(x)}), .order = identity_order(layout.sizes.size())});
    const std::string source = cuda_sources(call).at(0);
    return source.find("uint4") != std::string::npos ? 16 : source.find("uint2") != std::string::npos ? 8 : 0;
  };
  EXPECT_EQ(word_for(DType::F32, {{7, 7}, {7, 1}}), 16);
  EXPECT_EQ(word_for(DType::F32, {{7, 8}, {12, 1}}), 16);
  EXPECT_EQ(word_for(DType::F16, {{7, 8}, {16, 1}}), 16);
  EXPECT_EQ(word_for(DType::F16, {{7, 8}, {12, 1}}), 8);
  EXPECT_EQ(word_for(DType::F32, {{7, 8}, {9, 1}}), 0);
  EXPECT_EQ(word_for(DType::F32, {{7, 7}, {8, 1}}), 0);
  EXPECT_EQ(word_for(DType::F32, {{8, 8}, {1, 8}}), 0);
  EXPECT_EQ(word_for(DType::F32, {{8}, {2}}), 0);
}

// Loops that call every element-wise function that is an op of its own, on values that are and are not awkward.
std::vector<GraphCase> every_function(DType dtype) {
  std::vector<double> values{-7, -3, -1, 1, 2, 5, 63, 64};
  if (is_float(dtype)) values = {-INFINITY, -2.5, -1, -0.3, -0.0, 0, 1e-3, 0.5, 0.9, 1, 3.25, 30, INFINITY, NAN};
  const int64_t count = std::ssize(values);
  std::vector<double> pairs;
  for (const double value : values) pairs.insert(pairs.end(), count, value);
  Tensor across = tensor_of(dtype, {count, count}, pairs);
  const Tensor down = across;
  std::ranges::reverse(across.layout.strides);

  constexpr size_t kFunctionsInLoop = 24;
  std::vector<GraphCase> cases;
  for (const ElementEntry& entry : element_entries()) {
    if (entry.aten_names.empty() || entry.op.loop(dtype) == nullptr) continue;
    if (entry.traits.promotion == ops::Promotion::FloatOnly && !is_float(dtype)) continue;
    if (cases.empty() || cases.back().graph->outputs().size() == kFunctionsInLoop) {
      cases.emplace_back().input(down);
      cases.back().input(across);
    }
    std::vector<Argument> operands{NodeRef{0}, NodeRef{1}, NodeRef{0}};
    operands.resize(entry.op.arity);
    const std::string name(entry.aten_names.substr(0, entry.aten_names.find(' ')));
    cases.back().graph->add_output({cases.back().op(name, operands)});
  }
  return cases;
}

TEST_F(OpenCl, HasEveryElementWiseFunction) {
  for (const DType dtype : {DType::F32, DType::I64, DType::F64}) {
    if (dtype == DType::F64 && !(is_full_run() && has_float64())) continue;
    for (const GraphCase& call : every_function(dtype)) {
      EXPECT_TRUE(expect_like_reference({dtype == DType::F32 ? &device_without_float64() : &device()}, call));
    }
  }
}

TEST_F(Nvrtc, CompilesEveryElementWiseFunction) {
  for (const DType dtype : {DType::F32, DType::I64, DType::F64}) {
    if (dtype == DType::F64 && !is_full_run()) continue;
    for (const GraphCase& call : every_function(dtype)) compile_all(call);
  }
}

}  // namespace
}  // namespace weft::test::gpu_kernels_test
