// How a maker's libraries take steps over from the generator.
#pragma once

#include <memory>
#include <numeric>

#include "devices/tf32.h"
#include "passes/step.h"

namespace weft::gpu {

// Safe under threads.
class LibraryCall {
 public:
  virtual ~LibraryCall() = default;

  // Queues the work. There is an address for each operand, and 0 for one in no buffer. An engine that refuses is
  // dropped for the next. False, with nothing queued, if none is left, or if one refuses to be recorded.
  [[nodiscard]] virtual bool run(std::span<const uint64_t> addresses) const = 0;
};

// In bytes. A run in which an operand turns out to have less takes the generated kernels.
inline int64_t promised_alignment(const Operand& operand) {
  return std::gcd(int64_t{16}, operand.access.offset * size_of(operand.dtype));
}

// In no buffer if there are no bytes.
inline Operand add_workspace(Buffers& buffers, int64_t bytes) {
  return bytes > 0 ? buffers.add_temporary(-1, DType::U8, Layout::contiguous({bytes}), false) : Operand{};
}

// A kernel's output in the compute type, and the short floats that later steps now read in its place.
struct Narrowing {
  Operand wide;
  Operand narrow;
};

struct LibraryStep {
  std::string name;
  std::shared_ptr<const LibraryCall> call;
  std::vector<Operand> operands;  // with one positive or zero stride to an axis
  std::optional<Loop> after{};
  std::vector<Narrowing> narrowings{};
};

struct Offer {
  const KernelCall& call;
  const Step& step;
  std::span<Step> later;  // a taker may rewrite their loops, and leaves no stores in those that it does itself
  Buffers& buffers;
  Tf32 tf32;
};

// Safe under threads.
class Libraries {
 public:
  virtual ~Libraries() = default;

  // May rewrite steps and add loops before any is offered. It leaves no stores in the loops that are then not needed.
  virtual void adapt(std::vector<Step>& steps, Buffers& buffers) const = 0;
  // Nothing for a step that no library is meant for. Raises Unsupported, with the reason, if its library refuses.
  virtual std::optional<LibraryStep> take(const Offer& offer) const = 0;
};

}  // namespace weft::gpu
