// Holds a device to the reference device, whether or not the host can reach its memory.
#pragma once

#include "support/graph_case.h"

namespace weft::test {

// A copy on the device with the same layout, and with the bytes that lie between its elements.
Tensor copy_to(const Device& device, const Tensor& tensor);
Tensor copy_from(const Device& device, const Tensor& tensor);

// Runs the case as if the device worked in the host's memory: inputs that it overwrites are copied back.
std::vector<RunValue> run_from_host(const Device& device, const GraphCase& call, const RunOptions& options = {});

// An error at run time must be raised by every device. False if there were no values to compare.
bool expect_like_reference(const std::vector<const Device*>& devices, const GraphCase& call,
                           const RunOptions& options = {});

}  // namespace weft::test
