// torch.Generator on a weft device. Its state is a seed and a count of the draws so far.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace weft::shim {

at::Generator new_generator(int device);
const at::Generator& default_generator(int device);

// The seed for one random op, from the generator that it was given or else the device's default one.
uint64_t draw_seed(const std::optional<at::Generator>& given, int device);

}  // namespace weft::shim
