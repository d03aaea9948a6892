// Compiled kernels, kept between processes. It never raises: whatever goes wrong is a miss.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace weft::gpu {

// For one thread at a time, but any number of processes may share a folder.
class DiskCache {
 public:
  // Keeps nothing.
  DiskCache() = default;
  DiskCache(std::string folder, int64_t capacity) : folder_(std::move(folder)), capacity_(capacity) {}
  // In the user's cache folder, within WEFT_KERNEL_CACHE_MB.
  static DiskCache from_settings();

  bool is_enabled() const { return capacity_ > 0; }
  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& value);

 private:
  std::string path_of(const std::string& key) const;
  void trim() const;

  std::string folder_;
  int64_t capacity_ = 0;
  int64_t room_before_trim_ = 0;
};

}  // namespace weft::gpu
