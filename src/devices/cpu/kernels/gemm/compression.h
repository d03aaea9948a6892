// Panels of bfloat16 in 12 bits, with no loss. Decoding waits for memory, so fewer bytes make it quicker.
//
// A weight's low byte is kept. Its high byte, the sign and seven bits of exponent, is nearly always one of the 16 next
// to the panel's largest, and becomes a nibble. The header lists the few others. A panel with too many of those keeps
// whole high bytes, half of which lie after all the panels, where they are otherwise never read.
#pragma once

#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/micro_kernel.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::compression {

inline constexpr int64_t kPlainBytes = block_bytes(PanelFormat::BFloat16);
inline constexpr int64_t kBlockBytes = kPlainBytes * 3 / 4;
inline constexpr int64_t kOverflowBytes = kPlainBytes / 4;
inline constexpr int64_t kVector = HWY_MAX_BYTES;

// It is followed by the exceptions, in order and then kEnd: each is a byte's offset in the plain panel * 256 + the
// byte.
struct Header {
  uint8_t high_bytes[16];
  uint32_t overflows;
};
inline constexpr uint32_t kEnd = UINT32_MAX;
inline constexpr int64_t kMostBlocks = (kEnd >> 8) / kPlainBytes;

// Trained weights have about one exception in ten blocks, and there is room for two in each.
constexpr int64_t header_bytes(int64_t blocks) {
  return round_up(int64_t{sizeof(Header) + sizeof kEnd} + 8 * blocks, kCacheLine);
}
constexpr int64_t panel_bytes(int64_t blocks) { return header_bytes(blocks) + blocks * kBlockBytes; }

void compress_panel(const char* plain, int64_t blocks, char* panel, char* overflow);

// Four plain vectors are three: the low bytes of two and two, and the nibbles of all. The first
// of a pair has the even low bytes and the odd high ones. A panel that overflows has whole bytes there, for one pair.
class Reader {
 public:
  HWY_INLINE Reader() = default;
  HWY_INLINE Reader(const char* panel, const char* overflow, int64_t blocks)
      : header_(reinterpret_cast<const Header*>(panel)),
        exception_(reinterpret_cast<const uint32_t*>(header_ + 1)),
        block_(reinterpret_cast<const uint8_t*>(panel) + header_bytes(blocks)),
        overflow_(header_->overflows != 0 ? reinterpret_cast<const uint8_t*>(overflow) : nullptr) {}

  HWY_INLINE void read_block(char* to) {
    if (HWY_LIKELY(overflow_ == nullptr)) {
      const Bytes table = hn::LoadDup128(Tag<uint8_t>(), header_->high_bytes);
#pragma GCC unroll 4
      for (int64_t unit = 0; unit < kOverflowBytes / kVector; ++unit) {
        const Bytes nibbles = load(block_ + (3 * unit + 2) * kVector);
        write_pair(unit, 0, hn::TableLookupBytes(table, hn::And(nibbles, splat<uint8_t>(0x0f))), to);
        write_pair(unit, 1, hn::TableLookupBytes(table, hn::ShiftRight<4>(nibbles)), to);
      }
    } else {
      for (int64_t unit = 0; unit < kOverflowBytes / kVector; ++unit, overflow_ += kVector) {
        prefetch_to_read(reinterpret_cast<uintptr_t>(overflow_) + kPlainBytes);
        write_pair(unit, 0, load(block_ + (3 * unit + 2) * kVector), to);
        write_pair(unit, 1, load(overflow_), to);
      }
    }
    block_ += kBlockBytes;
    for (end_ += kPlainBytes << 8; HWY_UNLIKELY(*exception_ < end_); ++exception_)
      to[(*exception_ >> 8) % kPlainBytes] = static_cast<char>(*exception_);
  }

 private:
  using Bytes = Vec<uint8_t>;

  HWY_INLINE void write_pair(int64_t unit, int pair, Bytes high_bytes, char* to) const {
    const Tag<uint16_t> d;
    const auto low = hn::BitCast(d, load(block_ + (3 * unit + pair) * kVector));
    const auto high = hn::BitCast(d, high_bytes);
    const auto even = splat<uint16_t>(0xff);
    auto* const first = reinterpret_cast<uint16_t*>(to + (4 * unit + 2 * pair) * kVector);
    store(hn::Or(hn::And(even, low), hn::AndNot(even, high)), first);
    store(hn::Or(hn::ShiftRight<8>(low), hn::ShiftLeft<8>(high)), first + kLanes<uint16_t>);
  }

  const Header* header_ = nullptr;
  const uint32_t* exception_ = nullptr;
  const uint8_t* block_ = nullptr;
  const uint8_t* overflow_ = nullptr;
  uint32_t end_ = 0;  // of the exceptions so far
};

}  // namespace weft::cpu::HWY_NAMESPACE::compression
HWY_AFTER_NAMESPACE();
