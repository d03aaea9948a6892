// The memory that a plan names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "passes/problem.h"

namespace weft {

using BufferId = int;
inline constexpr BufferId kNoBuffer = -1;

enum class BufferRole : uint8_t { Input, Output, Temporary };

struct Buffer {
  BufferRole role = BufferRole::Temporary;
  int64_t bytes = 0;
  bool constant = false;
  // Together these say what a constant buffer holds, so that plans can share it.
  ValueId value = -1;
  std::string format;
  // The tensor in it, for profiles. A device's own packing has no sizes.
  DType dtype = DType::U8;
  Layout layout{};
};

// A tensor in a buffer, or in none if it is empty or not wanted.
struct Operand {
  BufferId buffer = kNoBuffer;
  DType dtype = DType::F32;
  Access access;
};

struct OutputBuffer {
  BufferId buffer = kNoBuffer;
  DType dtype = DType::F32;
  Layout layout;

  Operand operand() const { return {buffer, dtype, Access::of(layout)}; }
};

// A plan's buffers. Input i of the graph is buffer i.
class Buffers {
 public:
  explicit Buffers(const Problem& problem);

  BufferId add(Buffer buffer);
  Operand add_temporary(ValueId value, DType dtype, const Layout& layout, bool constant);
  void add_output(size_t index, DType dtype, const Layout& layout);
  void resize(BufferId id, int64_t bytes) { buffers_[id].bytes = bytes; }

  const Buffer& operator[](BufferId id) const { return buffers_[id]; }
  int count() const { return static_cast<int>(buffers_.size()); }
  const std::vector<OutputBuffer>& outputs() const { return outputs_; }

 private:
  std::vector<Buffer> buffers_;
  std::vector<OutputBuffer> outputs_;
};

Operand input_operand(const Problem& problem, int index);

// Both lists are free of repeats.
struct BufferUse {
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;

  void read(BufferId buffer);
  void write(BufferId buffer);
};

// A step writes buffer `to` over buffer `from`, which no later step reads.
struct Donation {
  BufferId from;
  BufferId to;
};

}  // namespace weft
