// A seeded whole program, forward and perhaps backward, and the oracle that judges a device's results for it.
#pragma once

#include <gtest/gtest.h>

#include "autodiff/gradient_case.h"
#include "devices/cpu/machine.h"
#include "passes/program_builder.h"

namespace weft::test {

class RandomProgram {
 public:
  explicit RandomProgram(uint64_t seed);

  // The outputs, the gradients and the inputs that were written. It works on copies of the inputs.
  std::vector<Tensor> run(const Device& device, const Threads* threads) const;

  // Whether these are the reference device's results, up to rounding. Where a fixed bound is missed, the reference runs
  // again on inputs that are off by a few last bits, to learn what rounding can do here: it may cross a ReLU's kink.
  testing::AssertionResult agrees(const std::vector<Tensor>& results);

  // What to plan it for: mostly so small that its tensors outgrow them.
  const cpu::CacheSizes& caches() const { return caches_; }
  std::string listing() const { return case_.listing(); }

 private:
  enum class Mode : uint8_t { Inference, Frozen, Joint, Split };

  void add_gradients(ProgramBuilder& builder, const std::vector<ProgramValue>& ends);
  void add_overwrites(ProgramBuilder& builder);
  std::vector<Tensor> run_on(const std::vector<RunValue>& inputs, const Device& device, const Threads* threads) const;
  std::vector<RunValue> disturbed_inputs(Rng& rng) const;

  uint64_t seed_;
  Mode mode_;
  cpu::CacheSizes caches_{};
  GraphCase case_;
  std::vector<InputRole> roles_;
  double epsilon_ = 0;
  size_t first_gradient_ = -1;  // among the results
  double largest_count_ = 1;    // of a value's elements
  GradientCase split_;
  std::vector<std::vector<Tensor>> references_;  // the first is undisturbed
};

}  // namespace weft::test
