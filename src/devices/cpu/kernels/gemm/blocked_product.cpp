#include "devices/cpu/kernels/gemm/blocked_product.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/memory.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// Costs are counted in scalar multiply-adds.
constexpr double kPackCost = 8;          // for an element of B
constexpr double kReadCost = 4;          // for an element that is only read
constexpr double kPartialCost = 24;      // for writing a partial result and adding it up
constexpr double kBarrierCost = 100000;  // for starting the threads and waiting for them
constexpr double kPartCost = 2000;

constexpr int64_t kLargestBundle = 16;

// The other half of L2 is for the rows and results that pass through.
template <class T>
int64_t b_block_size() {
  return cache_sizes().l2 / 2 / static_cast<int64_t>(sizeof(T));
}

Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

}  // namespace

template <class T>
int64_t BlockedProduct<T>::best_kc(int64_t columns) const {
  // A strip of A stays in L1 while the panels stream past it.
  const int64_t deepest = cache_sizes().l1 / 2 / (mr() * int64_t{sizeof(T)});
  return std::clamp(b_block_size<T>() / round_up(columns, nr()), deepest * 3 / 5, deepest);
}

// One thread's share of one run.
template <class T>
class BlockedProduct<T>::Part {
 public:
  Part(const BlockedProduct& product, const Launch& launch, int index, T* partials)
      : product_(product), shape_(product.shape_), launch_(launch), index_(index) {
    const Split& split = product.split_;
    const int slice_part = index / (split.columns * split.rows * split.bundles);
    columns_ = share(shape_.columns, split.columns, index % split.columns, product_.nr());
    rows_ = share(launch.live_rows(shape_.rows), split.rows, index / split.columns % split.rows, shape_.row_quantum);
    bundles_ = share(product.bundles(), split.bundles, index / (split.columns * split.rows) % split.bundles);
    slices_ = share(shape_.slices, split.slices, slice_part);
    is_partial_ = partials != nullptr;
    destination_ = is_partial_ ? partials + slice_part * product.result_rows_ * product.result_columns_
                               : static_cast<T*>(launch.sink->destination);
    stride_ = is_partial_ ? product.result_columns_ : launch.sink->destination_stride;
  }

  void run() {
    if (columns_.size() == 0 || rows_.size() == 0 || bundles_.size() == 0) return;
    staging_size_ = shape_.packs_ahead && !product_.packs_short() ? 0 : product_.panels_size(product_.block_columns_);
    if (destination_ == nullptr) stride_ = round_up(product_.block_columns_ * product_.bundle_, kLanes<T>);
    const int64_t band_size = destination_ == nullptr ? product_.band_rows_ * stride_ : 0;
    const int64_t offset_bytes = round_up(product_.scratch_offsets_ * int64_t{sizeof(int64_t)}, kAlignment);
    const int64_t values = staging_size_ * product_.bundle_ + band_size + product_.scratch_values_;
    const Storage storage = allocate_scratch(offset_bytes + values * int64_t{sizeof(T)});
    staging_ = reinterpret_cast<T*>(static_cast<char*>(storage.get()) + offset_bytes);
    band_ = staging_ + staging_size_ * product_.bundle_;
    scratch_ = {band_ + band_size, static_cast<int64_t*>(storage.get()), {}};

    prefetch_next_launch();
    for (std::optional<Pass> pass = Pass{bundles_.begin, columns_.begin, rows_.begin, slices_.begin}; pass;) {
      const std::optional<Pass> next = after(*pass);
      run_pass(*pass, next);
      pass = next;
    }
  }

 private:
  // One block of B against one band of rows. The loops, from the outermost.
  struct Pass {
    int64_t bundle;
    int64_t column;
    int64_t row;
    int64_t slice;
  };

  std::optional<Pass> after(Pass pass) const {
    if (++pass.slice < slices_.end) return pass;
    pass.slice = slices_.begin;
    pass.row = band_of(pass).end;
    if (pass.row < rows_.end) return pass;
    pass.row = rows_.begin;
    pass.column += product_.block_columns_;
    if (pass.column < columns_.end) return pass;
    pass.column = columns_.begin;
    if (++pass.bundle < bundles_.end) return pass;
    return std::nullopt;
  }

  Range band_of(const Pass& pass) const {
    return {pass.row, slices_.size() == 1 ? rows_.end : std::min(rows_.end, pass.row + product_.band_rows_)};
  }

  BlockOfB block_of(const Pass& pass, int64_t member = 0) const {
    return {pass.bundle * product_.bundle_ + member, pass.slice,
            Range{pass.column, std::min(columns_.end, pass.column + product_.block_columns_)}};
  }

  Range first_rows(Range rows) const { return {rows.begin, product_.end_of_block(rows)}; }

  const void* packed(const BlockOfB& block) const {
    return static_cast<const char*>(launch_.packed) + product_.packed_offset(block);
  }

  PanelsB open_packed(const BlockOfB& block, T* staging) const {
    if (!product_.packs_short()) return {packed(block), product_.nr(), product_.panel_stride()};
    read_block(packed(block), product_.micro_kernel_.b, {0, 1}, staging, 0, 1,
               product_.panels_size(block.columns.size()));
    return {staging, product_.nr(), product_.panel_stride()};
  }

  // In the micro-kernel's vector multiply-adds, for one row of one slice.
  int64_t work_across(int64_t members, int64_t columns) const {
    return ceil_div(members * ceil_div(columns, kLanes<T>) * shape_.kc, shape_.phases);
  }

  void prefetch_next_pass(const BlockOfB& block, int64_t work) {
    Prefetcher& prefetcher = scratch_.prefetchers[1];
    prefetcher.clear();
    if (shape_.packs_ahead) {
      prefetcher.add({packed(block), 1, product_.panels_size(block.columns.size()) * product_.packed_size()});
    } else {
      product_.prefetch_b(launch_.inputs[1], block, prefetcher);
    }
    prefetcher.spread_over(work);
  }

  void prefetch_next_launch() {
    Prefetcher& prefetcher = scratch_.prefetchers[2];
    for (const PrefetchRange& range : launch_.later) {
      if (range.rows > 0) prefetcher.add(range.share(product_.split_.parts(), index_));
    }
    prefetcher.spread_over(work_across(bundles_.size() * product_.bundle_, columns_.size()) * rows_.size() *
                           slices_.size());
  }

  bool completes(const Pass& pass) const { return !is_partial_ && pass.slice + 1 == slices_.end; }

  std::optional<PostOps> post_ops_of(const Pass& pass, Range rows, int64_t member = 0) const {
    const std::optional<PostOps>& whole = launch_.sink->post_ops;
    if (!whole || !completes(pass)) return std::nullopt;
    return whole->from(result_rows(pass, rows).begin, result_columns(pass).begin + member * shape_.columns);
  }

  Range result_rows(const Pass& pass, Range rows) const {
    return shifted(rows, shape_.groups_side_by_side ? 0 : block_of(pass).group * shape_.rows);
  }

  Range result_columns(const Pass& pass) const {
    const BlockOfB first = block_of(pass);
    const Range columns = shifted(first.columns, shape_.groups_side_by_side ? first.group * shape_.columns : 0);
    return {columns.begin, columns.end + (product_.members_from(first.group) - 1) * shape_.columns};
  }

  T* sums_of(const Pass& pass, Range rows) const {
    if (destination_ != nullptr)
      return destination_ + result_rows(pass, rows).begin * stride_ + result_columns(pass).begin;
    return band_ + (slices_.size() == 1 ? 0 : rows.begin - pass.row) * stride_;
  }

  void prefetch_block(const Pass& pass, Range rows, Prefetcher& prefetcher) const {
    product_.prefetch_a(launch_.inputs[0], rows, block_of(pass), prefetcher);
    constexpr int64_t kSize = sizeof(T);
    const int64_t row_bytes = result_columns(pass).size() * kSize;
    if (const std::optional<PostOps> post_ops = post_ops_of(pass, rows); post_ops && post_ops->addend != nullptr) {
      prefetcher.add({post_ops->addend, rows.size(), row_bytes, post_ops->addend_stride * kSize});
    }
    if (destination_ == nullptr && slices_.size() == 1) return;  // the same few rows serve every block
    prefetcher.add({sums_of(pass, rows), rows.size(), row_bytes, stride_ * kSize, true});
  }

  void run_pass(const Pass& pass, const std::optional<Pass>& next) {
    const BlockOfB first = block_of(pass);
    const int64_t members = product_.members_from(first.group);
    std::array<PanelsB, kLargestBundle> panels;
    for (int64_t m = 0; m < members; ++m) {
      T* const staging = staging_ + m * staging_size_;
      panels[m] = shape_.packs_ahead ? open_packed(block_of(pass, m), staging)
                                     : product_.open_b(launch_.inputs[1], block_of(pass, m), staging, scratch_);
    }
    const Range band = band_of(pass);
    const int64_t row_work = work_across(members, first.columns.size());
    if (next) prefetch_next_pass(block_of(*next), band.size() * row_work);

    const Range columns = result_columns(pass);
    for (Range rows = first_rows(band); rows.size() > 0;) {
      const Range following = rows.end < band.end ? first_rows({rows.end, band.end}) : Range{0, 0};
      Prefetcher& prefetcher = scratch_.prefetchers[0];
      prefetcher.clear();
      if (completes(pass)) {
        for (const PrefetchRange& range : launch_.sink->ranges_to_prefetch(result_rows(pass, rows), columns))
          prefetcher.add(range);
      }
      if (following.size() > 0) {
        prefetch_block(pass, following, prefetcher);
      } else if (next) {
        prefetch_block(*next, first_rows(band_of(*next)), prefetcher);
      }
      prefetcher.spread_over(rows.size() * row_work);
      T* const sums = sums_of(pass, rows);
      for (int64_t m = 0; m < members; ++m) {
        const std::optional<PostOps> post_ops = post_ops_of(pass, rows, m);
        product_.multiply_block(
            launch_.inputs[0], rows, block_of(pass, m), panels[m],
            {sums + m * shape_.columns, stride_, pass.slice != slices_.begin, nullptr, post_ops ? &*post_ops : nullptr},
            scratch_);
      }
      if (completes(pass)) launch_.sink->accept(index_, sums, stride_, result_rows(pass, rows), columns);
      rows = following;
    }
  }

  const BlockedProduct& product_;
  const ProductShape& shape_;
  const Launch& launch_;
  int index_;
  Range bundles_{};
  Range rows_{};
  Range columns_{};
  Range slices_{};
  bool is_partial_;
  T* destination_;
  int64_t stride_;
  T* staging_ = nullptr;
  int64_t staging_size_ = 0;
  T* band_ = nullptr;  // holds the sums when there is no destination
  ProductScratch<T> scratch_{};
};

template <class T>
double BlockedProduct<T>::cost(const Split& split) const {
  const auto largest = [](int64_t total, int parts, int64_t quantum) {
    return static_cast<double>(share(total, parts, 0, quantum).size());
  };
  const double rows = largest(shape_.rows, split.rows, shape_.row_quantum);
  const double columns = largest(round_up(shape_.columns, kLanes<T>), split.columns, nr());
  const double depth = largest(shape_.slices, split.slices, 1) * static_cast<double>(shape_.kc);
  const double reads_of_a = std::max(1.0, columns / static_cast<double>(block_columns_));
  double total =
      largest(shape_.groups, split.bundles, bundle_) * depth *
      (rows * columns + columns * (shape_.packs_ahead ? kReadCost : kPackCost) + rows * reads_of_a * kReadCost);
  if (split.parts() > 1) total += kBarrierCost + kPartCost * split.parts();
  if (split.slices > 1) {
    const double partials = static_cast<double>(result_rows_ * result_columns_) * split.slices;
    if (partials * sizeof(T) > static_cast<double>(cache_sizes().shared_by(split.parts()))) return HUGE_VAL;
    total += kBarrierCost + kPartialCost * partials / split.parts();
  }
  // Of two equal splits the one with whole rows is better: the next step finds them in the same core's cache.
  return split.columns > 1 ? total * 1.01 : total;
}

template <class T>
void BlockedProduct<T>::plan(const ProductShape& shape, int threads) {
  shape_ = shape;
  result_rows_ = shape.rows * (shape.groups_side_by_side ? 1 : shape.groups);
  result_columns_ = shape.columns * (shape.groups_side_by_side ? shape.groups : 1);
  constexpr int64_t kWidestBlock = 2048;
  const int64_t widest = std::clamp(b_block_size<T>() / shape.kc, nr(), kWidestBlock);
  block_columns_ = widest;
  if (shape.groups_side_by_side) {
    const int64_t fitting = std::min(widest, kWidestBlock / 8) / round_up(shape.columns, nr());
    bundle_ = even_piece(shape.groups, std::min(fitting, kLargestBundle));
  }

  double least = cost(split_);
  const int64_t panels = bundle_ > 1 ? 1 : ceil_div(shape.columns, nr());
  for (int b = 1; b <= threads && b <= bundles(); ++b) {
    for (int s = 1; b * s <= threads && s <= shape.slices; ++s) {
      for (int c = 1; b * s * c <= threads && c <= panels; ++c) {
        for (int r = 1; b * s * c * r <= threads && r <= ceil_div(shape.rows, shape.row_quantum); ++r) {
          if (const double candidate = cost({b, r, c, s}); candidate < least) {
            least = candidate;
            split_ = {b, r, c, s};
          }
        }
      }
    }
  }
  // Finer shares let a slow core take less, and are taken where they cost next to nothing.
  const int threads_used = split_.parts();
  const double share_cost = least - kBarrierCost;
  for (Split finer = split_;
       threads_used > 1 && split_.columns * split_.slices == 1 && finer.parts() < 4 * threads_used;) {
    finer.rows *= 2;
    const double each = cost(finer) - kBarrierCost - kPartCost * (finer.parts() - threads_used);
    if (each < 100 * kBarrierCost || each * finer.parts() / threads_used > 1.01 * share_cost) break;
    split_ = finer;
  }
  block_columns_ = even_piece(share(shape.columns, split_.columns, 0, nr()).size(), widest, nr());
  constexpr int64_t kTallestBand = 1536;  // enough that packing B again for each costs little
  const int64_t rows = share(shape.rows, split_.rows, 0, shape.row_quantum).size();
  band_rows_ = even_piece(rows, kTallestBand, shape.row_quantum);
}

template <class T>
void BlockedProduct<T>::reserve(int64_t values, int64_t offsets) {
  scratch_values_ = values;
  scratch_offsets_ = offsets;
}

template <class T>
int64_t BlockedProduct<T>::block_rows() const {
  const int64_t unit = 8 * mr();  // whole tiles, and whole cache lines of a transposed operand
  const int64_t fitting = cache_sizes().l1 / (block_columns_ * bundle_ * int64_t{sizeof(T)});
  return std::clamp<int64_t>(fitting / unit, 1, 8) * unit;
}

template <class T>
void BlockedProduct<T>::run(const Launch& launch) const {
  const Storage partials =
      split_.slices > 1 ? allocate(split_.slices * result_rows_ * result_columns_ * int64_t{sizeof(T)}) : nullptr;
  launch.run_parts(split_.parts(),
                   [&](int part) HWY_ATTR { Part(*this, launch, part, static_cast<T*>(partials.get())).run(); });
  const int64_t rows = launch.live_rows(result_rows_);
  if (partials) add_partial_results(launch, static_cast<T*>(partials.get()), rows);
  if (rows < result_rows_) hand_over_zeros<T>(launch, {rows, result_rows_}, result_columns_, split_.parts());
}

template <class T>
PostOpSupport BlockedProduct<T>::post_op_support() const {
  return std::is_same_v<T, float> && split_.slices == 1 && applies_post_ops() ? PostOpSupport::Whole
                                                                              : PostOpSupport::None;
}

template <class T>
void BlockedProduct<T>::add_partial_results(const Launch& launch, T* partials, int64_t live_rows) const {
  const int64_t size = result_rows_ * result_columns_;
  const int64_t step = ceil_div(cache_sizes().l1 / 2, result_columns_ * int64_t{sizeof(T)});
  const int parts = parts_for(kPartialCost * static_cast<double>(size * split_.slices) / 4, split_.parts());
  launch.run_parts(parts, [&](int part) HWY_ATTR {
    const Range mine = share(live_rows, parts, part);
    for (int64_t row = mine.begin; row < mine.end; row += step) {
      const Range rows{row, std::min(mine.end, row + step)};
      T* const total = partials + row * result_columns_;
      for (int other = 1; other < split_.slices; ++other) {
        for (int64_t i = 0; i < rows.size() * result_columns_; ++i) total[i] += total[other * size + i];
      }
      launch.sink->accept(part, total, result_columns_, rows, {0, result_columns_});
    }
  });
}

// Packed ahead, B is [group][slice][panel][depth][column].
template <class T>
int64_t BlockedProduct<T>::packed_offset(const BlockOfB& block) const {
  const int64_t before = (block.group * shape_.slices + block.slice) * panels_size(shape_.columns);
  return (before + panels_size(block.columns.begin)) * packed_size();
}

template <class T>
int64_t BlockedProduct<T>::packed_bytes() const {
  return shape_.packs_ahead ? packed_offset({shape_.groups, 0, {0, 0}}) : 0;
}

template <class T>
void BlockedProduct<T>::pack(const void* weight, void* packed, const Threads& threads) const {
  const int64_t cuts = ceil_div(threads.count(), shape_.groups * shape_.slices);
  const int64_t width = std::min(block_columns_, round_up(ceil_div(shape_.columns, cuts), nr()));
  const int64_t blocks = ceil_div(shape_.columns, width);
  const int64_t total = shape_.groups * shape_.slices * blocks;
  const auto parts = static_cast<int>(std::min<int64_t>(threads.count(), total));
  threads.run(parts, [&](int part) HWY_ATTR {
    const Storage values = allocate_scratch(scratch_values_ * int64_t{sizeof(T)});
    ProductScratch<T> scratch{static_cast<T*>(values.get()), nullptr, {}};
    const Storage wide = packs_short() ? allocate_scratch(panels_size(width) * int64_t{sizeof(T)}) : nullptr;
    const Range mine = share(total, parts, part);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const int64_t column = i % blocks * width;
      const BlockOfB block{i / blocks / shape_.slices, i / blocks % shape_.slices,
                           Range{column, std::min(shape_.columns, column + width)}};
      void* const to = static_cast<char*>(packed) + packed_offset(block);
      T* const panels = static_cast<T*>(wide ? wide.get() : to);
      open_b(weight, block, panels, scratch);
      if (wide) write_block(panels, 0, to, micro_kernel_.b, {0, 1}, 1, panels_size(block.columns.size()));
    }
  });
}

template <class T>
void hand_over_zeros(const Launch& launch, Range rows, int64_t columns, int most_parts) {
  const int64_t step = ceil_div(cache_sizes().l1 / 2, columns * int64_t{sizeof(T)});
  const int parts = parts_for(4 * static_cast<double>(rows.size() * columns), most_parts);
  Sink& sink = *launch.sink;
  launch.run_parts(parts, [&](int part) HWY_ATTR {
    const Storage storage = allocate_scratch(step * columns * int64_t{sizeof(T)});
    T* const block = static_cast<T*>(storage.get());
    const Range mine = shifted(share(rows.size(), parts, part), rows.begin);
    for (int64_t row = mine.begin; row < mine.end; row += step) {
      const int64_t height = std::min(step, mine.end - row);
      std::fill_n(block, height * columns, T{0});
      for (int64_t r = 0; sink.post_ops && r < height; ++r) {
        const PostOps post_ops = sink.post_ops->from(row + r, 0);
        for (int64_t c = 0; c < columns; ++c) block[r * columns + c] = post_ops.of_zero(c);
      }
      sink.accept(part, block, columns, {row, row + height}, {0, columns});
    }
  });
}

template void hand_over_zeros<float>(const Launch&, Range, int64_t, int);
template class BlockedProduct<float>;
template class BlockedProduct<double>;

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
