// Loads NVIDIA's libraries.
#include <algorithm>
#include <vector>

#include "core/platform.h"
#include "devices/cuda/cublas_api.h"
#include "devices/cuda/cudnn_api.h"
#include "runtime/settings.h"

namespace weft::cuda {
namespace {

// Importing PyTorch loads the libraries of its wheels, which are on no search path but are then found by name. A
// version that is loaded goes before a newer one that is only installed.
platform::Library open_library(std::vector<const char*> names) {
  const std::string stand_in(setting("WEFT_CUDA_LIBRARY"));
  if (!stand_in.empty()) names = {stand_in.c_str()};
  std::stable_partition(names.begin(), names.end(), platform::Library::is_loaded);
  return platform::Library(names);
}

}  // namespace

#define WEFT_BIND(name, ...) library.bind(functions.name, #name);
#define WEFT_LOADER(FUNCTIONS, ...)                                \
  [](auto functions) {                                             \
    const platform::Library library = open_library({__VA_ARGS__}); \
    FUNCTIONS(WEFT_BIND)                                           \
    return functions;                                              \
  }

const DriverApi& installed_driver() {
  static const auto api = WEFT_LOADER(WEFT_CUDA_FUNCTIONS, "libcuda.so.1")(DriverApi{});
  return api;
}

const NvrtcApi& installed_nvrtc() {
  static const auto api =
      WEFT_LOADER(WEFT_NVRTC_FUNCTIONS, "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so")(NvrtcApi{});
  return api;
}

const lt::Api& lt::installed() {
  static const auto api = WEFT_LOADER(WEFT_CUBLAS_FUNCTIONS, "libcublasLt.so.13", "libcublasLt.so.12")(Api{});
  return api;
}

const dnn::Api& dnn::installed() {
  static const auto api = WEFT_LOADER(WEFT_CUDNN_FUNCTIONS, "libcudnn.so.9")(Api{});
  return api;
}

#undef WEFT_LOADER
#undef WEFT_BIND

}  // namespace weft::cuda
