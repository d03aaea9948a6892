#include <algorithm>
#include <cmath>
#include <numbers>

#include "emulator/arithmetic.h"
#include "emulator/descriptor.h"

namespace weft::emulator {
namespace {

namespace lt = cuda::lt;

// Each needs all the alignment that it was promised, which it keeps in its first four words. Its number comes next.
constexpr int kAlgorithms = 2;

// A layout keeps its rows, columns and leading dimension under the header's numbers for them.
constexpr int kLayoutRows = 2;
constexpr int kLayoutColumns = 3;
constexpr int kLayoutLeading = 4;

Tensor turned(Tensor batch) {
  std::swap(batch.layout.sizes[1], batch.layout.sizes[2]);
  std::swap(batch.layout.strides[1], batch.layout.strides[2]);
  return batch;
}

Tensor matrices(const void* data, const Descriptor& layout, bool transposed, uint64_t alignment) {
  const std::map<int, DType> dtypes{
      {lt::kFloat16, DType::F16}, {lt::kBFloat16, DType::BF16}, {lt::kFloat32, DType::F32}, {lt::kFloat64, DType::F64}};
  Layout lies{
      {layout.one<int32_t>(lt::kBatchCount, 1), layout.one<int64_t>(kLayoutRows), layout.one<int64_t>(kLayoutColumns)},
      {layout.one<int64_t>(lt::kBatchStride), 1, layout.one<int64_t>(kLayoutLeading)}};
  require(lies.strides[2] >= lies.sizes[1] && lies.strides[0] >= 0, "a matrix has the strides ", lies.strides);
  const Tensor tensor = tensor_at(data, dtypes.at(layout.type), lies, static_cast<int64_t>(alignment));
  return transposed ? turned(tensor) : tensor;
}

// As the manual's table of types has them, among those that Weft knows.
bool has_types(const Descriptor& operation, const std::array<Handle, 4>& layouts) {
  const int type = at(layouts[0]).type;
  const int compute = operation.type;
  const bool suits = type == lt::kFloat64
                         ? compute == lt::kCompute64
                         : compute == lt::kCompute32 || (compute == lt::kComputeTf32 && type == lt::kFloat32);
  const int result = at(layouts[3]).type;
  const bool widens = result == lt::kFloat32 && (type == lt::kFloat16 || type == lt::kBFloat16);
  return suits && at(layouts[1]).type == type && at(layouts[2]).type == result && (result == type || widens);
}

// It makes the transpose, whose elements are in the order of D's memory.
template <class T>
void multiply(const Descriptor& operation, const std::array<Tensor, 4>& matrices, double alpha, double beta) {
  const auto& [a, b, c, d] = matrices;
  require(d.sizes() == Dims{a.sizes()[0], a.sizes()[1], b.sizes()[2]} &&
              b.sizes() == Dims{a.sizes()[0], a.sizes()[2], d.sizes()[2]} && c.sizes() == d.sizes(),
          "the sizes of a product do not match");
  const auto factor = [&](const Tensor& x) { return turned(operation.type == lt::kComputeTf32 ? as_tf32(x) : x); };
  std::vector<T> values = multiply_all<T>(factor(b), factor(a));
  const auto add = [&](const Tensor& term, double times) {
    const std::vector<T> terms = read_all<T>(turned(term));
    for (size_t i = 0; i < values.size(); ++i) values[i] += static_cast<T>(times) * terms[i];
  };
  for (T& value : values) value *= static_cast<T>(alpha);
  if (beta != 0) add(c, beta);
  const auto epilogue = static_cast<int>(operation.one<uint32_t>(lt::kEpilogue, lt::kPlain));
  if (epilogue == lt::kBias || epilogue == lt::kBiasRelu || epilogue == lt::kBiasGelu) {
    add(tensor_at(operation.one<Handle>(lt::kBiasPointer), d.dtype, {d.sizes(), {0, 1, 0}}, 1), 1);
  }
  for (T& x : values) {
    if (epilogue == lt::kRelu || epilogue == lt::kBiasRelu) x = std::max<T>(x, 0);
    if (epilogue == lt::kGelu || epilogue == lt::kBiasGelu) {
      x *= static_cast<T>(1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    }
  }
  write_all(turned(d), values);
  ++state().library_calls;
  state().last_compute_type = operation.type;
}

}  // namespace

const lt::Api& cublas() {
  static const lt::Api api{
      .cublasLtCreate = [](Handle*) { return 0; },
      .cublasLtGetStatusName = [](Status) { return "MOCK_STATUS"; },
      .cublasLtMatmulDescCreate = [](Handle* made, int compute, int) { return make_descriptor(made, compute); },
      .cublasLtMatmulDescSetAttribute = set_bytes,
      .cublasLtMatmulDescDestroy = destroy_descriptor,
      .cublasLtMatrixLayoutCreate =
          [](Handle* made, int type, uint64_t rows, uint64_t columns, int64_t leading) {
            make_descriptor(made, type);
            set_bytes(*made, kLayoutRows, &rows, sizeof rows);
            set_bytes(*made, kLayoutColumns, &columns, sizeof columns);
            return set_bytes(*made, kLayoutLeading, &leading, sizeof leading);
          },
      .cublasLtMatrixLayoutSetAttribute = set_bytes,
      .cublasLtMatrixLayoutDestroy = destroy_descriptor,
      .cublasLtMatmulPreferenceCreate = [](Handle* made) { return make_descriptor(made); },
      .cublasLtMatmulPreferenceSetAttribute = set_bytes,
      .cublasLtMatmulPreferenceDestroy = destroy_descriptor,
      .cublasLtMatmulAlgoGetHeuristic =
          [](Handle, Handle operation, Handle a, Handle b, Handle c, Handle d, Handle preference, int room,
             lt::Suggestion* best, int* count) {
            const bool is_plain = at(operation).one<uint32_t>(lt::kEpilogue) == lt::kPlain;
            if (!has_types(at(operation), {a, b, c, d}) || (state().refuses_epilogues && !is_plain)) {
              return Status{lt::kNotSupported};
            }
            const auto promised = [&](int which) { return at(preference).one<uint32_t>(which, 256); };
            *count = std::min(room, kAlgorithms);
            for (int i = 0; i < *count; ++i) {
              best[i] = {{{promised(lt::kAlignmentOfA), promised(lt::kAlignmentOfB), promised(lt::kAlignmentOfC),
                           promised(lt::kAlignmentOfD), static_cast<uint64_t>(i)}},
                         kWorkspaceBytes};
            }
            return 0;
          },
      .cublasLtMatmul =
          [](Handle, Handle described, const void* alpha, const void* a, Handle a_layout, const void* b,
             Handle b_layout, const void* beta, const void* c, Handle c_layout, void* d, Handle d_layout,
             const lt::Algorithm* algorithm, void* workspace, size_t workspace_bytes, Handle stream) {
            if (state().execution_status != 0) return state().execution_status;
            require(workspace_bytes >= kWorkspaceBytes && is_allocated(workspace, kWorkspaceBytes),
                    "the workspace is too small");
            const Descriptor& operation = at(described);
            const auto is_set = [&](int which) { return operation.one<int32_t>(which) == lt::kTransposed; };
            const std::array operands{matrices(a, at(a_layout), is_set(lt::kTransposeA), algorithm->data[0]),
                                      matrices(b, at(b_layout), is_set(lt::kTransposeB), algorithm->data[1]),
                                      matrices(c, at(c_layout), false, algorithm->data[2]),
                                      matrices(d, at(d_layout), false, algorithm->data[3])};
            const DType scale = operation.type == lt::kCompute64 ? DType::F64 : DType::F32;
            return queue(stream, [operation, operands, times = Scalar::load(alpha, scale).to_double(),
                                  plus = Scalar::load(beta, scale).to_double()] {
              (operands[0].dtype == DType::F64 ? multiply<double> : multiply<float>)(operation, operands, times, plus);
            });
          }};
  return api;
}

}  // namespace weft::emulator
