// Gather and Scatter. Positions are taken in batches: first their indices are checked and turned into offsets, then a
// loop for the dtype moves an element, or a whole row, for each.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/element.h"
#include "core/memory.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/sliding.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBatch = 256;

// An axis of the positions. "Values" are the output of a gather or the updates of a scatter.
struct PositionAxis {
  int64_t size = 1;
  int64_t table = 0;  // these three are strides
  int64_t values = 0;
  Dims indices;

  bool keeps_indices() const {
    return std::ranges::all_of(indices, [](int64_t stride) { return stride == 0; });
  }
  bool continues(const PositionAxis& inner) const {
    const auto follows = [&](int64_t outer_stride, int64_t stride) { return outer_stride == stride * inner.size; };
    return follows(table, inner.table) && follows(values, inner.values) &&
           std::ranges::equal(indices, inner.indices, follows);
  }
};

// The offsets at which rows start.
struct Batch {
  std::array<int64_t, kBatch> table;
  std::array<int64_t, kBatch> values;
  int64_t count;
};

using Mover = void (*)(void* table, void* values, const Batch& batch, const PositionAxis& row);

template <int64_t kBytes, bool kIntoTable>
void copy_rows(void* table, void* values, const Batch& batch, const PositionAxis& row) {
  const auto copy = [=](int64_t table_offset, int64_t value_offset, int64_t count) {
    char* const entry = static_cast<char*>(table) + table_offset * kBytes;
    char* const value = static_cast<char*>(values) + value_offset * kBytes;
    std::memcpy(kIntoTable ? entry : value, kIntoTable ? value : entry, count * kBytes);
  };
  const auto [length, table_step, value_step] = std::array{row.size, row.table, row.values};
  const int64_t count = batch.count;
  for (int64_t i = 0; length == 1 && i < count; ++i) copy(batch.table[i], batch.values[i], 1);
  for (int64_t i = 0; length > 1 && i < count; ++i) {
    if (table_step == 1 && value_step == 1) {
      copy(batch.table[i], batch.values[i], length);
    } else {
      for (int64_t j = 0; j < length; ++j) copy(batch.table[i] + j * table_step, batch.values[i] + j * value_step, 1);
    }
  }
}

template <bool kIntoTable>
Mover copier(DType dtype) {
  constexpr std::array<Mover, 4> kBySize{copy_rows<1, kIntoTable>, copy_rows<2, kIntoTable>, copy_rows<4, kIntoTable>,
                                         copy_rows<8, kIntoTable>};
  return kBySize[std::countr_zero(static_cast<uint64_t>(size_of(dtype)))];
}

[[noreturn]] void refuse_index(int64_t index, int64_t size, bool wraps_negative) {
  fail(ErrorKind::Index, "index ", index, " is out of range for an axis of size ", size, ": expected ",
       wraps_negative ? -size : 0, " to ", size - 1);
}

// Integers wrap, and NaN wins a maximum or minimum.
template <prim::Combine kCombine, class Entry, class Update>
HWY_INLINE Entry updated(Entry entry, Update update) {
  using Number = std::conditional_t<std::is_floating_point_v<Entry>, Entry, int64_t>;
  using Wrapping = std::conditional_t<std::is_floating_point_v<Entry>, Entry, uint64_t>;
  const auto a = convert<Number>(entry);
  const auto b = convert<Number>(update);
  if constexpr (kCombine == prim::Combine::Add) {
    return convert<Entry>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  } else if constexpr (kCombine == prim::Combine::Multiply) {
    return convert<Entry>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  } else {
    return convert<Entry>((kCombine == prim::Combine::Max ? b > a : b < a) || std::isnan(b) ? b : a);
  }
}

template <prim::Combine kCombine, class Entry, class Update>
void combine_rows(void* table, void* values, const Batch& batch, const PositionAxis& row) {
  const auto [length, table_step, value_step] = std::array{row.size, row.table, row.values};
  const int64_t count = batch.count;
  for (int64_t i = 0; length == 1 && i < count; ++i) {
    Entry& entry = static_cast<Entry*>(table)[batch.table[i]];
    entry = updated<kCombine>(entry, static_cast<const Update*>(values)[batch.values[i]]);
  }
  for (int64_t i = 0; length > 1 && i < count; ++i) {
    Entry* const entries = static_cast<Entry*>(table) + batch.table[i];
    const Update* const updates = static_cast<const Update*>(values) + batch.values[i];
    int64_t j = 0;
    if constexpr (kCombine == prim::Combine::Add && std::is_floating_point_v<Update>) {
      if (table_step == 1 && value_step == 1) {
        for (; j + kLanes<Entry> <= length; j += kLanes<Entry>) {
          store(hn::Add(load(entries + j), load(updates + j)), entries + j);
        }
      }
    }
    for (; j < length; ++j)
      entries[j * table_step] = updated<kCombine>(entries[j * table_step], updates[j * value_step]);
  }
}

// A table of short floats is combined in float32, so that many small updates are not rounded away one by one.
Mover combiner(DType dtype, prim::Combine combine) {
  return visit_dtype(dtype, [&]<class Update>(Update) -> Mover {
    using Entry = std::conditional_t<kIsShortFloat<Update>, float, Update>;
    using enum prim::Combine;
    if (combine == Add) return combine_rows<Add, Entry, Update>;
    if (combine == Multiply) return combine_rows<Multiply, Entry, Update>;
    return combine == Max ? combine_rows<Max, Entry, Update> : combine_rows<Min, Entry, Update>;
  });
}

class Indexer final : public Kernel {
 public:
  // `combine` is null for a gather.
  Indexer(const KernelRequest& request, const prim::Indexing& indexing, const prim::Combine* combine)
      : scatters_(combine != nullptr),
        wraps_negative_(indexing.wraps_negative),
        dtype_(request.outputs[0].dtype),
        first_index_(scatters_ ? 2 : 1),
        table_((scatters_ ? request.outputs[0] : request.inputs[0]).access.layout()) {
    const bool combines = scatters_ && *combine != prim::Combine::Replace;
    widens_ = combines && is_short_float(dtype_);
    mover_ = combines ? combiner(dtype_, *combine) : scatters_ ? copier<true>(dtype_) : copier<false>(dtype_);
    const Dims strides = widens_ ? Layout::contiguous(table_.sizes).strides : table_.strides;
    for (const int64_t axis : indexing.indexed) indexed_.push_back({table_.sizes[axis], strides[axis]});

    const Layout values = (scatters_ ? request.inputs[1] : request.outputs[0]).access.layout();
    std::vector<PositionAxis> axes;
    for (size_t d = 0; d < values.sizes.size(); ++d) {
      if (values.sizes[d] == 1) continue;
      axes.push_back({values.sizes[d], indexing.walks[d] < 0 ? 0 : strides[indexing.walks[d]], values.strides[d], {}});
      for (size_t j = 0; j < indexed_.size(); ++j) {
        axes.back().indices.push_back(request.inputs[first_index_ + j].access.layout().strides[d]);
      }
    }
    arrange(std::move(axes));
    // An element that has its own index costs about as much as a row of sixteen.
    divide(parts_for(static_cast<double>(rows_) * static_cast<double>(16 + row_.size), request.threads));
  }

  std::string name() const override { return text(scatters_ ? "scatter" : "gather", row_.size > 1 ? " rows" : ""); }

  void run(const Launch& launch) const override {
    const Storage wide = widens_ ? allocate(byte_count(table_.sizes, DType::F32)) : nullptr;
    void* table = scatters_ ? launch.outputs[0] : launch.inputs[0];
    if (widens_) table = wide.get();
    if (widens_) convert_table(launch.outputs[0], static_cast<float*>(table), true);
    launch.threads.run(parts_, [&](int part) { run_part(launch, table, part); });
    if (widens_) convert_table(launch.outputs[0], static_cast<float*>(table), false);
  }

 private:
  // Positions that differ on an axis which walks the table never meet, so a scatter may take such an axis in any place.
  // Its other axes keep their order.
  void arrange(std::vector<PositionAxis> axes) {
    if (!scatters_) {
      std::ranges::stable_sort(axes, std::greater(), [](const PositionAxis& axis) { return std::abs(axis.values); });
    } else {
      std::stable_partition(axes.begin(), axes.end(),
                            [](const PositionAxis& axis) { return axis.table != 1 || !axis.keeps_indices(); });
    }
    for (PositionAxis& axis : axes) {
      if (!axes_.empty() && axes_.back().continues(axis)) {
        axis.size *= axes_.back().size;
        axes_.pop_back();
      }
      axes_.push_back(std::move(axis));
    }
    if (!axes_.empty() && axes_.back().keeps_indices()) {
      row_ = axes_.back();
      axes_.pop_back();
    }
    if (axes_.empty()) axes_.push_back({1, 0, 0, Dims(indexed_.size())});
    for (const PositionAxis& axis : axes_) rows_ *= axis.size;
  }

  // Each entry of a scatter's table must belong to one part: by a walking axis, or else by the indices themselves.
  void divide(int parts) {
    constexpr int64_t kShortestOwnedRow = 64;  // every part reads every index, which only long rows repay
    parts_ = static_cast<int>(std::min<int64_t>(parts, rows_));
    if (!scatters_ || parts_ == 1) return;
    const auto outer_end = axes_.end() - (row_.size > 1 ? 0 : 1);
    const auto walking = std::max_element(axes_.begin(), outer_end, [](const auto& a, const auto& b) {
      return (a.table != 0) * a.size < (b.table != 0) * b.size;
    });
    const int64_t independent = walking != outer_end && walking->table != 0 ? walking->size : 1;
    by_owner_ = independent < parts_ && row_.size >= kShortestOwnedRow;
    if (by_owner_) return;
    parts_ = static_cast<int>(std::min<int64_t>(parts_, independent));
    if (parts_ == 1) return;
    std::rotate(axes_.begin(), walking, walking + 1);
    quantum_ = rows_ / independent;
  }

  void run_part(const Launch& launch, void* table, int part) const {
    void* const values = scatters_ ? launch.inputs[1] : launch.outputs[0];
    const PositionAxis& line = axes_.back();
    Dims index_offsets(indexed_.size());
    Batch batch;
    for (Range left = by_owner_ ? Range{0, rows_} : share(rows_, parts_, part, quantum_); left.size() > 0;) {
      batch.count = std::min({kBatch, left.size(), line.size - left.begin % line.size});
      int64_t table_offset = 0;
      int64_t value_offset = 0;
      std::ranges::fill(index_offsets, 0);
      int64_t rest = left.begin;
      for (auto axis = axes_.rbegin(); axis != axes_.rend(); rest /= axis->size, ++axis) {
        const int64_t at = rest % axis->size;
        table_offset += at * axis->table;
        value_offset += at * axis->values;
        for (size_t j = 0; j < indexed_.size(); ++j) index_offsets[j] += at * axis->indices[j];
      }
      left.begin += batch.count;
      if (!scatters_ && row_.size == 1 && indexed_.size() == 1) {
        constexpr std::array kBySize{&Indexer::gather_elements<1>, &Indexer::gather_elements<2>,
                                     &Indexer::gather_elements<4>, &Indexer::gather_elements<8>};
        const int64_t bytes = size_of(dtype_);
        (this->*kBySize[std::countr_zero(static_cast<uint64_t>(bytes))])(
            static_cast<const char*>(table) + table_offset * bytes,
            static_cast<const int64_t*>(launch.inputs[first_index_]) + index_offsets[0],
            static_cast<char*>(values) + value_offset * bytes, batch.count);
        continue;
      }

      const auto [count, table_step, value_step] = std::array{batch.count, line.table, line.values};
      for (int64_t i = 0; i < count; ++i) {
        batch.table[i] = table_offset + i * table_step;
        batch.values[i] = value_offset + i * value_step;
      }
      for (size_t j = 0; j < indexed_.size(); ++j) {
        add_indices(static_cast<const int64_t*>(launch.inputs[first_index_ + j]) + index_offsets[j], line.indices[j],
                    indexed_[j], batch);
      }
      if (by_owner_) keep_owned(part, batch);
      mover_(table, values, batch, row_);
    }
  }

  void add_indices(const int64_t* indices, int64_t step, Run axis, Batch& batch) const {
    const int64_t lowest = wraps_negative_ ? -axis.size : 0;
    int64_t least = 0;
    int64_t most = 0;
    const int64_t count = batch.count;
    WEFT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = indices[i * step];
      least = index < least ? index : least;
      most = index > most ? index : most;
      // Unsigned, since a bad index is refused only below.
      batch.table[i] = static_cast<int64_t>(batch.table[i] +
                                            static_cast<uint64_t>(index < 0 ? index + axis.size : index) * axis.stride);
    }
    if (least < lowest || most >= axis.size) refuse_index(least < lowest ? least : most, axis.size, wraps_negative_);
  }

  // Where each element has one index of its own, writing its offsets down would cost as much as moving it.
  template <int64_t kBytes>
  void gather_elements(const char* table, const int64_t* indices, char* values, int64_t count) const {
    const PositionAxis& line = axes_.back();
    const auto [size, stride] = indexed_[0];
    const auto [table_step, index_step, value_step] = std::array{line.table, line.indices[0], line.values};
    for (int64_t i = 0; i < count; ++i) {
      int64_t index = indices[i * index_step];
      if (HWY_UNLIKELY(static_cast<uint64_t>(index) >= static_cast<uint64_t>(size))) {
        if (!wraps_negative_ || index >= size || index < -size) refuse_index(index, size, wraps_negative_);
        index += size;
      }
      std::memcpy(values + i * value_step * kBytes, table + (i * table_step + index * stride) * kBytes, kBytes);
    }
  }

  // Rows are equal or disjoint, so a hash of where one starts gives it one owner.
  void keep_owned(int part, Batch& batch) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    int64_t kept = 0;
    for (int64_t i = 0; i < batch.count; ++i) {
      const uint64_t owner = (static_cast<uint64_t>(batch.table[i]) * kGoldenRatio >> 32) * parts_ >> 32;
      batch.table[kept] = batch.table[i];
      batch.values[kept] = batch.values[i];
      kept += owner == static_cast<uint64_t>(part) ? 1 : 0;
    }
    batch.count = kept;
  }

  void convert_table(void* narrow, float* wide, bool widen) const {
    Axis outer = Access::of(table_).joined(0, table_.sizes.size());
    const Run inner = outer.empty() ? Run{1, 1} : outer.back();
    if (!outer.empty()) outer.pop_back();
    for (int64_t i = 0, count = axis_size(outer); i < count; ++i, wide += inner.size) {
      char* const line = static_cast<char*>(narrow) + axis_offset(outer, i) * size_of(dtype_);
      widen ? read_block(line, dtype_, {0, inner.stride}, wide, 0, 1, inner.size)
            : write_block(wide, 0, line, dtype_, {0, inner.stride}, 1, inner.size);
    }
  }

  bool scatters_;
  bool wraps_negative_;
  DType dtype_;
  size_t first_index_;
  Layout table_;
  bool widens_;
  Mover mover_;
  std::vector<Run> indexed_;
  std::vector<PositionAxis> axes_;  // outermost first; a batch runs along the last
  PositionAxis row_;                // no index changes along it
  int64_t rows_ = 1;
  int parts_ = 1;
  int64_t quantum_ = 1;
  bool by_owner_ = false;
};

}  // namespace

std::unique_ptr<Kernel> make_indexing(const KernelRequest& request) {
  const auto is_empty = [](const OperandSpec& operand) { return element_count(operand.access.sizes()) == 0; };
  if (std::ranges::any_of(request.inputs, is_empty) || is_empty(request.outputs[0])) return nullptr;
  if (const auto* gather = std::get_if<prim::Gather>(&request.primitive)) {
    return std::make_unique<Indexer>(request, gather->indexing, nullptr);
  }
  const auto& scatter = std::get<prim::Scatter>(request.primitive);
  return std::make_unique<Indexer>(request, scatter.indexing, &scatter.combine);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
