#include "devices/cuda/cublas.h"

namespace weft::cuda::lt {
namespace {

// What NVIDIA advises for Hopper. A plan takes only what its algorithm needs.
constexpr uint64_t kMostWorkspaceBytes = uint64_t{32} << 20;
constexpr int kSuggestionsAskedFor = 4;

using Owned = std::unique_ptr<void, Status (*)(Handle)>;

int matrix_type(DType dtype) {
  if (dtype == DType::F16) return kFloat16;
  if (dtype == DType::BF16) return kBFloat16;
  return dtype == DType::F32 ? kFloat32 : kFloat64;
}

// Then nothing has been queued.
bool refuses(Status status) {
  return status == kNotSupported || status == kInvalidValue || status == kWrongArchitecture;
}

class Matmul final : public gpu::LibraryCall {
 public:
  // The order of the operands.
  enum Role : uint8_t { A, B, C, D, Bias, Workspace };

  Matmul(const Cublas& cublas, const Product& product)
      : cublas_(cublas),
        api_(cublas.api),
        is_float64_(product.compute_type == kCompute64),
        operation_(nullptr, api_.cublasLtMatmulDescDestroy) {
    Handle made = nullptr;
    accept(api_.cublasLtMatmulDescCreate(&made, product.compute_type, is_float64_ ? kFloat64 : kFloat32),
           "cublasLtMatmulDescCreate");
    operation_.reset(made);
    set<int32_t>(kTransposeA, product.a.transposed ? kTransposed : kAsItLies);
    set<int32_t>(kTransposeB, product.b.transposed ? kTransposed : kAsItLies);
    set<uint32_t>(kEpilogue, product.epilogue);
    // The choice of algorithm looks only at this pointer's alignment.
    if (product.bias.buffer != kNoBuffer) set(kBiasPointer, as_pointer(gpu::promised_alignment(product.bias)));
    const std::array matrices{&product.a, &product.b, product.c.operand.buffer != kNoBuffer ? &product.c : &product.d,
                              &product.d};
    for (const Matrix* matrix : matrices) add_layout(*matrix, product.batch);
    choose_algorithms(matrices);
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(workspace_bytes_); }

  bool run(std::span<const uint64_t> addresses) const override {
    static constexpr std::array<float, 2> kFloats{0, 1};
    static constexpr std::array<double, 2> kDoubles{0, 1};
    const auto number = [&](size_t n) { return is_float64_ ? static_cast<const void*>(&kDoubles[n]) : &kFloats[n]; };
    const auto at = [&](Role role) { return as_pointer(addresses[role]); };
    const bool adds = addresses[C] != 0;
    const Context::Current current(cublas_.context);
    const std::lock_guard lock(mutex_);
    if (addresses[Bias] != 0) set(kBiasPointer, at(Bias));
    for (; !algorithms_.empty(); algorithms_.erase(algorithms_.begin())) {
      const Status status = api_.cublasLtMatmul(cublas_.handle, operation_.get(), number(1), at(A), layouts_[A].get(),
                                                at(B), layouts_[B].get(), number(adds ? 1 : 0), at(adds ? C : D),
                                                layouts_[C].get(), at(D), layouts_[D].get(), &algorithms_.front(),
                                                at(Workspace), workspace_bytes_, cublas_.context.stream());
      if (!refuses(status)) {
        cublas_.expect(status, "cublasLtMatmul", ErrorKind::Value);
        return true;
      }
      if (cublas_.context.is_recording()) break;
    }
    return false;
  }

 private:
  void accept(Status status, const char* call) const { cublas_.expect(status, call, ErrorKind::Unsupported); }

  template <class T>
  void set(int attribute, T value) const {
    accept(api_.cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
           "cublasLtMatmulDescSetAttribute");
  }

  void add_layout(const Matrix& matrix, int64_t batch) {
    Handle made = nullptr;
    accept(api_.cublasLtMatrixLayoutCreate(&made, matrix_type(matrix.operand.dtype), matrix.rows, matrix.columns,
                                           matrix.leading),
           "cublasLtMatrixLayoutCreate");
    layouts_.emplace_back(made, api_.cublasLtMatrixLayoutDestroy);
    const auto set_layout = [&](int attribute, auto value) {
      accept(api_.cublasLtMatrixLayoutSetAttribute(made, attribute, &value, sizeof value),
             "cublasLtMatrixLayoutSetAttribute");
    };
    set_layout(kBatchCount, static_cast<int32_t>(batch));
    set_layout(kBatchStride, matrix.batch_stride);
  }

  void choose_algorithms(const std::array<const Matrix*, 4>& matrices) {
    Handle made = nullptr;
    accept(api_.cublasLtMatmulPreferenceCreate(&made), "cublasLtMatmulPreferenceCreate");
    const Owned preference(made, api_.cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](int attribute, auto value) {
      accept(api_.cublasLtMatmulPreferenceSetAttribute(made, attribute, &value, sizeof value),
             "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(kMostWorkspace, kMostWorkspaceBytes);
    // The other ways to split a sum round its parts to the result's type.
    prefer(kReductionSchemes, uint32_t{kReduceInComputeType});
    constexpr std::array kAlignments{kAlignmentOfA, kAlignmentOfB, kAlignmentOfC, kAlignmentOfD};
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Matrix& matrix = *matrices[i];
      const int64_t alignment =
          std::gcd(gpu::promised_alignment(matrix.operand), matrix.batch_stride * size_of(matrix.operand.dtype));
      prefer(kAlignments[i], static_cast<uint32_t>(alignment));
    }
    std::array<Suggestion, kSuggestionsAskedFor> suggestions{};
    int count = 0;
    accept(api_.cublasLtMatmulAlgoGetHeuristic(cublas_.handle, operation_.get(), layouts_[A].get(), layouts_[B].get(),
                                               layouts_[C].get(), layouts_[D].get(), made, kSuggestionsAskedFor,
                                               suggestions.data(), &count),
           "cublasLtMatmulAlgoGetHeuristic");
    for (const Suggestion& suggestion : std::span(suggestions).first(count)) {
      if (suggestion.status != 0) continue;
      if (algorithms_.empty()) workspace_bytes_ = suggestion.workspace_bytes;
      if (suggestion.workspace_bytes <= workspace_bytes_) algorithms_.push_back(suggestion.algorithm);
    }
    if (algorithms_.empty()) fail(ErrorKind::Unsupported, "cublasLtMatmulAlgoGetHeuristic gave no algorithm");
  }

  const Cublas& cublas_;
  const Api& api_;
  bool is_float64_;
  Owned operation_;
  std::vector<Owned> layouts_;
  size_t workspace_bytes_ = 0;
  mutable std::vector<Algorithm> algorithms_;  // best first, without those that have refused
  mutable std::mutex mutex_;                   // the bias's address is part of the operation
};

}  // namespace

Cublas::Cublas(const Context& gpu_context, const Api& functions) : context(gpu_context), api(functions) {
  const Context::Current current(context);
  expect(api.cublasLtCreate(&handle), "cublasLtCreate", ErrorKind::Unsupported);
}

void Cublas::expect(Status status, const char* call, ErrorKind kind) const {
  if (status == 0) return;
  fail(status == kAllocationFailed ? ErrorKind::Memory : kind, call, " gave ", api.cublasLtGetStatusName(status), " (",
       status, ")");
}

gpu::LibraryStep Cublas::prepare(Product product, Buffers& buffers) const {
  const Context::Current current(context);
  const auto call = std::make_shared<const Matmul>(*this, product);
  return {std::move(product.name),
          call,
          {product.a.operand, product.b.operand, product.c.operand, product.d.operand, product.bias,
           gpu::add_workspace(buffers, call->workspace_bytes())},
          std::move(product.after)};
}

}  // namespace weft::cuda::lt
