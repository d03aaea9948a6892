// What the GPU device asks of OpenCL or CUDA.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "devices/gpu/codegen/target.h"

namespace weft::gpu {

// A driver's handle to some of its memory. Never 0.
using Block = uint64_t;

// May be destroyed while launches of it are queued.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // What Driver::load takes, or nothing if the driver will not say.
  virtual std::string binary() const = 0;
};

// Work that can be queued again and again. One thread uses it at a time. It may be destroyed while it is queued.
class CapturedWork {
 public:
  virtual ~CapturedWork() = default;

  // False if it cannot be queued just now.
  virtual bool replay() = 0;
};

class Libraries;

struct DriverInfo {
  std::string kind;  // as WEFT_DEVICES spells it
  std::string description;
  std::string identity;  // of the device, the compiler and its options: all but the source that a binary depends on
  Target target;
  int64_t largest_block = 0;
  int64_t memory_bytes = 0;
  bool can_record = false;
};

// One device and one queue, whose work runs in order. Safe under threads. Running out of memory is a Memory error.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const DriverInfo& info() const = 0;

  virtual std::unique_ptr<Kernel> compile(const std::string& source) = 0;
  // Null if the binary is refused.
  virtual std::unique_ptr<Kernel> load(const std::string& binary) = 0;
  // In a group of this kernel, which its registers may hold below the device's limit.
  virtual int64_t most_threads(const Kernel& /*kernel*/) const { return info().target.most_threads; }
  // The kernel's parameters are the blocks, and then one structure that holds `arguments`.
  virtual void launch(const Kernel& kernel, int64_t groups, int64_t group_size, std::span<const Block> blocks,
                      std::span<const int64_t> arguments) = 0;

  virtual Block allocate(int64_t bytes) = 0;
  // Queued work may still use the block.
  virtual void release(Block block) = 0;
  // Returns once `from` may be reused.
  virtual void write(Block to, int64_t offset, const void* from, int64_t bytes) = 0;
  // These two wait for the queue.
  virtual void read(void* to, Block from, int64_t offset, int64_t bytes) = 0;
  virtual void wait() = 0;

  // The rest is for drivers whose blocks are addresses.

  // Memory that the host can read while kernels write it, at the same address. It is never freed.
  virtual void* allocate_shared(int64_t /*bytes*/) { return nullptr; }
  virtual const Libraries* libraries() const { return nullptr; }
  // Keeps the launches and library calls that `work` makes on this thread, and queues none. Null if that fails.
  virtual std::unique_ptr<CapturedWork> record(const std::function<void()>& /*work*/) { return nullptr; }
};

}  // namespace weft::gpu
