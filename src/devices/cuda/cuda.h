#pragma once

#include <memory>
#include <vector>

#include "devices/cuda/cublas_api.h"
#include "devices/cuda/cudnn_api.h"
#include "devices/gpu/driver.h"

namespace weft::cuda {

// What a driver is made of. A library is loaded when a plan first wants it, and one that is null is not used.
struct Parts {
  const DriverApi& (*driver)() = installed_driver;
  const NvrtcApi& (*nvrtc)() = installed_nvrtc;
  const lt::Api& (*cublas)() = lt::installed;
  const dnn::Api& (*cudnn)() = dnn::installed;
  bool graphs = true;
};

// `names` is a value of WEFT_CUDA_WITHOUT.
Parts parts_without(std::string_view names);

// These raise Unsupported with the reason if there is no such GPU. Without `stream`, a driver makes its own.
std::unique_ptr<gpu::Driver> open_driver(int gpu, std::function<Handle()> stream, const Parts& parts);
std::unique_ptr<gpu::Driver> open_driver(int gpu, std::function<Handle()> stream);
// One for each GPU.
std::vector<std::unique_ptr<gpu::Driver>> open_drivers();

}  // namespace weft::cuda
