// The device behind every GPU driver.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "devices/gpu/runtime/kernel_cache.h"
#include "devices/gpu/runtime/memory_pool.h"
#include "devices/gpu/runtime/replays.h"
#include "devices/tf32.h"
#include "runtime/device.h"

namespace weft {
struct Frame;
}

namespace weft::gpu {

struct FaultRecord;
struct Launch;
struct LibraryRoute;

class GpuDevice final : public Device {
 public:
  using Lender = std::function<Storage(int64_t bytes)>;

  // With a lender, it keeps no memory of its own, and its tensors' addresses are the driver's.
  GpuDevice(std::unique_ptr<Driver> driver, DiskCache disk, Lender lender = {});

  std::string name() const override { return driver_->info().kind; }
  std::string description() const override { return driver_->info().description; }

  Lowering lower(Problem& problem, int threads) const override;
  // See weft::with_tf32.
  const Device& with_tf32(Tf32 tf32) const;

  bool is_host() const override { return false; }
  Storage allocate(int64_t bytes) const override;
  void upload(void* to, const void* from, int64_t bytes) const override;
  void download(void* to, const void* from, int64_t bytes) const override;
  void synchronize() const override;
  // For a queue that others wait for. It waits only if a kernel has already reported an error.
  void raise_reported_fault() const;

  MemoryUse memory_use() const override { return pool_.use(); }
  void reset_peak_memory() const override { pool_.reset_peak(); }
  void release_free_memory() const override;

  // Since the device was made.
  struct Counts {
    int64_t launches;
    int64_t waits;
    int64_t kernels_compiled;
    int64_t kernels_loaded;  // from the disk
    int64_t replays;
  };
  Counts counts() const { return {launches_, waits_, kernels_.compiled(), kernels_.loaded(), replay_counts_.replays}; }

 private:
  class WithTf32;
  struct Kernels;
  struct Work;
  using Works = std::vector<std::shared_ptr<const Work>>;

  Lowering lower_for(Problem& problem, Target target, Tf32 tf32) const;
  int64_t compile(Kernels& kernels) const;
  void group_for_replay(const Problem& problem, const Works& works, Lowering& lowering) const;
  void run(const Work& work, const Frame& frame) const;
  bool run_as_planned(const Work& work, const Frame& frame) const;
  void run_without_library(const Work& work, const Frame& frame) const;
  std::optional<std::vector<uint64_t>> aligned_addresses(const LibraryRoute& route, const Frame& frame) const;
  MemoryPool::Location locate(const void* address) const;
  void launch(const Kernels& kernels, int64_t origin, const Frame& frame) const;
  void refuse_forked_child() const;
  void launch(const Launch& launch, const Kernel& kernel, int64_t origin, const Frame& frame) const;
  template <class Action>
  void with_retry(const Action& action) const;
  int64_t number_origin(const std::string& origin) const;
  bool has_shared_fault() const;
  void clear_fault() const;
  void raise_fault() const;

  std::unique_ptr<Driver> driver_;
  mutable MemoryPool pool_;
  Lender lender_;
  mutable KernelCache kernels_;
  std::vector<std::unique_ptr<const Device>> with_tf32_;
  mutable ReplayCounts replay_counts_;

  int64_t forks_when_made_;
  FaultRecord* shared_fault_;  // null unless the host can read the record in place
  Block fault_record_;
  mutable std::atomic<bool> may_have_fault_{false};
  mutable std::mutex fault_mutex_;
  mutable std::mutex origins_mutex_;
  mutable std::vector<std::string> origins_;  // the ops that fault codes name

  mutable std::atomic<int64_t> launches_{0};
  mutable std::atomic<int64_t> waits_{0};
};

}  // namespace weft::gpu
