// Holds the CPU's tuned kernels to the reference kernels.
#pragma once

#include <string_view>
#include <vector>

#include "devices/cpu/kernel.h"
#include "support/random_tensor.h"

namespace weft::test {

struct KernelCase {
  Primitive primitive;
  std::vector<Tensor> inputs;
  // Only their dtypes and layouts count; see blank_tensor(). One whose `data` is null is not wanted.
  std::vector<Tensor> outputs;
  // The kernel's name() must contain this.
  std::string_view kernel_name;
  // How much more rounding error than a plain sum the algorithm is known to have.
  double error_growth = 1;
  // If not empty, the kernel sees each input reshaped to these sizes, through an access that need not be simple.
  std::vector<Dims> reshaped_inputs;
};

// Runs the case on every vector target that this machine has: with one thread and three, with the weight constant and
// not, and into a sink with and without a home. A tuned kernel must take it, match the reference within a bound derived
// from the inputs' magnitudes, write nothing but its outputs, and repeat bit for bit.
void expect_matches_reference(const KernelCase& test);

// On every target, the case must raise an Index error whose text contains `message`.
void expect_index_error(const KernelCase& test, std::string_view message);

// Its name, for one thread.
std::string chosen_kernel(const KernelCase& test, std::string_view target);

// Runs the case once and gives its outputs. Errors are passed on.
std::vector<Tensor> run_tuned_kernel(const KernelCase& test, std::string_view target, int threads = 1);

}  // namespace weft::test
