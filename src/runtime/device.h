// What a device gives the runtime and the front ends.
#pragma once

#include <string>

#include "core/tensor.h"

namespace weft {

struct Lowering;
struct Problem;

// Safe under threads, and never destroyed. Its work runs in the order in which it is given. The defaults are those of a
// device that works at once, in the host's memory.
class Device {
 public:
  virtual ~Device() = default;

  // Its kind, as WEFT_DEVICES spells it.
  virtual std::string name() const = 0;
  virtual std::string description() const = 0;

  // Whether ops should emit routines for it, where they have the choice.
  virtual bool prefers_routines() const { return false; }
  // May rewrite `problem`, whose values the buffers then name. The tasks also write the inputs that outputs overwrite.
  virtual Lowering lower(Problem& problem, int threads) const = 0;

  // Whether the host may read and write at this device's addresses. If not, it may still add offsets to them.
  virtual bool is_host() const { return true; }
  // The block may be let go while work that uses it is still queued.
  virtual Storage allocate(int64_t bytes) const;
  // Returns once `from` may be reused.
  virtual void upload(void* to, const void* from, int64_t bytes) const;
  // These two wait for the queued work, and raise the first error that it met.
  virtual void download(void* to, const void* from, int64_t bytes) const;
  virtual void synchronize() const {}

  virtual MemoryUse memory_use() const;
  virtual void reset_peak_memory() const;
  virtual void release_free_memory() const;

  // `layout` must be dense.
  Tensor empty(DType dtype, const Layout& layout) const;
};

}  // namespace weft
