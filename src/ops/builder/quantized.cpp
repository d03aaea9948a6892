#include "ops/builder/quantized.h"

#include "ops/builder/views.h"
#include "ops/call.h"
#include "ops/quantization.h"

namespace weft::ops {
namespace {

Val filled_up(Val matrix, int64_t row_multiple, int64_t column_multiple) {
  const Dims after{round_up(matrix.size(0), row_multiple) - matrix.size(0),
                   round_up(matrix.size(1), column_multiple) - matrix.size(1)};
  return after == Dims{0, 0} ? matrix : pad(matrix, {0, 0}, after, zeros(matrix, {}));
}

}  // namespace

Val quantized_product(Val x, const Panels& weight, int64_t columns, prim::Activations activations, Val row_count) {
  const auto& [codes, scales, offsets] = weight;
  check(codes.dtype() == DType::I8 || codes.dtype() == DType::U8, "got codes of ", codes.dtype(),
        ", expected int8 for 8 bits or uint8 for 4");
  check(columns >= 0 && columns <= INT64_MAX / 2, "got ", columns, " columns, expected a size");
  const int64_t panels = ceil_div(columns, kPanelColumns);
  const int64_t blocks = ceil_div(x.size(1), kBlockDepth);
  expect_sizes(codes, "codes", {panels, blocks * kBlockDepth / depth_of_quad(codes.dtype()), kPanelColumns, kQuad});
  const int64_t groups = expect_rank(expect_float(scales, "scales"), "scales", 3).size(1);
  expect_sizes(scales, "scales", {panels, groups, kPanelColumns});
  check(groups > 0 ? blocks % groups == 0 : blocks == 0, "got ", groups, " groups, expected a divisor of the ", blocks,
        " blocks of ", kBlockDepth, " in ", x);
  const auto narrow_enough = [](Val y) { return y.dtype() == DType::F64 ? cast(y, DType::F32) : y; };
  Vals inputs{x, codes, narrow_enough(scales)};
  if (offsets) inputs.push_back(narrow_enough(expect_sizes(offsets, "offsets", scales.sizes())));
  Primitive product = prim::QuantizedMatMul{activations};
  if (x.dtype() == DType::F64 && blocks > 0) {  // the kernels sum in float32
    inputs = {x, transpose(cast(dequantized(weight, columns, x.size(1)), DType::F64), 0, 1)};
    product = prim::MatMul{};
  }
  if (row_count) inputs.push_back(row_count);
  return emit_sum(product, inputs, {x.size(0), columns});
}

Val dequantized(const Panels& weight, int64_t columns, int64_t depth) {
  Val codes = cast(permute(weight.codes, {0, 2, 1, 3}), DType::F32);
  if (weight.codes.dtype() == DType::U8) {
    const Val high = floor(codes * (1.0 / 16));
    codes = concatenate({fma(high, -16, codes), high}, 3) - kNibbleZero;
  }
  const auto by_group = [](Val table) { return unsqueeze(cast(transpose(table, 1, 2), DType::F32), 3); };
  const int64_t padded_depth = codes.size(2) * codes.size(3);
  const int64_t groups = weight.scales.size(1);
  Val values = reshape(codes, {codes.size(0), kPanelColumns, groups, padded_depth / groups}) * by_group(weight.scales);
  if (weight.offsets) values = values + by_group(weight.offsets);
  return narrow(narrow(reshape(values, {codes.size(0) * kPanelColumns, padded_depth}), 0, 0, columns), 1, 0, depth);
}

Val codes_in_panels(Val codes) {
  const Val whole = filled_up(codes, kPanelColumns, kBlockDepth);
  return transpose(reshape(whole, {whole.size(0) / kPanelColumns, kPanelColumns, whole.size(1) / kQuad, kQuad}), 1, 2);
}

Val groups_in_panels(Val table) {
  const Val whole = filled_up(table, kPanelColumns, 1);
  return transpose(reshape(whole, {whole.size(0) / kPanelColumns, kPanelColumns, whole.size(1)}), 1, 2);
}

}  // namespace weft::ops
