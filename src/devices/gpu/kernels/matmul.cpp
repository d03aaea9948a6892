#include "devices/gpu/kernels/product.h"
#include "devices/gpu/kernels/tile.h"

namespace weft::gpu {
namespace {

constexpr int64_t kLeastTiledElements = 32;

Product::Factor matrix_factor(const Operand& matrix, size_t line_axis, size_t depth_axis) {
  const std::vector<Axis>& axes = matrix.access.axes;
  return {
      lies_closer(axes[depth_axis], axes[line_axis]),
      [&, line_axis, depth_axis](Writer& w, const std::string& batch, const std::string& line, const std::string& k) {
        const Array elements = w.array(matrix);
        return elements.load(fill("$0 + $1 + $2", {w.offset(batch, matrix.access.joined(0, axes.size() - 2)),
                                                   w.offset(line, axes[line_axis]), w.offset(k, axes[depth_axis])}));
      }};
}

}  // namespace

void add_matmul(StepCode& step, const KernelCall& call, const std::optional<Loop>& epilogue) {
  const Operand& output = call.outputs[0];
  const int64_t rank = std::ssize(output.access.axes);
  const ResultShape shape = result_shape(call);
  Product product{.dtype = output.dtype,
                  .batch = shape.batch,
                  .rows = shape.rows,
                  .columns = shape.columns,
                  .depth = axis_size(call.inputs[0].access.axes.back()),
                  .left = matrix_factor(call.inputs[0], rank - 2, rank - 1),
                  .right = matrix_factor(call.inputs[1], rank - 1, rank - 2),
                  .shape = shape};
  if (shape.rows * shape.columns < kLeastTiledElements) product.direct = Product::Neighbours::Depth;
  product.place = [](Writer&, const std::string& batch, const std::string& row, const std::string& column) {
    return ResultPlace{batch, row, column};
  };
  add_product(
      step, product,
      epilogue ? *epilogue : storing_loop(output, shape, {identity_order(rank - 2), Dims{rank - 2}, Dims{rank - 1}}));
}

}  // namespace weft::gpu
