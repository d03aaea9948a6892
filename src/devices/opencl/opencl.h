#pragma once

#include <memory>
#include <vector>

#include "devices/gpu/driver.h"

namespace weft::opencl {

// GPUs come first. If there are none to give, it raises Unsupported with the reason.
std::vector<std::unique_ptr<gpu::Driver>> open_drivers();

}  // namespace weft::opencl
