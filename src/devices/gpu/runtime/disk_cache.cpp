// A file holds a checksum of the rest, the key's length, the whole key, and the value. It is written under another name
// and then renamed, so a reader sees all of it or none, and the checksum catches what a crash or a full disk has torn.
#include "devices/gpu/runtime/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "graph/graph.h"
#include "runtime/settings.h"

namespace weft::gpu {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntrySuffix = ".kernel";
constexpr size_t kHexDigits = 16;

std::string hex_word(uint64_t word) {
  std::string digits(kHexDigits, '0');
  for (size_t i = kHexDigits; i-- > 0; word >>= 4) digits[i] = "0123456789abcdef"[word % 16];
  return digits;
}

std::string digest(std::string_view bytes) {
  uint64_t hash = bytes.size();
  for (const char byte : bytes) hash = mix_hash(hash, static_cast<unsigned char>(byte));
  return hex_word(hash);
}

std::string keyed(const std::string& key) { return hex_word(key.size()) + key; }

}  // namespace

DiskCache DiskCache::from_settings() {
  const int64_t capacity = megabytes_setting("WEFT_KERNEL_CACHE_MB", 256);
  fs::path base = setting("XDG_CACHE_HOME");
  if (!base.is_absolute()) base = fs::path(setting("HOME")) / ".cache";
  if (!base.is_absolute()) return {};
  return {base / "torch-weft" / "kernels", capacity};
}

std::string DiskCache::path_of(const std::string& key) const {
  return folder_ + "/" + digest(key) + std::string(kEntrySuffix);
}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (!is_enabled()) return std::nullopt;
  const std::string path = path_of(key);
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  if (error || bytes < kHexDigits || bytes > static_cast<uintmax_t>(capacity_)) return std::nullopt;
  std::string content(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), std::ssize(content))) return std::nullopt;
  const std::string_view entry = std::string_view(content).substr(kHexDigits);
  const std::string head = keyed(key);
  if (!entry.starts_with(head) || !content.starts_with(digest(entry))) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return std::string(entry.substr(head.size()));
}

void DiskCache::store(const std::string& key, const std::string& value) {
  const std::string entry = keyed(key) + value;
  const std::string content = digest(entry) + entry;
  if (std::ssize(content) > capacity_) return;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const std::string path = path_of(key);
  std::string draft = path + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const bool is_whole = write(file, content.data(), content.size()) == std::ssize(content);
  if (close(file) != 0 || !is_whole || std::rename(draft.c_str(), path.c_str()) != 0) fs::remove(draft, ignored);

  room_before_trim_ -= std::ssize(content);
  if (room_before_trim_ >= 0) return;
  room_before_trim_ = capacity_ / 8;
  trim();
}

// Removes the least recently used entries, and drafts left by a crash, until there is room to go on to the next trim.
void DiskCache::trim() const {
  struct Entry {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator(); file.increment(error)) {
    if (file->path().filename().string().find(kEntrySuffix) != kHexDigits) continue;
    std::error_code gone;
    const auto bytes = static_cast<int64_t>(file->file_size(gone));
    if (!gone) entries.push_back({file->last_write_time(gone), bytes, file->path()});
  }
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return a.used > b.used; });
  int64_t room = capacity_ - room_before_trim_;
  for (const Entry& entry : entries) {
    room -= entry.bytes;
    if (room < 0) fs::remove(entry.path, error);
  }
}

}  // namespace weft::gpu
