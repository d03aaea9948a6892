// The Mersenne twister of PyTorch's CPU generator, a vector at a time.
#pragma once

#include <cstdint>
#include <span>

namespace weft::python {

// Draws what Tensor.bernoulli_(p) draws, and advances `state`, which is what Generator.get_state() gives. False, with
// nothing changed, if that does not look as expected.
bool draw_bernoulli(std::span<uint8_t> state, double p, std::span<uint8_t> mask);

}  // namespace weft::python
