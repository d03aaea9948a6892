#include "allocators.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "devices/transfer.h"
#include "prepared_calls.h"
#include "session.h"

namespace weft::shim {
namespace {

c10::DataPtr allocate_on(int index, size_t bytes) {
  const Device& device = use_device(index);
  if (bytes == 0) return {nullptr, torch_device(index)};
  Storage storage = with_pytorch_errors([&] { return device.allocate(static_cast<int64_t>(bytes)); });
  void* const data = storage.get();
  return to_data_ptr(data, std::move(storage), index);
}

void copy_bytes_on(int index, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const Device& device = use_device(index);
  const Layout layout = Layout::contiguous({static_cast<int64_t>(bytes)});
  with_pytorch_errors([&] {
    transfer(device, {DType::U8, layout, to, {}}, device, {DType::U8, layout, const_cast<void*>(from), {}},
             engine_threads());
  });
}

class EngineAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device(), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes_on(current_device(), to, from, bytes);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { empty_all_caches(); }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex index) override { use_device(index).reset_peak_memory(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const MemoryUse use = use_device(index).memory_use();
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[kAll].current = use.in_use;
    stats.allocated_bytes[kAll].peak = use.peak;
    stats.active_bytes = stats.allocated_bytes;
    stats.reserved_bytes[kAll].current = use.reserved;
    stats.reserved_bytes[kAll].peak = std::max(use.reserved, use.peak);
    return stats;
  }
};

// From each block's first byte to its length.
std::map<uintptr_t, size_t>& pinned_blocks() {
  static auto* const blocks = new std::map<uintptr_t, size_t>;
  return *blocks;
}

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* const data = c10::alloc_cpu(bytes);
    if (data != nullptr) {
      const std::scoped_lock lock(table_mutex());
      pinned_blocks()[reinterpret_cast<uintptr_t>(data)] = bytes;
    }
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void release(void* data) {
    {
      const std::scoped_lock lock(table_mutex());
      pinned_blocks().erase(reinterpret_cast<uintptr_t>(data));
    }
    c10::free_cpu(data);
  }
};

}  // namespace

c10::Allocator& device_allocator() {
  static auto* const allocator = new EngineAllocator;
  return *allocator;
}

c10::DataPtr to_data_ptr(void* data, Storage owner, int device) {
  return {data, new Storage(std::move(owner)), [](void* held) { delete static_cast<Storage*>(held); },
          torch_device(device)};
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const int index = checked_index(storage.device().index());
  c10::DataPtr resized = allocate_on(index, bytes);
  if (storage.data() != nullptr) copy_bytes_on(index, resized.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

void empty_all_caches() {
  forget_prepared_calls();
  empty_cache();
  for (int index = 0; index < device_count(); ++index) {
    with_pytorch_errors([&] { use_device(index).release_free_memory(); });
  }
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

bool is_pinned(const void* address) {
  const auto place = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(table_mutex());
  const auto after = pinned_blocks().upper_bound(place);
  return after != pinned_blocks().begin() && place - std::prev(after)->first < std::prev(after)->second;
}

}  // namespace weft::shim
