#include "devices/gpu/runtime/kernel_cache.h"

namespace weft::gpu {
namespace {

constexpr size_t kKernelsBetweenDrops = 1024;

}  // namespace

std::shared_ptr<const Kernel> KernelCache::find_or_compile(const std::string& source) {
  const std::lock_guard lock(mutex_);
  if (const auto known = kernels_.find(source); known != kernels_.end()) return known->second;
  if (kernels_.size() >= count_after_drop_ + kKernelsBetweenDrops) drop_unused();
  return kernels_.emplace(source, build(source)).first->second;
}

std::unique_ptr<Kernel> KernelCache::build(const std::string& source) {
  const std::string key = driver_.info().identity + "\n" + source;
  if (const std::optional<std::string> binary = disk_.find(key)) {
    if (std::unique_ptr<Kernel> kernel = driver_.load(*binary)) {
      ++loaded_;
      return kernel;
    }
  }
  std::unique_ptr<Kernel> kernel = driver_.compile(source);
  ++compiled_;
  if (const std::string binary = disk_.is_enabled() ? kernel->binary() : ""; !binary.empty()) disk_.store(key, binary);
  return kernel;
}

void KernelCache::release_unused() {
  const std::lock_guard lock(mutex_);
  drop_unused();
}

void KernelCache::drop_unused() {
  std::erase_if(kernels_, [](const auto& entry) { return entry.second.use_count() == 1; });
  count_after_drop_ = kernels_.size();
}

}  // namespace weft::gpu
