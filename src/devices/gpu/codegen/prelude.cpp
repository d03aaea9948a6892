#include "devices/gpu/codegen/prelude.h"

#include <bit>

#include "core/element.h"
#include "core/random.h"
#include "devices/gpu/codegen/fill.h"

namespace weft::gpu {
namespace {

// Division by multiplying (Granlund and Montgomery, 1994), for dividends from 0 to 2^31 - 1.
constexpr std::string_view kNarrowIndices = R"(
typedef i32 I;
FUNCTION I quotient(I n, I factor, I shift) { return (I)((high_product((u32)n, (u32)factor) + (u32)n) >> shift); }
)";

constexpr std::string_view kWideIndices = R"(
typedef i64 I;
FUNCTION I quotient(I n, I factor, I shift) { return n / factor; }
)";

// As truncate_to() does on the host, so that all of a machine's devices agree.
constexpr std::string_view kOutOfRange =
    kConversionSaturates ? "#define OUT_OF_RANGE(x, most) ((x) > 0 ? most : (x) < 0 ? -most - 1 : 0)"
                         : "#define OUT_OF_RANGE(x, most) (-most - 1)";

constexpr std::string_view kSharedFunctions = R"(
typedef struct { u64 low, high; } u128;
#define HIGHEST_I64 ((i64)(~(u64)0 >> 1))
#define LOWEST_I64 (-HIGHEST_I64 - 1)
#define INFINITE float_of_bits(0x7f800000u)
#define TRUNCATE(x, end, most) ((x) >= -(end) && (x) < (end) ? (i64)(x) : OUT_OF_RANGE(x, most))
#define TO_I32(x) TRUNCATE(x, 2147483648.0f, (i64)2147483647)
#define TO_I64(x) TRUNCATE(x, 9223372036854775808.0f, HIGHEST_I64)
FUNCTION I lesser(I a, I b) { return a < b ? a : b; }
FUNCTION I greater(I a, I b) { return a > b ? a : b; }
FUNCTION float widen_bfloat(u16 bits) { return float_of_bits((u32)bits << 16); }
FUNCTION u16 narrow_bfloat(float value) {
  const u32 word = bits_of_float(value);
  return (u16)((word & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : (word + 0x7fffu + ((word >> 16) & 1u)) >> 16);
}
FUNCTION i64 zero_divisor(PRIVATE i64* broken) { *broken = -1; return 0; }
FUNCTION i64 broken_rule(PRIVATE i64* broken, i64 rule) { *broken = rule + 1; return 0; }
FUNCTION void report(GLOBAL i64* fault, int code, i64 index, i64 bound) {
  if (claim((GLOBAL int*)fault, code)) {
    fault[1] = index;
    fault[2] = bound;
  }
}
)";

}  // namespace

std::string prelude(bool wide_indices) {
  return fill("$0$1$2", {wide_indices ? kWideIndices : kNarrowIndices, kOutOfRange, kSharedFunctions});
}

Divisor divisor_of(int64_t divisor, bool wide_indices) {
  if (wide_indices) return {divisor, 0};
  const auto shift = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(divisor - 1)));
  return {static_cast<int32_t>((((int64_t{1} << shift) - divisor) << 32) / divisor + 1), shift};
}

std::string random_source() {
  std::string source = fill(R"(FUNCTION float random_float(u64 key, u64 index) {
  const u32 key0 = (u32)key, key1 = (u32)(key >> 32), key2 = key0 ^ key1 ^ $0u;
  u32 a = (u32)index + key0, b = (u32)(index >> 32) + key1;
)",
                            {kThreefryParity});
  for (int group = 1; group <= 5; ++group) {
    for (int round = 0; round < 4; ++round) {
      const int rotation = kThreefryRotations[(group - 1) % 2 * 4 + round];
      source += fill("  a += b; b = (b << $0 | b >> $1) ^ a;\n", {rotation, 32 - rotation});
    }
    source += fill("  a += key$0; b += key$1 + $2u;\n", {group % 3, (group + 1) % 3, group});
  }
  return source + "  return (float)(a >> 8) / 16777216.0f;\n}\n";
}

}  // namespace weft::gpu
