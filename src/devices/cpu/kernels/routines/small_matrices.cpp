// LU, Cholesky and triangular solves for batches of small matrices, with one matrix in each lane of a vector.
// Products are rounded before they are subtracted, as in linear_algebra/, so both find the same zero pivots.
#include <array>

#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/linear_algebra/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace small_matrices {

constexpr int64_t kLongestSide = 16;
constexpr int64_t kSmallestBatch = 4;

// Some entries of a batch of matrices, vectors or numbers, which has `batch_rank` axes.
struct Entries {
  size_t batch_rank;
  Range range;
};

// Element (r, c) of all the matrices is one vector.
template <class T>
class Interleaved {
 public:
  HWY_INLINE Vec<T> operator()(int64_t r, int64_t c) const { return load(lanes_[r][c].data()); }
  HWY_INLINE void set(int64_t r, int64_t c, Vec<T> value) { store(value, lanes_[r][c].data()); }

  // Lanes past the last entry repeat it.
  void read(const Tensor& from, Entries entries) {
    for (int64_t lane = 0; lane < kLanes<T>; ++lane) {
      for_each_element<T>(from, entries.batch_rank, std::min(entries.range.begin + lane, entries.range.end - 1),
                          [&](int64_t r, int64_t c, const T& element) { lanes_[r][c][lane] = element; });
    }
  }

  template <class Element = T>
  void write(const Tensor& to, Entries entries) const {
    for (int64_t lane = 0; lane < entries.range.size() && to.data != nullptr; ++lane) {
      for_each_element<Element>(
          to, entries.batch_rank, entries.range.begin + lane,
          [&](int64_t r, int64_t c, Element& element) { element = static_cast<Element>(lanes_[r][c][lane]); });
    }
  }

 private:
  template <class Element>
  static HWY_INLINE void for_each_element(const Tensor& tensor, size_t batch_rank, int64_t entry, const auto& visit) {
    const auto axis = [&](size_t d) {
      return d < tensor.sizes().size() ? Run{tensor.sizes()[d], tensor.strides()[d]} : Run{1, 0};
    };
    const Run down = axis(batch_rank);
    const Run across = axis(batch_rank + 1);
    auto* const first = static_cast<Element*>(batch_entry(tensor, batch_rank, entry));
    for (int64_t r = 0; r < down.size; ++r) {
      for (int64_t c = 0; c < across.size; ++c) visit(r, c, first[r * down.stride + c * across.stride]);
    }
  }

  HWY_ALIGN std::array<std::array<std::array<T, kLanes<T>>, kLongestSide>, kLongestSide> lanes_;
};

int64_t batch_size(const Tensor& a) { return element_count(a.sizes()) / a.sizes().back() / a.sizes().end()[-2]; }

bool suits_lanes(const RoutineCall& call) {
  const auto is_small = [](const Tensor& a) { return std::max(a.sizes().back(), a.sizes().end()[-2]) <= kLongestSide; };
  return std::ranges::all_of(call.in, is_small) && batch_size(call.in[0]) >= kSmallestBatch;
}

// Calls work(a, b, entries) for a vector's worth of entries at a time. `a` holds those of the first input.
void for_each_vector(const RoutineCall& call, const auto& work) {
  const Tensor& first = call.in[0];
  const int64_t count = batch_size(first);
  visit_float_type(first.dtype, [&]<class T>(T) HWY_ATTR {
    const int64_t vectors = ceil_div(count, kLanes<T>);
    const auto each = static_cast<double>(16 * element_count(first.sizes())) / static_cast<double>(vectors);
    call.share_out(vectors, each, [&](Range own) HWY_ATTR {
      const Scratch<Interleaved<T>> matrices(2);
      for (int64_t v = own.begin; v < own.end; ++v) {
        const Entries entries{first.sizes().size() - 2, {v * kLanes<T>, std::min(count, (v + 1) * kLanes<T>)}};
        matrices[0].read(first, entries);
        work(matrices[0], matrices[1], entries);
      }
    });
  });
}

template <class T>
void factorise_lu(Interleaved<T>& a, Interleaved<T>& swaps, int64_t rows, int64_t columns) {
  for (int64_t j = 0; j < std::min(rows, columns); ++j) {
    Vec<T> largest = hn::Abs(a(j, j));
    Vec<T> chosen = splat(static_cast<T>(j));
    for (int64_t r = j + 1; r < rows; ++r) {
      const auto wins = hn::Gt(hn::Abs(a(r, j)), largest);
      largest = hn::IfThenElse(wins, hn::Abs(a(r, j)), largest);
      chosen = hn::IfThenElse(wins, splat(static_cast<T>(r)), chosen);
    }
    swaps.set(j, 0, chosen);
    for (int64_t r = j + 1; r < rows; ++r) {
      const auto is_chosen = hn::Eq(chosen, splat(static_cast<T>(r)));
      for (int64_t c = 0; c < columns; ++c) {
        const Vec<T> own = a(j, c);
        a.set(j, c, hn::IfThenElse(is_chosen, a(r, c), own));
        a.set(r, c, hn::IfThenElse(is_chosen, own, a(r, c)));
      }
    }
    const Vec<T> pivot = hn::IfThenElse(hn::Eq(a(j, j), splat(T{})), splat(T{1}), a(j, j));
    for (int64_t r = j + 1; r < rows; ++r) {
      const Vec<T> factor = hn::Div(a(r, j), pivot);
      a.set(r, j, factor);
      for (int64_t c = j + 1; c < columns; ++c) a.set(r, c, hn::Sub(a(r, c), hn::Mul(factor, a(j, c))));
    }
  }
}

// Gives LAPACK's `info`. A lane that has failed keeps what it had then.
template <class T>
Vec<T> factorise_cholesky(Interleaved<T>& a, int64_t size) {
  const Vec<T> zero = splat(T{});
  Vec<T> failed = zero;
  for (int64_t j = 0; j < size; ++j) {
    const auto was_sound = hn::Eq(failed, zero);
    for (int64_t r = 0; r < j; ++r) a.set(r, j, zero);
    for (int64_t r = j; r < size; ++r) {
      Vec<T> rest = a(r, j);
      for (int64_t k = 0; k < j; ++k) rest = hn::Sub(rest, hn::Mul(a(r, k), a(j, k)));
      a.set(r, j, hn::IfThenElse(was_sound, rest, a(r, j)));
    }
    failed = hn::IfThenElse(hn::AndNot(hn::Gt(a(j, j), zero), was_sound), splat(static_cast<T>(j + 1)), failed);
    const auto is_sound = hn::Eq(failed, zero);
    const Vec<T> root = hn::Sqrt(a(j, j));
    a.set(j, j, hn::IfThenElse(is_sound, root, a(j, j)));
    for (int64_t r = j + 1; r < size; ++r) a.set(r, j, hn::IfThenElse(is_sound, hn::Div(a(r, j), root), a(r, j)));
  }
  return failed;
}

template <class T>
void substitute(const Interleaved<T>& l, Interleaved<T>& b, int64_t rows, int64_t columns, bool is_unit) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      Vec<T> rest = b(r, c);
      for (int64_t k = 0; k < r; ++k) rest = hn::Sub(rest, hn::Mul(l(r, k), b(k, c)));
      b.set(r, c, is_unit ? rest : hn::Div(rest, l(r, r)));
    }
  }
}

}  // namespace small_matrices

void run_batched_lu(const RoutineCall& call) {
  using namespace small_matrices;
  if (!suits_lanes(call)) return run_lu(call);
  for_each_vector(call, [&](auto& a, auto& swaps, Entries entries) HWY_ATTR {
    factorise_lu(a, swaps, call.in[0].sizes().end()[-2], call.in[0].sizes().back());
    a.write(call.out[0], entries);
    swaps.template write<int64_t>(call.out[1], entries);
  });
}

void run_batched_cholesky(const RoutineCall& call) {
  using namespace small_matrices;
  if (!suits_lanes(call)) return run_cholesky(call);
  for_each_vector(call, [&](auto& a, auto& info, Entries entries) HWY_ATTR {
    info.set(0, 0, factorise_cholesky(a, call.in[0].sizes().back()));
    a.write(call.out[0], entries);
    info.template write<int32_t>(call.out[1], entries);
  });
}

void run_batched_solve_lower(const RoutineCall& call) {
  using namespace small_matrices;
  if (!suits_lanes(call)) return run_solve_lower(call);
  for_each_vector(call, [&](auto& l, auto& b, Entries entries) HWY_ATTR {
    b.read(call.in[1], entries);
    substitute(l, b, call.in[1].sizes().end()[-2], call.in[1].sizes().back(), call.option(0) != 0);
    b.write(call.out[0], entries);
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
