#include "devices/gpu/kernels/matmul.h"

#include "devices/gpu/kernels/thin_product.h"
#include "devices/gpu/kernels/tile.h"
#include "devices/gpu/kernels/wide_reader.h"

namespace weft::gpu {
namespace {

constexpr int64_t kLeastTiledElements = 32;
// A smaller right matrix is read in no time, and tiles need fewer distinct kernels.
constexpr int64_t kLeastThinElements = 512;
// That a thread of a thin product has in flight.
constexpr int64_t kVectorsInStep = 4;
// Their vectors make a cache line.
constexpr int64_t kThreadsInLine = 8;

std::string matrix_offset(Writer& w, const Operand& matrix, Name batch, Name row, Name column) {
  const std::vector<Axis>& axes = matrix.access.axes;
  return fill("$0 + $1 + $2", {w.offset(batch, matrix.access.joined(0, axes.size() - 2)), w.offset(row, axes.end()[-2]),
                               w.offset(column, axes.back())});
}

Product::Factor matrix_factor(const Operand& matrix, bool is_left) {
  const Axis& down = matrix.access.axes.end()[-2];
  const Axis& across = matrix.access.axes.back();
  return {is_left ? lies_closer(across, down) : lies_closer(down, across),
          [&matrix, is_left](Writer& w, Name batch, Name line, Name k) {
            const Array elements = w.array(matrix);
            return elements.load(matrix_offset(w, matrix, batch, is_left ? line : k, is_left ? k : line));
          }};
}

// Absent unless the right matrix lies in whole vectors, along its depth or along its columns.
std::optional<Product::Thin> thin_matrix_form(const StepCode& step, const Product::Factor& left, const Operand& right) {
  const size_t rank = right.access.axes.size();
  const bool along_depth = WideReader::fits(step, right, rank - 2);
  if (!along_depth && !WideReader::fits(step, right, rank - 1)) return std::nullopt;
  const int64_t width = WideReader::width(right.dtype);
  const int64_t columns = along_depth ? kVectorsInStep : width;
  const int64_t depth = along_depth ? width : kVectorsInStep;
  const auto load = [&right, along_depth](Writer& w) {
    WideReader(w, right).load("vectors", kVectorsInStep, [&](Name number) {
      return along_depth
                 ? matrix_offset(w, right, "batch", "k", w.let("I", "lesser(first_column + $0, columns - 1)", {number}))
                 : matrix_offset(w, right, "batch", w.let("I", "lesser(k + $0, depth - 1)", {number}), "first_column");
    });
  };
  const auto add_terms = [=, &right](Writer& w, Name row) {
    w.repeat("term", depth);
    const std::string k = w.let("I", "k + term");
    w.add(along_depth ? "{" : "if ($0 < depth) {", {k});
    const std::string factor = w.let("float", "$0", {left.element(w, "batch", row, k)});
    w.repeat("j", columns);
    w.add("sums[i][j] = fma($0, $1, sums[i][j]);\n}\n}\n}",
          {factor, along_depth ? WideReader::element(right.dtype, "vectors[j]", "term")
                               : WideReader::element(right.dtype, "vectors[term]", "j")});
  };
  return Product::Thin{columns, depth, along_depth ? 1 : kThreadsInLine, load, add_terms};
}

}  // namespace

Product product_of_left_matrix(const KernelCall& call) {
  const ResultShape shape = result_shape(call);
  return {.dtype = call.outputs[0].dtype,
          .batch = shape.batch,
          .rows = shape.rows,
          .columns = shape.columns,
          .depth = axis_size(call.inputs[0].access.axes.back()),
          .left = matrix_factor(call.inputs[0], true),
          .row_count = call.inputs.back().access.axes.empty() ? &call.inputs.back() : nullptr,
          .shape = shape,
          .place = [](Writer&, Name batch, Name row, Name column) {
            return ResultPlace{batch, row, column};
          }};
}

void add_matrix_product(StepCode& step, const KernelCall& call, const Product& product,
                        const std::optional<Loop>& epilogue) {
  const Operand& output = call.outputs[0];
  const int64_t rank = std::ssize(output.access.axes);
  add_product(step, product,
              epilogue
                  ? *epilogue
                  : storing_loop(output, product.shape, {identity_order(rank - 2), Dims{rank - 2}, Dims{rank - 1}}));
}

void add_matmul(StepCode& step, const KernelCall& call, const std::optional<Loop>& epilogue) {
  Product product = product_of_left_matrix(call);
  product.right = matrix_factor(call.inputs[1], false);
  if (product.rows * product.columns < kLeastTiledElements) {
    product.direct = Product::Neighbours::Depth;
  } else if (product.rows <= kMostThinRows && product.dtype == DType::F32 &&
             product.depth * product.columns >= kLeastThinElements) {
    product.thin = thin_matrix_form(step, product.left, call.inputs[1]);
  }
  add_matrix_product(step, call, product, epilogue);
}

}  // namespace weft::gpu
