// The emulator under NVIDIA's names, for WEFT_CUDA_LIBRARY. Each symbol resolves to its entry in a table.
#include "emulator/emulator.h"

namespace weft::emulator {

#define WEFT_EXPORT_FROM(table, name, ...)                                             \
  extern "C" std::add_pointer_t<__VA_ARGS__> resolve_##name() { return table().name; } \
  extern "C" [[gnu::ifunc("resolve_" #name)]] std::type_identity_t<__VA_ARGS__> name;

#define WEFT_EXPORT_DRIVER(...) WEFT_EXPORT_FROM(driver, __VA_ARGS__)
#define WEFT_EXPORT_NVRTC(...) WEFT_EXPORT_FROM(nvrtc, __VA_ARGS__)
#define WEFT_EXPORT_CUBLAS(...) WEFT_EXPORT_FROM(cublas, __VA_ARGS__)
#define WEFT_EXPORT_CUDNN(...) WEFT_EXPORT_FROM(cudnn, __VA_ARGS__)

namespace lt = cuda::lt;

WEFT_CUDA_FUNCTIONS(WEFT_EXPORT_DRIVER)
WEFT_NVRTC_FUNCTIONS(WEFT_EXPORT_NVRTC)
WEFT_CUBLAS_FUNCTIONS(WEFT_EXPORT_CUBLAS)
WEFT_CUDNN_FUNCTIONS(WEFT_EXPORT_CUDNN)

}  // namespace weft::emulator
