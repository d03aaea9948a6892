#include "serialize/checksum.h"

#include <array>

namespace weft::serialize {
namespace {

constexpr int kSlice = 16;

// Entry [k][b] is the remainder of the byte b followed by k zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, kSlice> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& row : table) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1) * 0xedb88320U);
      row[byte] = remainder;
    }
  }
  return table;
}();

}  // namespace

uint32_t checksum(const void* data, int64_t bytes, uint32_t before) {
  const auto* next = static_cast<const uint8_t*>(data);
  uint32_t state = ~before;
  for (; bytes >= kSlice; bytes -= kSlice, next += kSlice) {
    uint32_t sum = 0;
#pragma GCC unroll 16
    for (int i = kSlice - 1; i >= 0; --i) {
      sum ^= kRemainders[kSlice - 1 - i][i < 4 ? (next[i] ^ (state >> (8 * i))) & 0xff : next[i]];
    }
    state = sum;
  }
  for (; bytes > 0; --bytes) state = (state >> 8) ^ kRemainders[0][(state ^ *next++) & 0xff];
  return ~state;
}

}  // namespace weft::serialize
