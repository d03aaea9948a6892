#include "twister.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace weft::python {
namespace {

constexpr int kWords = 624;
constexpr int kShift = 397;
constexpr uint32_t kHighBits = (1U << 21) - 1;

// The start of PyTorch's stored state.
struct StoredState {
  uint64_t seed;
  int32_t left;  // one more than the words that can still be read
  int32_t is_seeded;
  uint64_t next;
  std::array<uint64_t, kWords> words;
};

using Quad = uint32_t __attribute__((vector_size(16)));

template <class T>
T read_as(const uint32_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
T tempered(T y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680;
  y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

// A draw's first word nearly always decides it. Gives how many of `count` draws it has made.
size_t fill_by_first_words(const uint32_t* words, int32_t high_bound, uint8_t* mask, size_t count) {
  using Signed = int32_t __attribute__((vector_size(16)));
  using Bytes = uint8_t __attribute__((vector_size(4)));
  size_t i = 0;
  for (; i + 4 <= count; i += 4, words += 8) {
    const Quad firsts = __builtin_shufflevector(read_as<Quad>(words), read_as<Quad>(words + 4), 0, 2, 4, 6);
    const Signed high = __builtin_convertvector(tempered(firsts) & kHighBits, Signed);
    const auto ties = std::bit_cast<std::array<uint64_t, 2>>(high == high_bound);
    if ((ties[0] | ties[1]) != 0) break;
    const Bytes drawn = __builtin_convertvector((high < high_bound) & 1, Bytes);
    std::memcpy(mask + i, &drawn, sizeof drawn);
  }
  return i;
}

class Twister {
 public:
  explicit Twister(const StoredState& stored) : next_(kWords + 1 - stored.left) {
    std::ranges::copy(stored.words, words_.begin());
  }

  void store(StoredState& stored) const {
    std::copy_n(words_.begin(), kWords, stored.words.begin());
    stored.next = next_;
    stored.left = kWords + 1 - next_;
  }

  // A draw is two words, of whose bits the last 53 count. It is true if they are less than `bound`.
  void fill(uint64_t bound, std::span<uint8_t> mask) {
    for (size_t i = 0; i < mask.size();) {
      const auto count = std::min<size_t>((kWords - next_) / 2, mask.size() - i);
      const size_t decided = fill_by_first_words(&words_[next_], static_cast<int32_t>(bound >> 32), &mask[i], count);
      i += decided;
      next_ += static_cast<int>(2 * decided);
      if (i == mask.size()) break;
      const uint64_t high = next_word() & kHighBits;
      mask[i++] = (high << 32 | next_word()) < bound ? 1 : 0;
    }
  }

 private:
  uint32_t next_word() {
    if (next_ == kWords) twist();
    return tempered(words_[next_++]);
  }

  // New words are also written after the old ones, so that no index wraps.
  void twist() {
    for (int i = 0; i < kWords; i += 4) {
      const Quad y = (read_as<Quad>(&words_[i]) & 0x80000000) | (read_as<Quad>(&words_[i + 1]) & 0x7fffffff);
      const Quad made = read_as<Quad>(&words_[i + kShift]) ^ y >> 1 ^ (-(y & 1) & 0x9908b0df);
      std::memcpy(&words_[i], &made, sizeof made);
      std::memcpy(&words_[kWords + i], &made, sizeof made);
    }
    next_ = 0;
  }

  std::array<uint32_t, size_t{2} * kWords> words_{};
  int next_;
};

}  // namespace

bool draw_bernoulli(std::span<uint8_t> state, double p, std::span<uint8_t> mask) {
  StoredState stored{};
  if (state.size() < sizeof stored || !(p >= 0 && p <= 1)) return false;
  std::memcpy(&stored, state.data(), sizeof stored);
  if (stored.left < 1 || stored.left > kWords || (stored.left > 1 && stored.next + stored.left != kWords + 1))
    return false;
  Twister twister(stored);
  twister.fill(static_cast<uint64_t>(std::ceil(std::ldexp(p, 53))), mask);
  twister.store(stored);
  std::memcpy(state.data(), &stored, sizeof stored);
  return true;
}

}  // namespace weft::python
