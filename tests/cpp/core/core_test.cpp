#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/access.h"
#include "core/element.h"
#include "core/free_ranges.h"
#include "support/random_tensor.h"

namespace weft::test::core_test {
namespace {

Dims offsets_of(const Access& access) {
  const Axis all = access.joined(0, access.axes.size());
  Dims offsets = identity_order(axis_size(all));
  for (int64_t& offset : offsets) offset = access.offset + axis_offset(all, offset);
  return offsets;
}

TEST(Access, FlattensChannelsLastWithoutMovingIt) {
  const Access image = Access::of(Layout::dense({2, 6, 7, 9}, {0, 2, 3, 1}));
  const Access flat = image.reshaped({2, 378}).value();
  EXPECT_EQ(flat.axes[1], (Axis{{6, 1}, {63, 6}}));
  EXPECT_EQ(flat.reshaped({2, 6, 7, 9}), image);
  EXPECT_FALSE(Access::of({{2, 3}, {1, 2}}).reshaped({3, 2}));
}

TEST(Access, SlicesOfRunsPointAtTheRightElementsOrAreRefused) {
  Rng rng(1);
  int accepted = 0;
  for (int round = 0; round < 2000; ++round) {
    const Dims sizes{rng.integer(1, 4), rng.integer(1, 4), rng.integer(1, 4)};
    const int64_t count = element_count(sizes);
    const Access flat = Access::of(Layout::dense(sizes, rng.permutation(3))).reshaped({count}).value();
    const int64_t start = rng.integer(0, count - 1);
    const int64_t step = rng.pick<int64_t>({-2, -1, 1, 1, 1, 2, 3, 4});
    const int64_t size = rng.integer(1, (step > 0 ? count - 1 - start : start) / std::abs(step) + 1);
    const std::optional<Access> slice = flat.viewed({{start}, {{step}}}, {size});
    if (!slice) continue;
    ++accepted;
    const Dims all = offsets_of(flat);
    Dims want;
    for (int64_t i = 0; i < size; ++i) want.push_back(all[start + i * step]);
    ASSERT_EQ(offsets_of(*slice), want) << to_text(flat) << " from " << start << " by " << step;
  }
  EXPECT_GT(accepted, 1000);
}

TEST(Layout, RefusesSizesThatOverflow) {
  EXPECT_THROW(element_count({int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(byte_count({int64_t{1} << 62}, DType::F32), Error);
  EXPECT_THROW(element_count({2, -1}), Error);
  EXPECT_THROW(Layout::dense({2, 3}, {0, 0}), Error);
}

TEST(Layout, RoundsQuotientsUpWithoutOverflow) {
  EXPECT_EQ(ceil_div(2, INT64_MAX), 1);
  EXPECT_EQ(ceil_div(INT64_MAX, 2), int64_t{1} << 62);
  for (int64_t a = -9; a <= 9; ++a) {
    for (int64_t b = 1; b <= 4; ++b) EXPECT_EQ(ceil_div(a, b), std::ceil(static_cast<double>(a) / b));
  }
}

TEST(Half, EveryValueSurvivesAndMidpointsRoundToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const float value = Half{bits}.widen();
    ASSERT_EQ(Half::from(value).bits, bits);
    ASSERT_EQ(Half::from(-value).bits, bits | 0x8000);
    const float next = bits == 0x7bff ? 65536.0F : Half{static_cast<uint16_t>(bits + 1)}.widen();
    ASSERT_EQ(Half::from((value + next) / 2).bits, bits + bits % 2);
  }
  EXPECT_EQ(Half{0x3c00}.widen(), 1.0F);
  EXPECT_EQ(Half{1}.widen(), 0x1p-24F);
  EXPECT_TRUE(std::isnan(Half::from(NAN).widen()));
  EXPECT_TRUE(std::isnan(BFloat16::from(NAN).widen()));
  EXPECT_EQ(BFloat16::from(1.00390625F).widen(), 1.0F);
}

TEST(Random, IsThreefry) {
  EXPECT_EQ(threefry(0, 0), 0x99ba4efe6b200159ULL);
  EXPECT_EQ(threefry(0x0370734413198a2eULL, 0x85a308d3243f6a88ULL), 0x483df7a0c4923a9cULL);
}

TEST(Memory, LiveBlocksNeverOverlap) {
  Rng rng(2);
  const int64_t before = memory_use().in_use;
  std::vector<std::pair<Storage, int64_t>> blocks(32);
  for (int round = 0; round < 2000; ++round) {
    const auto mark = static_cast<uint8_t>(rng.integer(0, 31));
    auto& [storage, bytes] = blocks[mark];
    const auto* data = static_cast<const uint8_t*>(storage.get());
    ASSERT_EQ(std::count(data, data + bytes, mark), bytes);
    bytes = rng.integer(0, rng.pick<int64_t>({100, 200000}));
    storage = allocate(bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(storage.get()) % kAlignment, 0U);
    std::memset(storage.get(), mark, bytes);
    if (round % 500 == 0) release_free_memory();
  }
  blocks.clear();
  EXPECT_EQ(memory_use().in_use, before);
  EXPECT_THROW(allocate(int64_t{1} << 50), Error);
}

TEST(FreeRanges, AreTakenLowestFirstAndJoined) {
  constexpr int64_t kSize = 2000;
  Rng rng(5);
  FreeRanges ranges(kSize);
  std::string cells(kSize, ' ');
  std::vector<std::pair<int64_t, int64_t>> taken(300);
  for (int round = 0; round < 5000; ++round) {
    auto& [offset, length] = taken[rng.integer(0, std::ssize(taken) - 1)];
    if (length > 0) {
      ranges.give_back(offset, length);
      cells.replace(offset, length, length, ' ');
      length = 0;
      continue;
    }
    const int64_t wanted = rng.integer(1, rng.pick<int64_t>({3, 60}));
    const size_t lowest = cells.find(std::string(wanted, ' '));
    const std::optional<int64_t> found = ranges.take(wanted);
    ASSERT_EQ(found.value_or(-1), lowest == std::string::npos ? -1 : static_cast<int64_t>(lowest));
    if (!found) continue;
    offset = *found;
    length = wanted;
    cells.replace(offset, length, length, 'x');
  }
  std::string listed(kSize, 'x');
  ranges.for_each([&](int64_t offset, int64_t length) { listed.replace(offset, length, length, ' '); });
  EXPECT_EQ(listed, cells);
  for (const auto& [offset, length] : taken) {
    if (length > 0) ranges.give_back(offset, length);
  }
  EXPECT_EQ(ranges.longest(), kSize);
}

TEST(FreeRanges, StayShallowWithManyHoles) {
  // A search through all the holes would take minutes, and a tree as deep as their number would overflow the stack.
  constexpr int64_t kHoles = 200000;
  FreeRanges ranges(2 * kHoles + 2);
  ASSERT_EQ(ranges.take(2 * kHoles), 0);
  for (int64_t hole = 0; hole < kHoles; ++hole) {
    ranges.give_back(2 * hole, 1);
    ASSERT_EQ(ranges.take(2), 2 * kHoles);
    ranges.give_back(2 * kHoles, 2);
  }
}

TEST(DType, PromotesAsPyTorchDoes) {
  // Rows and columns are in the order of the table, as torch.promote_types gives them.
  constexpr std::array kRows{"0123456789ab", "1133456789ab", "2323456789ab", "3333456789ab",
                             "4444456789ab", "5555556789ab", "6666666889ab", "7777778789ab",
                             "8888888889ab", "9999999999bb", "aaaaaaaaabab", "bbbbbbbbbbbb"};
  for (size_t a = 0; a < kDTypes.size(); ++a) {
    for (size_t b = 0; b < kDTypes.size(); ++b) {
      const DType wanted = kDTypes[std::stoi(std::string(1, kRows[a][b]), nullptr, 16)].dtype;
      EXPECT_EQ(promote(kDTypes[a].dtype, kDTypes[b].dtype), wanted) << kDTypes[a].name << ", " << kDTypes[b].name;
    }
  }
}

TEST(DType, HasTheLimitsOfItsElements) {
  EXPECT_EQ(largest_finite(DType::F16), 65504);
  EXPECT_EQ(largest_finite(DType::BF16), BFloat16{0x7f7f}.widen());
  EXPECT_EQ(largest_finite(DType::F64), std::numeric_limits<double>::max());
  EXPECT_EQ(smallest_normal(DType::F16), Half{0x400}.widen());
  EXPECT_EQ(smallest_normal(DType::F32), std::numeric_limits<float>::min());
  EXPECT_EQ(largest_integer(DType::U8), 255);
  EXPECT_EQ(largest_integer(DType::I64), INT64_MAX);
  for (const DTypeInfo& row : kDTypes) {
    EXPECT_EQ(dtype_named(row.name), row.dtype);
    if (is_complex(row.dtype)) continue;
    visit_dtype(row.dtype, [&]<class T>(T) {
      EXPECT_EQ(sizeof(T), size_of(row.dtype));
      visit_compute_type(row.dtype, []<class C>(C) { EXPECT_TRUE((std::is_same_v<C, ComputeTypeOf<T>>)); });
    });
  }
}

}  // namespace
}  // namespace weft::test::core_test
