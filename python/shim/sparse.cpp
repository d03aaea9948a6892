// Sparse tensors lie on the device as dense indices and values. Whatever computes with them falls back.
#include "fallback.h"
#include "registration.h"

namespace weft::shim {
namespace {

// For the CPU's kernels that only make, take apart or copy such a tensor, which they do by calling other ops.
template <c10::DispatchKey kCpuKey>
void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.callBoxedForDispatchKey(kCpuKey, *stack);
}

void fall_back_for_sparse(const c10::OperatorHandle& op, c10::Stack* stack) {
  fall_back(op, *stack, "a tensor is sparse");
}

template <c10::DispatchKey kCpuKey>
void register_layout(c10::DispatchKey key, std::initializer_list<const char*> structural) {
  using torch::CppFunction;
  kernel_library("_", key).fallback(CppFunction::makeFromBoxedFunction<&fall_back_for_sparse>());
  torch::Library& aten = kernel_library("aten", key);
  for (const auto& names : {structural,
                            {"empty.memory_format", "empty_like", "clone", "copy_", "values", "_nnz", "sparse_dim",
                             "dense_dim", "resize_as_sparse_", "zero_"}}) {
    for (const char* name : names) aten.impl(name, CppFunction::makeFromBoxedFunction<&run_cpu_kernel<kCpuKey>>());
  }
  // Otherwise a composite that is meant for dense tensors would take these.
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(kCpuKey) || op->hasKernelForDispatchKey(key)) continue;
    if (name.getNamespace() != "aten") continue;
    const bool is_view = !op->schema().returns().empty() && is_view_result(op->schema().returns()[0]);
    aten.impl(c10::toString(name).c_str(), is_view ? CppFunction::makeFromBoxedFunction<&run_cpu_kernel<kCpuKey>>()
                                                   : CppFunction::makeFromBoxedFunction<&fall_back_for_sparse>());
  }
}

}  // namespace

void register_sparse() {
  using Key = c10::DispatchKey;
  register_layout<Key::SparseCPU>(
      Key::SparsePrivateUse1,
      {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_dimI", "_dimV", "is_coalesced",
       "_coalesced_", "copy_sparse_to_sparse_", "sparse_resize_", "sparse_resize_and_clear_"});
  register_layout<Key::SparseCsrCPU>(Key::SparseCsrPrivateUse1, {"resize_"});
}

}  // namespace weft::shim
