// Ops that make, fill and convert tensors. The default dtype is float32.
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// For zeros, ones and empty. Memory that PyTorch leaves as it finds it is zero here.
Val plain(const Call& c) {
  const TensorType type = c.requested_type();
  return full(c.program(), type.sizes, c.has("ones") ? 1 : 0, type.dtype);
}

Val filled(Val value, const TensorType& type) {
  const auto& [dtype, sizes] = type;
  // PyTorch lets a single element of a short float overflow.
  const int64_t fewest_checked = dtype == wide_type(dtype) ? 1 : 2;
  return expand(element_count(sizes) >= fewest_checked ? fill_value(value, dtype) : cast(value, dtype), sizes);
}

int64_t range_length(Scalar start, Scalar end, Scalar step) {
  const double span = end.to_double() - start.to_double();
  check(std::isfinite(span) && ((step.to_double() > 0 && span >= 0) || (step.to_double() < 0 && span <= 0)), "got ",
        start, " to ", end, " in steps of ", step,
        ", expected finite bounds and a step that leads from one to the other");
  if (start.dtype() == DType::F64 || end.dtype() == DType::F64 || step.dtype() == DType::F64) {
    const double length = std::ceil(span / step.to_double());
    if (length >= 0x1p63) fail(ErrorKind::Memory, "a length of ", length, " overflows a 64-bit size");
    return static_cast<int64_t>(length);
  }
  const int64_t distance = checked_add(end.to_int(), checked_mul(start.to_int(), -1));
  return distance == 0 ? 0 : checked_add((distance - (distance > 0 ? 1 : -1)) / step.to_int(), 1);
}

Val arange(const Call& c) {
  const Scalar start = c.has("start") ? c.scalar("start") : 0;
  const Scalar end = c.scalar("end");
  const Scalar step = c.has("step") ? c.scalar("step") : 1;
  const bool is_real = promote(promote(start.dtype(), end.dtype()), step.dtype()) == DType::F64;
  const DType dtype = c.dtype(is_real ? DType::F32 : DType::I64);
  check(dtype != DType::Bool, "got dtype bool, expected integers or floats");
  const DType exact = is_float(dtype) ? DType::F64 : DType::I64;
  const auto constant = [&](Scalar value) { return full(c.program(), {}, value, exact); };
  return cast(iota(c.program(), range_length(start, end, step), exact) * constant(step) + constant(start), dtype);
}

// In float64, between bounds that are rounded for `dtype`.
Val evenly_spaced(const Call& c, DType dtype) {
  const int64_t steps = c.integer("steps");
  check(steps >= 0, "got ", steps, " steps, expected a number that is not negative");
  const auto bound = [&](Name name) { return cast(cast(c.number(name), wide_type(dtype)), DType::F64); };
  if (steps == 1) return expand(bound("start"), {1});
  const Val step = (bound("end") - bound("start")) / (steps - 1);
  const Val position = iota(c.program(), steps, DType::F64);
  // Each half is counted from its own end, so that both ends are exact.
  return where(position < steps / 2, bound("start") + step * position, bound("end") - step * (steps - 1 - position));
}

Val linspace(const Call& c) {
  const DType dtype = c.dtype(DType::F32);
  return cast(evenly_spaced(c, dtype), dtype);
}

Val logspace(const Call& c) {
  const DType dtype = c.dtype(DType::F32);
  return cast(apply("pow", {c.number("base"), evenly_spaced(c, c.integer("steps") == 1 ? DType::F64 : dtype)}), dtype);
}

Val eye(const Call& c) {
  const int64_t rows = c.integer("n");
  const int64_t columns = c.has("m") ? c.integer("m") : rows;
  const DType dtype = c.dtype(DType::F32);
  const DType positions = position_type(std::max(rows, columns));
  return cast(eq(unsqueeze(iota(c.program(), rows, positions), 1), iota(c.program(), columns, positions)), dtype);
}

}  // namespace

void add_factories(Registry& table) {
  table.add("zeros ones[ones](size, dtype)", TakesComplex, plain);
  table.add("zeros_like ones_like[ones](self, dtype) new_zeros new_ones[ones](self, size, dtype)",
            {ReadsOnlyType, TakesComplex}, plain);
  table.add("zero(self)", {TakesComplex, Preserved, Idempotent}, plain);
  table.add(
      "empty.memory_format(size, dtype) empty_strided(size, stride, dtype) empty_permuted(size, physical_layout, "
      "dtype)",
      {TakesComplex, Uninitialised, LeftToPyTorch}, plain);
  table.add("empty_like(self, dtype) new_empty(self, size, dtype) new_empty_strided(self, size, stride, dtype)",
            {TakesComplex, Uninitialised, ReadsOnlyType}, plain);
  table.add("full(size, fill_value, dtype)", TakesComplex, [](const Call& c) {
    return filled(c.number("fill_value"), c.requested_type(result_type({c.number("fill_value")})));
  });
  const auto fill = [](const Call& c) { return filled(c.number("fill_value"), c.requested_type()); };
  table.add("full_like(self, fill_value, dtype) new_full(self, size, fill_value, dtype)", {ReadsOnlyType, TakesComplex},
            fill);
  table.add("fill.Scalar fill.Tensor(self, fill_value)", {TakesComplex, Preserved, Idempotent}, fill);
  table.add("scalar_tensor(s, dtype)", TakesComplex, [](const Call& c) {
    return filled(c.number("s"), {c.dtype(DType::F32), {}});
  });
  table.add("arange(end, dtype) arange.start(start, end, dtype) arange.start_step(start, end, step, dtype)", arange);
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor(start, end, steps, dtype)",
            linspace);
  table.add(
      "logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor(start, end, steps, base, dtype)",
      logspace);
  table.add("eye(n, dtype) eye.m(n, m, dtype)", TakesComplex, eye);
  table.add("_to_copy(self, dtype)", TakesComplex,
            [](const Call& c) { return cast(c.operand("self"), c.dtype(result_type({c.operand("self")}))); });
  table.add("copy(self, src)", {TakesComplex, LeftToPyTorch},
            [](const Call& c) { return expand(cast(c.operand("src"), c.self().dtype()), c.self().sizes()); });
}

}  // namespace weft::ops
