#include "prepared_calls.h"

#include <unordered_map>

#include "session.h"
#include "signature.h"

namespace weft::shim {
namespace {

// Two generations: a call that is found in the old one moves to the young one, and when that is full the old one goes.
class CallCache {
 public:
  using Call = std::shared_ptr<const PreparedCall>;

  Call find(std::string_view key) {
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    const auto found = old_.find(key);
    if (found == old_.end()) return nullptr;
    Call call = found->second;
    insert(key, call);
    return call;
  }

  void insert(std::string_view key, const Call& call) {
    const auto bytes = static_cast<int64_t>(kBytesPerEntry + 2 * key.size()) + (call->graph ? call->graph->bytes() : 0);
    if (young_bytes_ + bytes > kGenerationBytes) {
      old_ = std::exchange(young_, Table(0, young_.hash_function()));
      young_bytes_ = 0;
    }
    young_.emplace(key, call);
    young_bytes_ += bytes;
  }

  void clear(uint64_t hash_mask) {
    young_ = old_ = Table(0, Hash{hash_mask});
    young_bytes_ = 0;
  }
  void clear() { clear(young_.hash_function().mask); }

 private:
  static constexpr int64_t kGenerationBytes = int64_t{4} << 20;
  static constexpr size_t kBytesPerEntry = 768;

  struct Hash {
    using is_transparent = void;
    uint64_t mask;

    size_t operator()(std::string_view key) const { return std::hash<std::string_view>{}(key)&mask; }
  };
  using Table = std::unordered_map<std::string, Call, Hash, std::equal_to<>>;

  Table young_{0, Hash{UINT64_MAX}};
  Table old_{0, Hash{UINT64_MAX}};
  int64_t young_bytes_ = 0;
};

CallCache& call_cache() {
  static auto* const cache = new CallCache;
  return *cache;
}

}  // namespace

std::shared_ptr<const PreparedCall> prepare(Signature& signature) {
  const std::string_view key(reinterpret_cast<const char*>(signature.words().data()), signature.words().size_bytes());
  std::unique_lock lock(table_mutex());
  if (CallCache::Call call = call_cache().find(key)) return call;
  lock.unlock();
  auto call = std::make_shared<const PreparedCall>(make_call(signature.form(), signature.words(), signature.inputs()));
  lock.lock();
  call_cache().insert(key, call);
  return call;
}

void forget_prepared_calls() {
  const std::scoped_lock lock(table_mutex());
  call_cache().clear();
}

void collide_signature_hashes(bool collide) {
  const std::scoped_lock lock(table_mutex());
  call_cache().clear(collide ? 0 : UINT64_MAX);
}

}  // namespace weft::shim
