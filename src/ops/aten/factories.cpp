// Ops that make, fill and convert tensors. The default dtype is float32.
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// For zeros, ones and empty. Memory that PyTorch leaves as it finds it is zero here.
Val plain(const Call& c, const Dims& sizes, DType dtype) {
  return full(c.program(), sizes, c.name_has("ones") ? 1 : 0, dtype);
}

Val filled(const Dims& sizes, Val value, DType dtype) {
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

Val arange(const Call& c, Scalar start, Scalar end, Scalar step, size_t dtype_at) {
  const bool is_real = promote(promote(start.dtype(), end.dtype()), step.dtype()) == DType::F64;
  const DType dtype = c.dtype(dtype_at, is_real ? DType::F32 : DType::I64);
  check(dtype != DType::Bool, "got dtype bool, expected integers or floats");
  const DType exact = is_float(dtype) ? DType::F64 : DType::I64;
  const auto constant = [&](Scalar value) { return full(c.program(), {}, value, exact); };
  return cast(iota(c.program(), range_length(start, end, step), exact) * constant(step) + constant(start), dtype);
}

// In float64, between bounds that are rounded for `dtype`.
Val evenly_spaced(const Call& c, DType dtype) {
  const int64_t steps = c.integer(2);
  check(steps >= 0, "got ", steps, " steps, expected a number that is not negative");
  const auto bound = [&](size_t i) { return cast(cast(c.number(i), wide_type(dtype)), DType::F64); };
  if (steps == 1) return expand(bound(0), {1});
  const Val step = (bound(1) - bound(0)) / (steps - 1);
  const Val position = iota(c.program(), steps, DType::F64);
  // Each half is counted from its own end, so that both ends are exact.
  return where(position < steps / 2, bound(0) + step * position, bound(1) - step * (steps - 1 - position));
}

Val linspace(const Call& c) {
  const DType dtype = c.dtype(3, DType::F32);
  return cast(evenly_spaced(c, dtype), dtype);
}

Val logspace(const Call& c) {
  const DType dtype = c.dtype(4, DType::F32);
  return cast(apply("pow", {c.number(3), evenly_spaced(c, c.integer(2) == 1 ? DType::F64 : dtype)}), dtype);
}

Val eye(const Call& c, int64_t rows, int64_t columns, DType dtype) {
  const DType positions = position_type(std::max(rows, columns));
  return cast(eq(unsqueeze(iota(c.program(), rows, positions), 1), iota(c.program(), columns, positions)), dtype);
}

}  // namespace

void add_factories(Registry& table) {
  table.add("zeros ones empty.memory_format",
            [](const Call& c) { return plain(c, c.integers(0), c.dtype(1, DType::F32)); });
  table.add("empty_strided empty_permuted",
            [](const Call& c) { return plain(c, c.integers(0), c.dtype(2, DType::F32)); });
  table.add("zeros_like ones_like empty_like zero",
            [](const Call& c) { return plain(c, c.tensor(0).sizes(), c.dtype(1, c.tensor(0).dtype())); });
  table.add("new_zeros new_ones new_empty",
            [](const Call& c) { return plain(c, c.integers(1), c.dtype(2, c.tensor(0).dtype())); });
  table.add("new_empty_strided",
            [](const Call& c) { return plain(c, c.integers(1), c.dtype(3, c.tensor(0).dtype())); });

  table.add("full",
            [](const Call& c) { return filled(c.integers(0), c.number(1), c.dtype(2, result_type({c.number(1)}))); });
  table.add("full_like fill.Scalar fill.Tensor",
            [](const Call& c) { return filled(c.tensor(0).sizes(), c.number(1), c.dtype(2, c.tensor(0).dtype())); });
  table.add("new_full",
            [](const Call& c) { return filled(c.integers(1), c.number(2), c.dtype(3, c.tensor(0).dtype())); });
  table.add("scalar_tensor", [](const Call& c) { return filled({}, c.number(0), c.dtype(1, DType::F32)); });

  table.add("arange", [](const Call& c) { return arange(c, 0, c.scalar(0), 1, 1); });
  table.add("arange.start", [](const Call& c) { return arange(c, c.scalar(0), c.scalar(1), 1, 2); });
  table.add("arange.start_step", [](const Call& c) { return arange(c, c.scalar(0), c.scalar(1), c.scalar(2), 3); });
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor", linspace);
  table.add("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor", logspace);
  table.add("eye", [](const Call& c) { return eye(c, c.integer(0), c.integer(0), c.dtype(1, DType::F32)); });
  table.add("eye.m", [](const Call& c) { return eye(c, c.integer(0), c.integer(1), c.dtype(2, DType::F32)); });

  table.add(
      "_to_copy", [](const Call& c) { return cast(c.operand(0), c.dtype(1, result_type({c.operand(0)}))); },
      Takes::Complex);
  table.add(
      "copy", [](const Call& c) { return expand(cast(c.operand(1), c.tensor(0).dtype()), c.tensor(0).sizes()); },
      Takes::Complex);
}

}  // namespace weft::ops
