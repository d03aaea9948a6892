#include "support/comparison.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/op_sample.h"
#include "runtime/device.h"

namespace weft::test {
namespace {

// A short float may round the other way. The longer ones leave room for sums in another order.
double tolerance(DType dtype) {
  if (dtype == DType::F16) return 0x1p-10;
  if (dtype == DType::BF16) return 0x1p-7;
  return dtype == DType::F32 ? 1e-5 : 1e-12;
}

std::vector<double> moduli_of(const Tensor& z) {
  std::vector<double> moduli = values_of(z);
  std::ranges::transform(moduli, values_of(complex_part(z, 1)), moduli.begin(),
                         [](double x, double y) { return std::hypot(x, y); });
  return moduli;
}

// Errors are measured against the value itself plus a typical one, since sums cancel.
testing::AssertionResult are_close(const Tensor& got, const Tensor& want, const std::vector<double>& moduli = {}) {
  const std::vector<double> mine = values_of(got);
  const std::vector<double> theirs = values_of(want);
  std::vector<double> magnitudes{0};
  for (const double value : theirs) magnitudes.push_back(std::isfinite(value) ? std::abs(value) : 0);
  const auto middle = magnitudes.begin() + std::ssize(magnitudes) / 2;
  std::ranges::nth_element(magnitudes, middle);
  for (size_t i = 0; i < mine.size(); ++i) {
    const double allowed =
        tolerance(want.dtype) * ((moduli.empty() ? std::abs(theirs[i]) : moduli[i]) + std::max(*middle, 1.0));
    const bool is_same = mine[i] == theirs[i] || (std::isnan(mine[i]) && std::isnan(theirs[i]));
    if (!is_same && !(std::isfinite(theirs[i]) && std::abs(mine[i] - theirs[i]) <= allowed)) {
      return testing::AssertionFailure() << "element " << i << " is " << mine[i] << ", expected " << theirs[i];
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult are_identical(const Tensor& got, const Tensor& want) {
  const Dims mine = element_offsets(got.layout);
  const Dims theirs = element_offsets(want.layout);
  const int64_t size = size_of(want.dtype);
  for (size_t i = 0; i < mine.size(); ++i) {
    if (std::memcmp(static_cast<char*>(got.data) + mine[i] * size, static_cast<char*>(want.data) + theirs[i] * size,
                    size) != 0) {
      return testing::AssertionFailure() << "element " << i << " is " << values_of(got)[i] << ", expected "
                                         << values_of(want)[i];
    }
  }
  return testing::AssertionSuccess();
}

void expect_same(const RunValue& got, const RunValue& want, const GraphOutput& output) {
  ASSERT_EQ(got.index(), want.index());
  if (const auto* scalar = std::get_if<Scalar>(&want)) {
    EXPECT_EQ(to_text(std::get<Scalar>(got)), to_text(*scalar));
    return;
  }
  const auto& mine = std::get<Tensor>(got);
  const auto& theirs = std::get<Tensor>(want);
  ASSERT_EQ(mine.dtype, theirs.dtype);
  ASSERT_EQ(mine.sizes(), theirs.sizes());
  if (output.order) {
    EXPECT_EQ(mine.strides(), theirs.strides());
  }
  if (is_complex(theirs.dtype)) {
    for (const int part : {0, 1})
      EXPECT_TRUE(are_close(complex_part(mine, part), complex_part(theirs, part), moduli_of(theirs))) << describe(mine);
    return;
  }
  EXPECT_TRUE(is_float(theirs.dtype) ? are_close(mine, theirs) : are_identical(mine, theirs)) << describe(mine);
}

// The bytes that a tensor spans, counted from its first element.
Range byte_span(const Tensor& tensor) {
  const Range span = extent(tensor.layout);
  return {span.begin * size_of(tensor.dtype), span.end * size_of(tensor.dtype)};
}

char* lowest_byte(const Tensor& tensor) { return static_cast<char*>(tensor.data) + byte_span(tensor).begin; }

Tensor empty_like(const Device& device, const Tensor& tensor) {
  const Range span = byte_span(tensor);
  const Storage storage = device.allocate(span.size());
  return {tensor.dtype, tensor.layout, static_cast<char*>(storage.get()) - span.begin, storage};
}

}  // namespace

Tensor copy_to(const Device& device, const Tensor& tensor) {
  Tensor copy = empty_like(device, tensor);
  device.upload(lowest_byte(copy), lowest_byte(tensor), byte_span(tensor).size());
  return copy;
}

Tensor copy_from(const Device& device, const Tensor& tensor) {
  Tensor copy = empty_like(reference_device(), tensor);
  device.download(lowest_byte(copy), lowest_byte(tensor), byte_span(tensor).size());
  return copy;
}

std::vector<RunValue> run_from_host(const Device& device, const GraphCase& call, const RunOptions& options) {
  if (device.is_host()) return run(device, call.graph, call.inputs, options);
  std::vector<RunValue> inputs = call.inputs;
  for (RunValue& input : inputs) {
    if (auto* tensor = std::get_if<Tensor>(&input)) *tensor = copy_to(device, *tensor);
  }
  std::vector<RunValue> results = run(device, call.graph, inputs, options);
  for (size_t i = 0; i < results.size(); ++i) {
    if (const std::optional<int> input = call.graph->outputs()[i].overwrites_input) {
      const auto& target = std::get<Tensor>(call.inputs[*input]);
      device.download(lowest_byte(target), lowest_byte(std::get<Tensor>(inputs[*input])), byte_span(target).size());
    } else if (auto* tensor = std::get_if<Tensor>(&results[i])) {
      *tensor = copy_from(device, *tensor);
    }
  }
  device.synchronize();
  return results;
}

bool expect_like_reference(const std::vector<const Device*>& devices, const GraphCase& call,
                           const RunOptions& options) {
  std::vector<RunValue> want;
  const auto refusal = error_of([&] { want = run(reference_device(), call.graph, call.inputs, options); });
  for (const Device* device : devices) {
    SCOPED_TRACE(text(device->description(), ", seed ", options.seed, "\n", call.listing()));
    std::vector<RunValue> got;
    const auto error = error_of([&] { got = run_from_host(*device, call, options); });
    EXPECT_EQ(error.has_value(), refusal.has_value()) << (error ? error : refusal)->what();
    if (error && refusal) {
      EXPECT_EQ(error->kind(), refusal->kind()) << error->what();
    }
    for (size_t i = 0; i < std::min(got.size(), want.size()); ++i)
      expect_same(got[i], want[i], call.graph->outputs()[i]);
  }
  return std::ranges::any_of(want, [](const RunValue& value) {
    const auto* tensor = std::get_if<Tensor>(&value);
    return tensor == nullptr || element_count(tensor->sizes()) > 0;
  });
}

}  // namespace weft::test
