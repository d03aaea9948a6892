// The vector conversions of float16 and bfloat16 must give what the scalar ones do.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "support/graph_case.h"

namespace weft::test::short_float_test {
namespace {

// Each short float, the ties between neighbours, and the floats beside those.
std::vector<double> hard_values(DType dtype) {
  const Tensor all = Tensor::empty(dtype, Layout::contiguous({1 << 16}));
  for (int bits = 0; bits < 1 << 16; ++bits) static_cast<uint16_t*>(all.data)[bits] = bits;
  std::vector<double> values = values_of(all);
  for (int i = 0; i + 1 < 1 << 16; ++i) {
    const double step = std::isinf(values[i + 1]) ? values[i] - values[i - 1] : values[i + 1] - values[i];
    const auto tie = static_cast<float>(values[i] + step / 2);
    values.insert(values.end(), {tie, std::nextafter(tie, -INFINITY), std::nextafter(tie, INFINITY)});
  }
  values.resize(values.size() / 101 * 101);
  return values;
}

TEST(ShortFloats, RoundAsTheReferenceDoesInEveryLayout) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const std::vector<double> values = hard_values(dtype);
    for (const Dims& order : {Dims{0, 1}, Dims{1, 0}}) {
      const auto cast = [&](const Device& device, const Tensor& x, std::initializer_list<DType> chain) {
        GraphCase graph;
        NodeRef node = graph.input(x);
        for (const DType to : chain) node = graph.op("_to_copy", {node, to});
        graph.graph->add_output({node, x.dtype == dtype ? Dims{0, 1} : order});
        return graph.run(device)[0];
      };
      const Tensor x = tensor_of(DType::F32, {std::ssize(values) / 101, 101}, values);
      const Tensor narrow = cast(reference_device(), x, {dtype});
      const std::vector<double> want = values_of(narrow);
      for (const std::string& target : cpu_targets()) {
        const Device& cpu = cpu_device(target);
        for (const Tensor& result :
             {cast(cpu, x, {dtype}), cast(cpu, x, {dtype, DType::F32}), cast(cpu, narrow, {DType::F32})}) {
          const std::vector<double> got = values_of(result);
          for (size_t i = 0; i < want.size(); ++i) {
            const bool same = std::bit_cast<uint64_t>(got[i]) == std::bit_cast<uint64_t>(want[i]);
            ASSERT_TRUE(same || (std::isnan(got[i]) && std::isnan(want[i]))) << target << ": " << values[i];
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace weft::test::short_float_test
