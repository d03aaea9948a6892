#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "devices/gpu/driver.h"
#include "devices/gpu/runtime/disk_cache.h"

namespace weft::gpu {

// Finds a kernel by its text: in memory, then on disk, and last by compiling it. Safe under threads.
class KernelCache {
 public:
  KernelCache(Driver& driver, DiskCache disk) : driver_(driver), disk_(std::move(disk)) {}

  std::shared_ptr<const Kernel> find_or_compile(const std::string& source);
  // Drops the kernels that no plan holds.
  void release_unused();

  int64_t compiled() const { return compiled_; }
  int64_t loaded() const { return loaded_; }

 private:
  std::unique_ptr<Kernel> build(const std::string& source);
  void drop_unused();

  Driver& driver_;
  std::mutex mutex_;
  DiskCache disk_;
  std::unordered_map<std::string, std::shared_ptr<const Kernel>> kernels_;
  size_t count_after_drop_ = 0;
  std::atomic<int64_t> compiled_{0};
  std::atomic<int64_t> loaded_{0};
};

}  // namespace weft::gpu
