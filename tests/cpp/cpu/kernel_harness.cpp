#include "cpu/kernel_harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "ops/reference.h"

namespace weft::test {
namespace {

bool writes_to_sink(const Primitive& primitive) {
  return is_any_of<prim::MatMul, prim::QuantizedMatMul, prim::Conv, prim::ConvInputGrad>(primitive);
}

// Gathers the blocks into a matrix, and counts how often each element comes.
class RecordingSink final : public cpu::Sink {
 public:
  RecordingSink(const KernelCase& test, int threads, bool with_destination) : threads_(threads) {
    const Tensor& output = test.outputs[0];
    Dims order = identity_order(output.sizes().size());
    if (!is_matrix_product(test.primitive)) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    columns_ = output.sizes()[order.back()];
    rows_ = element_count(output.sizes()) / columns_;
    result_ = Tensor::empty(output.dtype, Layout::dense(output.sizes(), order));
    arrivals_.resize(rows_ * columns_);
    if (!with_destination) return;
    destination_stride = columns_ + (threads > 1 ? 3 : 0);
    destination_ = blank_like({output.dtype, {{rows_, columns_}, {destination_stride, 1}}});
    destination = destination_.data;
  }

  void accept(int part, void* block, int64_t row_stride, Range rows, Range columns) override {
    ASSERT_TRUE(part >= 0 && part < threads_) << "part " << part;
    ASSERT_TRUE(rows.begin >= 0 && rows.end <= rows_ && columns.begin >= 0 && columns.end <= columns_);
    const int64_t size = size_of(result_.dtype);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      char* const row = static_cast<char*>(block) + (r - rows.begin) * row_stride * size;
      std::memcpy(static_cast<char*>(result_.data) + (r * columns_ + columns.begin) * size, row, columns.size() * size);
      std::memset(row, kPoison, columns.size() * size);  // as an epilogue may
      for (int64_t c = columns.begin; c < columns.end; ++c) ++arrivals_[r * columns_ + c];
    }
  }

  Tensor finish() const {
    EXPECT_EQ(std::ranges::count(arrivals_, 1), std::ssize(arrivals_)) << "elements handed over exactly once";
    EXPECT_TRUE(destination == nullptr || gaps_are_untouched(destination_)) << "wrote between the rows of the home";
    return result_;
  }

 private:
  int threads_;
  int64_t rows_;
  int64_t columns_;
  Tensor result_;
  Tensor destination_;
  std::vector<uint8_t> arrivals_;
};

struct Setting {
  std::string_view target;
  int threads;
  bool weight_is_constant;
  bool with_destination;
};

cpu::KernelRequest request_for(const KernelCase& test, const Setting& setting) {
  cpu::KernelRequest request{test.primitive, {}, {}, setting.weight_is_constant, setting.threads};
  for (size_t i = 0; i < test.inputs.size(); ++i) {
    Access access = Access::of(test.inputs[i].layout);
    if (!test.reshaped_inputs.empty()) {
      const std::optional<Access> reshaped = access.reshaped(test.reshaped_inputs[i]);
      check(reshaped.has_value(), "no access expresses the reshape of input ", i);
      access = *reshaped;
    }
    request.inputs.push_back({test.inputs[i].dtype, access});
  }
  for (const Tensor& output : test.outputs)
    request.outputs.push_back({output.dtype, Access::of(output.layout), output.data != nullptr});
  return request;
}

std::vector<Tensor> fresh_outputs(const KernelCase& test) {
  std::vector<Tensor> outputs;
  for (const Tensor& output : test.outputs) outputs.push_back(output.data ? blank_like(output) : output);
  if (is_any_of<prim::Scatter>(test.primitive)) copy_elements(test.inputs[0], outputs[0]);
  return outputs;
}

std::vector<Tensor> run_once(const KernelCase& test, const Setting& setting) {
  const auto kernel = cpu::make_kernel(setting.target, request_for(test, setting));
  check(kernel != nullptr, "no tuned kernel took ", primitive_name(test.primitive));
  const bool may_be_in_panels =
      setting.weight_is_constant && is_any_of<prim::MatMul>(test.primitive) && is_short_float(test.inputs[0].dtype);
  // Dot products of bfloat16 may make the direct kernel quicker than Winograd's. Without them it has no such name.
  const bool is_in_pairs = test.kernel_name == "winograd" && kernel->name() == "direct convolution in bfloat16";
  const bool is_in_panels = may_be_in_panels && kernel->name().starts_with("panels of");
  // How few channels and how long rows make a planar kernel quicker depends on the target's width.
  const Dims result = test.outputs[0].sizes();
  const bool is_planar = test.kernel_name != "winograd" && kernel->name().starts_with("planar") &&
                         (is_any_of<prim::MaxPool, prim::SumPool>(test.primitive) ? result[4] >= 64 : result[1] <= 4);
  EXPECT_TRUE(is_in_panels || is_in_pairs || is_planar || kernel->name().find(test.kernel_name) != std::string::npos)
      << "the kernel is " << kernel->name();
  const auto threads = make_thread_pool(setting.threads);

  std::vector<void*> inputs;
  for (const Tensor& input : test.inputs) inputs.push_back(input.data);
  if (is_any_of<prim::Scatter>(test.primitive)) inputs[0] = nullptr;
  Tensor packed;
  if (kernel->packed_bytes() > 0) {
    packed = blank_like({DType::U8, Layout::contiguous({kernel->packed_bytes()})});
    kernel->pack(std::exchange(inputs[1], nullptr), packed.data, *threads);
  }

  std::vector<void*> pointers(test.outputs.size());
  if (writes_to_sink(test.primitive)) {
    RecordingSink sink(test, setting.threads > 1 ? kMostPartsPerThread * setting.threads : 1, setting.with_destination);
    const bool counts_rows = test.inputs.back().sizes().empty();
    kernel->run({inputs,
                 pointers,
                 packed.data,
                 &sink,
                 *threads,
                 {},
                 counts_rows ? static_cast<int64_t*>(inputs.back()) : nullptr});
    return {sink.finish()};
  }
  std::vector<Tensor> outputs = fresh_outputs(test);
  std::ranges::transform(outputs, pointers.begin(), &Tensor::data);
  kernel->run({inputs, pointers, packed.data, nullptr, *threads});
  for (const Tensor& output : outputs) EXPECT_TRUE(!output.data || gaps_are_untouched(output)) << "wrote into a gap";
  return outputs;
}

Tensor contiguous_copy(const Tensor& tensor) {
  Tensor copy = Tensor::empty(tensor.dtype, Layout::contiguous(tensor.sizes()));
  copy_elements(tensor, copy);
  return copy;
}

std::vector<Tensor> reference_outputs(const KernelCase& test, std::vector<Tensor> inputs) {
  for (size_t i = 0; i < test.reshaped_inputs.size(); ++i) {
    inputs[i] = contiguous_copy(inputs[i]);
    inputs[i].layout = Layout::contiguous(test.reshaped_inputs[i]);
  }
  std::vector<Tensor> outputs = fresh_outputs(test);
  run_reference(test.primitive, inputs, outputs, 0);
  return outputs;
}

double largest_finite(const Tensor& tensor) {
  double largest = 0;
  for (const double value : values_of(tensor)) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

// The largest sum of absolute terms behind an output, which is what rounding errors are in proportion to.
double term_magnitude(const KernelCase& test, const Tensor& expected) {
  if (is_any_of<prim::MaxPool, prim::Gather>(test.primitive) || !is_float(expected.dtype)) return 0;
  if (const auto* scatter = std::get_if<prim::Scatter>(&test.primitive)) {
    if (scatter->combine != prim::Combine::Add && scatter->combine != prim::Combine::Multiply) return 0;
  }
  if (is_any_of<prim::QuantizedMatMul>(test.primitive)) {
    const double weight =
        128 * largest_finite(test.inputs[2]) +
        (test.inputs.size() > 3 && is_float(test.inputs[3].dtype) ? largest_finite(test.inputs[3]) : 0);
    return weight * largest_finite(test.inputs[0]) * std::sqrt(static_cast<double>(test.inputs[0].sizes()[1]));
  }
  if (is_any_of<prim::Attention, prim::LiveAttention, prim::AttentionBackward>(test.primitive)) {
    // An absolute error in a score is a relative error in its probability.
    const auto* const backward = std::get_if<prim::AttentionBackward>(&test.primitive);
    const auto* const live = std::get_if<prim::LiveAttention>(&test.primitive);
    const Scalar scale = (backward ? backward->rule
                          : live   ? live->rule
                                   : std::get<prim::Attention>(test.primitive).rule)
                             .scale;
    const Tensor* const q = &test.inputs[backward ? 1 : 0];
    const double score = std::abs(scale.to_double()) * largest_finite(q[0]) * largest_finite(q[1]) *
                         std::sqrt(static_cast<double>(q->sizes().back()));
    return (4 + score) * std::max(largest_finite(expected), largest_finite(q[2]));
  }
  std::vector<Tensor> inputs = test.inputs;
  for (Tensor& input : inputs) {
    if (!is_float(input.dtype)) continue;
    std::vector<double> values = values_of(input);
    for (double& value : values) value = std::abs(value);
    input = tensor_of(input.dtype, input.sizes(), values);
  }
  return largest_finite(reference_outputs(test, inputs)[0]);
}

double tolerance(const KernelCase& test, const Tensor& expected) {
  double epsilon = expected.dtype == DType::F64 ? 0x1p-52 : 0x1p-23;
  if (expected.dtype == DType::F16) epsilon = 0x1p-10;
  if (expected.dtype == DType::BF16) epsilon = 0x1p-7;
  return 4 * epsilon * test.error_growth * term_magnitude(test, expected);
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return std::memcmp(contiguous_copy(a).data, contiguous_copy(b).data, byte_count(a.sizes(), a.dtype)) == 0;
}

void expect_close(const Tensor& actual, const Tensor& expected, double bound) {
  EXPECT_TRUE(is_float(expected.dtype) || same_bits(actual, expected));
  const std::vector<double> got = values_of(actual);
  const std::vector<double> wanted = values_of(expected);
  for (size_t i = 0; i < got.size(); ++i) {
    const bool both_nan = std::isnan(got[i]) && std::isnan(wanted[i]);
    if (got[i] == wanted[i] || both_nan || std::abs(got[i] - wanted[i]) <= bound) continue;
    FAIL() << "element " << i << " is " << got[i] << ", expected " << wanted[i] << " within " << bound;
  }
}

std::string describe(const KernelCase& test) {
  std::string lines(primitive_name(test.primitive));
  for (const Tensor& input : test.inputs) lines += "\n  in:  " + test::describe(input);
  for (const Tensor& output : test.outputs) lines += "\n  out: " + test::describe(output);
  return lines;
}

}  // namespace

void expect_matches_reference(const KernelCase& test) {
  SCOPED_TRACE(describe(test));
  const std::vector<Tensor> expected = reference_outputs(test, test.inputs);
  std::vector<double> bounds;
  bounds.reserve(expected.size());
  for (const Tensor& output : expected) bounds.push_back(output.data ? tolerance(test, output) : 0);

  for (const auto& target : cpu_targets()) {
    std::vector<Setting> settings{{target, 1, false, true}, {target, 3, true, false}};
    if (writes_to_sink(test.primitive))
      settings.insert(settings.end(), {{target, 1, true, false}, {target, 3, false, true}});
    for (const Setting& setting : settings) {
      SCOPED_TRACE(text(target, ", threads ", setting.threads, ", constant weight ", setting.weight_is_constant,
                        ", home ", setting.with_destination));
      const std::vector<Tensor> actual = run_once(test, setting);
      const std::vector<Tensor> again = &setting == &settings.back() ? run_once(test, setting) : std::vector<Tensor>{};
      for (size_t i = 0; i < expected.size(); ++i) {
        if (!expected[i].data) continue;
        SCOPED_TRACE(text("output ", i));
        expect_close(actual[i], expected[i], bounds[i]);
        EXPECT_TRUE(again.empty() || same_bits(actual[i], again[i])) << "a second run differs";
      }
      if (::testing::Test::HasFailure()) return;
    }
  }
}

std::string chosen_kernel(const KernelCase& test, std::string_view target) {
  cpu::KernelRequest request{test.primitive};
  for (const Tensor& input : test.inputs) request.inputs.push_back({input.dtype, Access::of(input.layout)});
  request.outputs.push_back({test.outputs[0].dtype, Access::of(test.outputs[0].layout)});
  return cpu::make_kernel(target, request)->name();
}

std::vector<Tensor> run_tuned_kernel(const KernelCase& test, std::string_view target, int threads) {
  return run_once(test, {target, threads, false, false});
}

void expect_index_error(const KernelCase& test, std::string_view message) {
  for (const auto& target : cpu_targets()) {
    try {
      run_tuned_kernel(test, target);
      ADD_FAILURE() << "no error on " << target;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::Index);
      EXPECT_NE(std::string_view(error.what()).find(message), std::string_view::npos) << error.what();
    }
  }
}

}  // namespace weft::test
