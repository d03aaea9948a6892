// Sorting and selection, by radix from the highest digit down. Elements become unsigned keys in the same order. A digit
// is cut from the range that a stretch's keys span, and only buckets that the result needs are followed.
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMostDigitBits = 11;
constexpr int64_t kLongestInsertion = 24;
constexpr int64_t kMostGroups = 128;

template <class Element>
using KeyOf = std::conditional_t<sizeof(Element) == 8, uint64_t, uint32_t>;

// The two zeros are equal, and so are all NaNs.
template <class Element>
HWY_INLINE KeyOf<Element> sort_key(Element element) {
  using Key = KeyOf<Element>;
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (std::is_integral_v<Element>) {
    return static_cast<Key>(static_cast<std::make_signed_t<Key>>(element)) ^ kSign;
  } else {
    using Float = ComputeTypeOf<Element>;
    const auto bits = std::bit_cast<Key>(convert<Float>(element));
    const Key size = bits & ~kSign;
    return size > std::bit_cast<Key>(std::numeric_limits<Float>::infinity())
               ? ~Key{0}
               : (bits == size ? kSign + size : kSign - size);
  }
}

template <class Key>
struct SortItems {
  Key* keys;
  uint32_t* positions;
};

template <class Key>
struct Digit {
  Key lowest;
  int shift;
  int64_t buckets;

  static std::pair<Key, Key> bounds(const Key* keys, Range range) {
    Key low = ~Key{0};
    Key high = 0;
    for (int64_t i = range.begin; i < range.end; ++i) {
      low = keys[i] < low ? keys[i] : low;
      high = keys[i] > high ? keys[i] : high;
    }
    return {low, high};
  }
  static Digit spanning(Key low, Key high, int64_t count, int64_t kept) {
    // Writing to many buckets misses the cache, so a whole sort has digits of about equal widths. A selection writes
    // few.
    const auto needed = static_cast<int>(std::bit_width(static_cast<uint64_t>(count)));
    const int bits = std::min(needed > kMostDigitBits && kept >= count ? needed / 2 : needed, kMostDigitBits);
    const int shift = std::max(static_cast<int>(std::bit_width(high - low)) - bits, 0);
    return {low, shift, static_cast<int64_t>((high - low) >> shift) + 1};
  }
  HWY_INLINE Key of(Key key) const { return (key - lowest) >> shift; }
};

using BucketCounts = std::array<uint32_t, 1 << kMostDigitBits>;

// Sorts stretches of `items` so far that those at the `wanted` places are right. Others may be lost.
template <class Key>
struct RadixSort {
  SortItems<Key> items;
  SortItems<Key> spare;
  Range wanted;

  // After a digit few keys are out of place, most of them by one. The greatest so far is carried along without a
  // branch.
  void insert(SortItems<Key> from, Range range) const {
    if (range.size() <= 0) return;
    const auto [keys, positions] = items;
    Key top = from.keys[range.begin];
    uint32_t top_position = from.positions[range.begin];
    for (int64_t i = range.begin + 1; i < range.end; ++i) {
      const Key next = from.keys[i];
      const uint32_t change = (top_position ^ from.positions[i]) & (0U - static_cast<uint32_t>(top <= next));
      const uint32_t position = from.positions[i] ^ change;
      top_position ^= change;
      const Key key = std::min(top, next);
      top ^= next ^ key;
      int64_t j = i - 1;
      for (; j > range.begin && keys[j - 1] > key; --j) {
        keys[j] = keys[j - 1];
        positions[j] = positions[j - 1];
      }
      keys[j] = key;
      positions[j] = position;
    }
    keys[range.end - 1] = top;
    positions[range.end - 1] = top_position;
  }

  void count(Digit<Key> digit, Range range, BucketCounts& counts) const {
    std::fill_n(counts.begin(), digit.buckets, 0);
    for (const Key key : std::span(items.keys + range.begin, range.size())) ++counts[digit.of(key)];
  }

  // Turns each share's counts into where it writes, and gives the buckets that are needed.
  Range lay_out(std::span<BucketCounts> shares, int64_t buckets, Range range) const {
    Range kept{0, 0};
    auto next = static_cast<uint32_t>(range.begin);
    for (int64_t bucket = 0; bucket < buckets && next < wanted.end; ++bucket) {
      for (BucketCounts& counts : shares) next += std::exchange(counts[bucket], next);
      kept = {next <= wanted.begin ? bucket + 1 : kept.begin, bucket + 1};
    }
    return kept;
  }

  void distribute(Digit<Key> digit, Range kept, Range range, BucketCounts& next) const {
    const auto [keys, positions] = items;
    const SortItems<Key> to = spare;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Key bucket = digit.of(keys[i]);
      if (bucket - static_cast<Key>(kept.begin) >= static_cast<Key>(kept.size())) continue;
      const uint32_t place = next[bucket]++;
      to.keys[place] = keys[i];
      to.positions[place] = positions[i];
    }
  }

  // Brings buckets back from `spare`, in order. Runs of short ones take one pass of insertion.
  void finish(const BucketCounts& ends, Range buckets, int64_t first, bool are_equal) const {
    int64_t pending = first;
    for (int64_t bucket = buckets.begin; bucket < buckets.end; first = ends[bucket++]) {
      const Range range{first, ends[bucket]};
      if (range.size() <= kLongestInsertion) continue;
      insert(spare, {pending, first});
      std::copy_n(spare.keys + first, range.size(), items.keys + first);
      std::copy_n(spare.positions + first, range.size(), items.positions + first);
      if (!are_equal) sort(range);
      pending = range.end;
    }
    insert(spare, {pending, first});
  }

  void sort(Range range) const {
    if (range.size() <= kLongestInsertion) return insert(items, range);
    const auto [low, high] = Digit<Key>::bounds(items.keys, range);
    if (low == high) return;
    const auto digit = Digit<Key>::spanning(low, high, range.size(), wanted.size());
    BucketCounts counts;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    count(digit, range, counts);
    const std::span used(counts.data(), digit.buckets);
    if (wanted.begin <= range.begin && range.end <= wanted.end && std::ranges::max(used) <= kLongestInsertion) {
      for (auto next = static_cast<uint32_t>(range.begin); uint32_t & start : used) next += std::exchange(start, next);
      distribute(digit, {0, digit.buckets}, range, counts);
      return insert(spare, range);
    }
    const Range kept = lay_out({&counts, 1}, digit.buckets, range);
    const int64_t first = counts[kept.begin];
    distribute(digit, kept, range, counts);
    finish(counts, kept, first, digit.shift == 0);
  }

  // Where only the first few are wanted, keeps those that can be among them, in order, and gives their count. The keys
  // are dealt into groups. If k are wanted, none is above the k-th least of the groups' minima.
  int64_t drop_losers(int64_t length) const {
    constexpr int64_t kStep = kLanes<Key>;
    const int64_t groups = round_up(2 * wanted.end, kStep);
    if (groups > kMostGroups || 4 * groups > length) return length;
    const auto [keys, positions] = items;
    Key minima[kMostGroups];
    for (int64_t g = 0; g < groups; g += kStep) {
      Vec<Key> least = load(keys + g);
      for (int64_t i = g + groups; i + kStep <= length; i += groups) least = hn::Min(least, load(keys + i));
      store(least, minima + g);
    }
    Key bound = 0;
    for (const Key own : std::span(minima, groups)) {
      size_t below = 0;
      for (int64_t g = 0; g < groups; g += kStep)
        below += hn::CountTrue(Tag<Key>(), hn::Lt(load(minima + g), splat(own)));
      bound = std::max(bound, std::cmp_less(below, wanted.end) ? own : 0);
    }
    int64_t count = 0;
    for (int64_t first = 0; first < length; first += kStep) {
      const int64_t end = std::min(first + kStep, length);
      if (end - first == kStep && hn::AllTrue(Tag<Key>(), hn::Lt(splat(bound), load(keys + first)))) continue;
      for (int64_t i = first; i < end; ++i) {
        const Key key = keys[i];
        keys[count] = key;
        positions[count] = positions[i];
        count += key <= bound ? 1 : 0;
      }
    }
    return count;
  }

  void sort_together(int64_t length, int parts, const Threads& threads) const {
    std::vector<std::pair<Key, Key>> bounds(parts);
    threads.run(parts, [&](int part) { bounds[part] = Digit<Key>::bounds(items.keys, share(length, parts, part)); });
    const auto digit =
        Digit<Key>::spanning(std::ranges::min(bounds).first,
                             std::ranges::max(bounds, {}, &std::pair<Key, Key>::second).second, length, wanted.size());
    std::vector<BucketCounts> shares(parts);
    threads.run(parts, [&](int part) { count(digit, share(length, parts, part), shares[part]); });
    const Range kept = lay_out(shares, digit.buckets, {0, length});
    const int64_t first = shares[0][kept.begin];
    threads.run(parts, [&](int part) { distribute(digit, kept, share(length, parts, part), shares[part]); });
    const BucketCounts& ends = shares.back();
    const auto bucket_at = [&](int64_t place) {
      return std::lower_bound(ends.begin() + kept.begin, ends.begin() + kept.end, first + place + 1) - ends.begin();
    };
    threads.run(parts * kMostPartsPerThread, [&](int part) {
      const Range own = share(ends[kept.end - 1] - first, int64_t{parts} * kMostPartsPerThread, part);
      const Range buckets{bucket_at(own.begin), bucket_at(own.end)};
      finish(ends, buckets, buckets.begin == kept.begin ? first : ends[buckets.begin - 1], digit.shift == 0);
    });
  }
};

template <class Element>
class LineSorter {
 public:
  using Key = KeyOf<Element>;

  LineSorter(const prim::Sort& sort, int64_t length, int64_t kept)
      : length_(length),
        flip_(sort.descending ? ~Key{0} : 0),
        keys_(2 * length),
        positions_(2 * length),
        radix_{{keys_.get(), positions_.get()},
               {keys_.get() + length, positions_.get() + length},
               {sort.first, sort.first + kept}} {}

  void sort(const Lines::Tile& tile, int64_t line, int parts, const Threads& threads) const {
    const Element* const x = static_cast<const Element*>(tile.of[0].data) + line * tile.of[0].across;
    const int64_t kept = radix_.wanted.size();
    if (parts == 1) {
      read(x, tile.of[0].along, {0, length_});
      radix_.sort({0, radix_.drop_losers(length_)});
      return write(x, tile, line, {0, kept});
    }
    threads.run(parts, [&](int part) { read(x, tile.of[0].along, share(length_, parts, part)); });
    radix_.sort_together(length_, parts, threads);
    threads.run(parts, [&](int part) { write(x, tile, line, share(kept, parts, part)); });
  }

 private:
  void read(const Element* x, int64_t step, Range range) const {
    const auto [keys, positions] = radix_.items;
    const Key flip = flip_;
    WEFT_INDEPENDENT
    for (int64_t i = range.begin; i < range.end; ++i) {
      keys[i] = sort_key(x[i * step]) ^ flip;
      positions[i] = static_cast<uint32_t>(i);
    }
  }

  void write(const Element* x, const Lines::Tile& tile, int64_t line, Range range) const {
    const uint32_t* const order = radix_.items.positions + radix_.wanted.begin;
    const auto [source, values, positions, unused] = tile.of;
    for (int64_t i = range.begin; values.data != nullptr && i < range.end; ++i) {
      static_cast<Element*>(values.data)[line * values.across + i * values.along] = x[order[i] * source.along];
    }
    for (int64_t i = range.begin; positions.data != nullptr && i < range.end; ++i) {
      static_cast<int64_t*>(positions.data)[line * positions.across + i * positions.along] = order[i];
    }
  }

  int64_t length_;
  Key flip_;
  Scratch<Key> keys_;
  Scratch<uint32_t> positions_;
  RadixSort<Key> radix_;
};

}  // namespace

void run_sort(const RoutineCall& call) {
  const auto& sort = std::get<prim::Sort>(call.primitive);
  const Lines lines({call.in.data(), call.out.data(), &call.out[1]}, sort.axis);
  const int64_t length = call.in[0].sizes()[sort.axis];
  const int64_t kept = call.out[0].sizes()[sort.axis];
  check(length <= UINT32_MAX, "got an axis of ", length, " to sort, expected at most ", UINT32_MAX);
  const int threads = call.threads.count();
  const int parts_of_line = lines.count() < threads ? parts_for(2 * static_cast<double>(length), threads) : 1;
  const int64_t width = lines.width_for(1, 4096 / length, threads);
  visit_dtype(call.in[0].dtype, [&]<class Element>(Element) HWY_ATTR {
    const auto sort_tiles = [&](Range tiles) HWY_ATTR {
      const LineSorter<Element> sorter(sort, length, kept);
      for (int64_t index = tiles.begin; index < tiles.end; ++index) {
        const Lines::Tile tile = lines.tile(index, width);
        for (int64_t line = 0; line < tile.width; ++line) sorter.sort(tile, line, parts_of_line, call.threads);
      }
    };
    if (parts_of_line > 1) return sort_tiles({0, lines.tile_count(width)});
    call.share_out(lines.tile_count(width), 32.0 * static_cast<double>(width * length), sort_tiles);
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
