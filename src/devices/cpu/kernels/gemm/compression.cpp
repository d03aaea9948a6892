#include "devices/cpu/kernels/gemm/compression.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::compression {
namespace {

using Bytes = Vec<uint8_t>;
constexpr uint8_t kSteps = 7;  // that a nibble can lie below the top

struct Pair {
  Bytes low;
  Bytes high;
};

HWY_INLINE Pair split(const char* plain) {
  const auto first = load(reinterpret_cast<const uint16_t*>(plain));
  const auto second = load(reinterpret_cast<const uint16_t*>(plain + kVector));
  const auto even = splat<uint16_t>(0xff);
  return {hn::BitCast(Tag<uint8_t>(), hn::Or(hn::And(even, first), hn::ShiftLeft<8>(second))),
          hn::BitCast(Tag<uint8_t>(), hn::Or(hn::AndNot(even, first), hn::ShiftRight<8>(second)))};
}

uint8_t top_of(const char* plain, int64_t bytes) {
  auto largest = splat<int32_t>(kSteps << 8);
  for (int64_t i = 0; i < bytes; i += kVector) {
    const auto words = load(reinterpret_cast<const int32_t*>(plain + i));
    largest =
        hn::Max(largest, hn::Max(hn::And(words, splat(0x7f00)), hn::And(hn::ShiftRight<16>(words), splat(0x7f00))));
  }
  return hn::GetLane(hn::MaxOfLanes(Tag<int32_t>(), largest)) >> 8;
}

// False if the exceptions do not fit.
bool write_nibbles(const char* plain, int64_t blocks, uint8_t top, uint32_t* exception, uint8_t* to) {
  const uint32_t* const last = reinterpret_cast<const uint32_t*>(to) - 1;
  for (int64_t at = 0; at < blocks * kPlainBytes; at += 4 * kVector, to += 3 * kVector) {
    Bytes nibbles[2];
    Bytes beyond = splat<uint8_t>(0);
    for (int pair = 0; pair < 2; ++pair) {
      const auto [low, high] = split(plain + at + 2 * pair * kVector);
      const Bytes below = hn::Sub(splat(top), hn::And(high, splat<uint8_t>(0x7f)));
      beyond = hn::Or(beyond, hn::AndNot(splat(kSteps), below));
      nibbles[pair] = hn::Or(hn::And(below, splat(kSteps)), hn::And(hn::ShiftRight<4>(high), splat<uint8_t>(8)));
      store(low, to + pair * kVector);
    }
    store(hn::Or(nibbles[0], hn::ShiftLeft<4>(nibbles[1])), to + 2 * kVector);
    if (hn::AllTrue(Tag<uint8_t>(), hn::Eq(beyond, splat<uint8_t>(0)))) continue;
    for (int64_t i = at + 1; i < at + 4 * kVector; i += 2) {
      const auto byte = static_cast<uint8_t>(plain[i]);
      if (top - (byte & 0x7f) <= kSteps) continue;
      if (exception == last) return false;
      *exception++ = static_cast<uint32_t>(i) << 8 | byte;
    }
  }
  *exception = kEnd;
  return true;
}

}  // namespace

void compress_panel(const char* plain, int64_t blocks, char* panel, char* overflow) {
  Header& header = *reinterpret_cast<Header*>(panel);
  auto* const exceptions = reinterpret_cast<uint32_t*>(&header + 1);
  auto* to = reinterpret_cast<uint8_t*>(panel) + header_bytes(blocks);
  const uint8_t top = top_of(plain, blocks * kPlainBytes);
  for (int nibble = 0; nibble < 16; ++nibble) header.high_bytes[nibble] = (nibble & 8) << 4 | (top - (nibble & kSteps));
  header.overflows = write_nibbles(plain, blocks, top, exceptions, to) ? 0 : 1;
  if (header.overflows == 0) return;
  *exceptions = kEnd;
  for (int64_t at = 0; at < blocks * kPlainBytes; at += 4 * kVector, to += 3 * kVector) {
    const Pair first = split(plain + at);
    const Pair second = split(plain + at + 2 * kVector);
    store(first.low, to);
    store(second.low, to + kVector);
    store(first.high, to + 2 * kVector);
    store(second.high, reinterpret_cast<uint8_t*>(overflow) + at / 4);
  }
}

}  // namespace weft::cpu::HWY_NAMESPACE::compression
HWY_AFTER_NAMESPACE();
