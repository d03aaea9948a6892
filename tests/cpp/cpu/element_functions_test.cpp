// Each target's vector form of an element-wise function, against its plain loop in float64, over all magnitudes.
#include <gtest/gtest.h>

#include <cmath>

#include "devices/devices.h"
#include "ops/op.h"
#include "support/graph_case.h"

namespace weft::test::element_functions_test {
namespace {

struct Function {
  const char* op;
  double ulps;
  // Near a root that is not 0, errors are measured against this and not against the result.
  double floor = 0;
};

constexpr Function kFunctions[] = {
    {"exp", 2},
    {"exp2", 2},
    {"expm1", 3},
    {"log", 2},
    {"log2", 3},
    {"log10", 3},
    {"log1p", 3},
    {"tanh", 4},
    {"sigmoid", 4, 1e-290},
    {"erf", 4},
    {"erfc", 8},
    {"erfinv", 8},
    {"special_erfcx", 8},
    {"special_ndtri", 8},
    {"sin", 4},
    {"cos", 4},
    {"tan", 6},
    {"asin", 4},
    {"acos", 4},
    {"atan", 4},
    {"atan2", 4},
    {"sinh", 4},
    {"cosh", 4},
    {"asinh", 4},
    {"acosh", 4},
    {"atanh", 4},
    {"hypot", 2},
    {"pow.Tensor_Tensor", 3},
    {"logaddexp", 4, 1},
    {"logaddexp2", 4, 1},
    {"xlogy.Tensor", 4},
    {"special_xlog1py", 4},
    {"lgamma", 16, 1},
    {"digamma", 16, 4},
    {"special_i0e", 16},
    {"special_i1e", 16},
    {"round", 0},
    {"fmod.Tensor", 0},
    {"copysign.Tensor", 0},
    {"remainder.Tensor", 0.5},
};

Tensor arguments(Rng& rng, DType dtype) {
  const int largest = dtype == DType::F32 ? 127 : 1023;
  std::vector<double> values(20'001);
  for (double& value : values) {
    const double wide = std::ldexp(rng.real(-2, 2), static_cast<int>(rng.integer(-largest - 20, largest)));
    const double edge = rng.pick<double>({0.0, -0.0, 1, -1, 2, -2, 0.5, -2.5, INFINITY, -INFINITY, NAN});
    const double near_one = 1 + std::ldexp(rng.real(-1, 1), static_cast<int>(rng.integer(-50, 0)));
    value = rng.pick(
        {wide, edge, near_one, rng.real(-1, 1), rng.real(-10, 10), rng.real(-largest, largest), rng.real(-1e5, 1e5)});
  }
  return tensor_of(dtype, {std::ssize(values)}, values);
}

class ElementFunction : public testing::TestWithParam<Function> {};

TEST_P(ElementFunction, IsWithinItsUlps) {
  const auto [op, ulps, floor] = GetParam();
  Rng rng(1);
  for (const DType dtype : {DType::F32, DType::F64}) {
    const std::array operands{arguments(rng, dtype), arguments(rng, dtype)};
    const std::array given{values_of(operands[0]), values_of(operands[1])};
    const auto results_of = [&, op = op](DType in, const Device& device) {
      GraphCase g;
      std::vector<Argument> args;
      args.reserve(2);
      for (int i = 0; i < ops::find_op(op)->formula_operands; ++i)
        args.emplace_back(g.input(tensor_of(in, operands[i].sizes(), given[i])));
      g.graph->add_output({g.op(op, args)});
      return values_of(g.run(device)[0]);
    };
    const std::vector<double> exact = results_of(DType::F64, reference_device());
    const std::vector<double> rounded = values_of(tensor_of(dtype, operands[0].sizes(), exact));
    // In float64 the plain loop has an error of its own.
    const double allowed = ulps > 1 && dtype == DType::F64 ? ulps + 1 : ulps;
    for (const std::string& target : cpu_targets()) {
      const std::vector<double> got = results_of(dtype, cpu_device(target));
      for (size_t i = 0; i < got.size(); ++i) {
        if (std::isnan(exact[i]) && std::isnan(got[i])) continue;
        const int exponent = std::ilogb(std::max({std::abs(exact[i]), floor, smallest_normal(dtype)}));
        const double error = got[i] == rounded[i] ? 0
                                                  : std::ldexp(std::abs(got[i] - exact[i]),
                                                               dtype_info(dtype).digits - 1 - std::min(exponent, 1024));
        const bool keeps_sign = exact[i] != 0 || floor != 0 || std::signbit(got[i]) == std::signbit(exact[i]);
        ASSERT_TRUE(error <= allowed && keeps_sign)
            << target << " in " << to_text(dtype) << ": " << got[i] << " is " << error << " ulps from " << exact[i]
            << " at " << given[0][i] << ", " << given[1][i];
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, ElementFunction, testing::ValuesIn(kFunctions), [](const auto& each) {
  const std::string name = each.param.op;
  return name.substr(0, name.find('.'));
});

}  // namespace
}  // namespace weft::test::element_functions_test
