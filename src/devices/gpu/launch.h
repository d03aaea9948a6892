// One generated kernel, and how to call it.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "devices/gpu/codegen/host_values.h"

namespace weft::gpu {

// What a kernel can find wrong. The first to happen is kept for the next wait.
enum class Fault : uint8_t {
  AxisIndex = 1,
  PlaneIndex,
  Element,  // the index is -1 for a divisor of 0, and otherwise one more than the rule that was broken
};
inline constexpr int kFaultBits = 2;

struct FaultRecord {
  int32_t code = 0;  // the Fault, and above it the number of the op
  int32_t unused = 0;
  int64_t index = 0;
  int64_t bound = 0;
};

// The arguments that differ from run to run.
namespace word {

// Where an operand starts in its block, in bytes.
struct Start {
  size_t parameter;
  int64_t offset;  // from the buffer's address, as are the bounds of the bytes that the kernel may touch
  int64_t low;
  int64_t high;
};

struct Number {
  HostValue value;
  DType compute;
};

struct RandomKey {
  int64_t stream;
};

// The op's number, for faults.
struct Origin {};

}  // namespace word

using Word = std::variant<word::Start, word::Number, word::RandomKey, word::Origin>;

struct Draft;

struct Launch {
  std::string source;
  int64_t groups = 0;
  int64_t group_size = 0;
  std::vector<BufferId> parameters;
  bool reports_faults = false;  // the FaultRecord is then one more parameter
  std::vector<Word> words;
  std::vector<int64_t> arguments;      // room for the words, and then all that is fixed
  std::shared_ptr<const Draft> draft;  // while it may still join a batch
};

}  // namespace weft::gpu
