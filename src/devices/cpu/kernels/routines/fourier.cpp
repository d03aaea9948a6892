// Stockham's fast Fourier transform, on a block of lines with a row for each position. Vectors run along the rows, and
// after each pass also over the transforms that it has split off, so one long line fills them too.
#include <array>
#include <complex>
#include <numbers>

#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/machine.h"
#include "graph/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// exp(-2 pi i k / length). A long table is kept as two short ones.
class Twiddles {
 public:
  explicit Twiddles(int64_t length) {
    const auto turn = [&](int64_t k) {
      return std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(k) / static_cast<double>(length));
    };
    for (int64_t k = 0; k < std::min(length, kLow); ++k) low_.push_back(turn(k));
    for (int64_t k = 0; k < length; k += kLow) high_.push_back(turn(k));
  }

  HWY_INLINE std::complex<double> operator[](int64_t k) const {
    if (k < kLow) return low_[k];
    const std::complex<double> a = low_[k % kLow];
    const std::complex<double> b = high_[k / kLow];
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  }

 private:
  static constexpr int64_t kLow = 4096;
  std::vector<std::complex<double>> low_, high_;
};

template <class T>
struct Planes {
  T* re;
  T* im;

  Planes operator+(int64_t offset) const { return {re + offset, im + offset}; }
  // The inverse transform is the forward one with the parts swapped.
  Planes swapped_if(bool is_wanted) const { return is_wanted ? Planes{im, re} : *this; }
};

template <class T>
struct ComplexVector {
  // An implicit constructor would be compiled without the target's instructions.
  HWY_INLINE ComplexVector() {}  // NOLINT(modernize-use-equals-default)
  HWY_INLINE ComplexVector(Vec<T> re, Vec<T> im) : re(re), im(im) {}

  Vec<T> re, im;

  static HWY_INLINE ComplexVector of(std::complex<double> z) {
    return {splat(static_cast<T>(z.real())), splat(static_cast<T>(z.imag()))};
  }
  static HWY_INLINE ComplexVector of(Planes<T> row, auto s) { return {s.of(row.re), s.of(row.im)}; }
  HWY_INLINE void put(Planes<T> row, auto s) const {
    s.put(re, row.re);
    s.put(im, row.im);
  }

  HWY_INLINE ComplexVector operator+(ComplexVector b) const { return {hn::Add(re, b.re), hn::Add(im, b.im)}; }
  HWY_INLINE ComplexVector operator-(ComplexVector b) const { return {hn::Sub(re, b.re), hn::Sub(im, b.im)}; }
  HWY_INLINE ComplexVector operator*(ComplexVector b) const {
    return {hn::NegMulAdd(im, b.im, hn::Mul(re, b.re)), hn::MulAdd(im, b.re, hn::Mul(re, b.im))};
  }
  HWY_INLINE ComplexVector plus_scaled(ComplexVector b, T factor) const {
    return {hn::MulAdd(b.re, splat(factor), re), hn::MulAdd(b.im, splat(factor), im)};
  }
  HWY_INLINE ComplexVector over_i() const { return {im, hn::Neg(re)}; }
  HWY_INLINE ComplexVector conjugate() const { return {re, hn::Neg(im)}; }
};

// Takes kRadix rows, `from_pitch` apart, to neighbouring ones. With a kRadix of 0 it is any odd number of them.
template <class T, int kRadix>
struct Butterfly {
  using Z = ComplexVector<T>;
  static constexpr int kMost = kRadix != 0 ? kRadix : routines::kLargestRadix;

  int64_t any_radix, from_pitch, to_pitch;
  Planes<T> from, to;
  bool is_turned;
  std::array<std::complex<T>, kMost> roots;
  Z turns[kMost];

  HWY_INLINE int64_t radix() const { return kRadix != 0 ? kRadix : any_radix; }
  HWY_INLINE Z in(int64_t k, auto s) const { return Z::of(from + k * from_pitch, s); }
  HWY_INLINE void out(int64_t k, Z value, auto s) const {
    (k > 0 && is_turned ? value * turns[k] : value).put(to + k * to_pitch, s);
  }

  HWY_INLINE void operator()(auto s) const {
    if constexpr (kRadix == 2) {
      const Z a = in(0, s), b = in(1, s);
      out(0, a + b, s);
      out(1, a - b, s);
    } else if constexpr (kRadix == 4) {
      const Z a = in(0, s), b = in(1, s), c = in(2, s), d = in(3, s);
      out(0, (a + c) + (b + d), s);
      out(1, (a - c) + (b - d).over_i(), s);
      out(2, (a + c) - (b + d), s);
      out(3, (a - c) - (b - d).over_i(), s);
    } else {  // opposite rows share their cosines
      Z sums[kMost / 2 + 1], gaps[kMost / 2 + 1];
      const Z first = in(0, s);
      Z total = first;
      for (int64_t j = 1; j <= radix() / 2; ++j) {
        const Z a = in(j, s), b = in(radix() - j, s);
        sums[j] = a + b;
        gaps[j] = a - b;
        total = total + sums[j];
      }
      out(0, total, s);
      for (int64_t k = 1; k <= radix() / 2; ++k) {
        Z even = first, odd = Z::of(0);
        for (int64_t j = 1, root = k; j <= radix() / 2; ++j, root += root + k < radix() ? k : k - radix()) {
          even = even.plus_scaled(sums[j], roots[root].real());
          odd = odd.plus_scaled(gaps[j], roots[root].imag());
        }
        out(k, even - odd.over_i(), s);
        out(radix() - k, even + odd.over_i(), s);
      }
    }
  }
};

template <class T, int kRadix>
void fourier_pass(Planes<T> x, Planes<T> y, int64_t radix, int64_t count, int64_t pitch, const Twiddles& twiddles,
                  int64_t step) {
  Butterfly<T, kRadix> butterfly{radix, count * pitch, pitch, x, y, false, {}, {}};
  for (int64_t k = 0; k < butterfly.radix(); ++k) butterfly.roots[k] = twiddles[k * count * step];
  for (int64_t p = 0; p < count; ++p) {
    for (int64_t k = 1; k < butterfly.radix(); ++k) butterfly.turns[k] = ComplexVector<T>::of(twiddles[p * k * step]);
    butterfly.from = x + p * pitch;
    butterfly.to = y + p * radix * pitch;
    butterfly.is_turned = p > 0;
    for_each_stretch<T>(pitch, butterfly);
  }
}

template <class T>
class LineTransform {
 public:
  LineTransform(const RoutineCall& call, const Twiddles& twiddles, int64_t length, int64_t width)
      : twiddles_(twiddles),
        is_inverse_(call.option(1) != 0),
        takes_real_(call.in.size() == 1),
        gives_real_(call.out.size() == 1),
        points_(takes_real_ || gives_real_ ? length / 2 : length),
        plane_(round_up((points_ + 1) * width, kLanes<T>) + kLanes<T>),
        memory_(4 * plane_) {}

  void run(const Lines::Tile& tile) {
    width_ = tile.width;
    data_ = {memory_.get(), memory_.get() + plane_};
    spare_ = data_ + 2 * plane_;
    const Lines::Bundle* const results = &tile.of[takes_real_ ? 1 : 2];
    takes_real_ ? read_in_turns(tile.of[0], points_) : read(tile.of[0], tile.of[1], points_ + (gives_real_ ? 1 : 0));
    if (gives_real_) mix_halves();
    transform();
    if (takes_real_) mix_halves();
    gives_real_ ? write_in_turns(results[0], points_) : write(results[0], results[1], points_ + (takes_real_ ? 1 : 0));
  }

 private:
  // Complex numbers as they lie in a tensor, line after line.
  static bool are_interleaved(const Lines::Bundle& re, const Lines::Bundle& im) {
    return re.data != nullptr && im.data == static_cast<T*>(re.data) + 1 && re.along == 2 && im.along == 2 &&
           re.across == im.across;
  }

  void read(const Lines::Bundle& re, const Lines::Bundle& im, int64_t count) const {
    if (are_interleaved(re, im)) return read_in_turns({re.data, re.dtype, 1, re.across}, count);
    read_lines(re, data_.re, count, width_);
    read_lines(im, data_.im, count, width_);
  }
  void write(const Lines::Bundle& re, const Lines::Bundle& im, int64_t count) const {
    if (are_interleaved(re, im)) return write_in_turns({re.data, re.dtype, 1, re.across}, count);
    if (re.data != nullptr) write_lines(data_.re, re, count, width_);
    if (im.data != nullptr) write_lines(data_.im, im, count, width_);
  }

  // Even positions are real parts, and odd ones imaginary.
  void read_in_turns(const Lines::Bundle& lines, int64_t count) const {
    read_lines(lines, spare_.re, 2 * count, width_);
    read_lines({spare_.re, lines.dtype, 2 * width_, 1}, data_.re, count, width_);
    read_lines({spare_.re + width_, lines.dtype, 2 * width_, 1}, data_.im, count, width_);
  }
  void write_in_turns(const Lines::Bundle& lines, int64_t count) const {
    write_lines(data_.re, {spare_.re, lines.dtype, 2 * width_, 1}, count, width_);
    write_lines(data_.im, {spare_.re + width_, lines.dtype, 2 * width_, 1}, count, width_);
    write_lines(spare_.re, lines, 2 * count, width_);
  }

  void transform() {
    int64_t step = takes_real_ || gives_real_ ? 2 : 1;
    for (int64_t left = points_, pitch = width_; left > 1; std::swap(data_, spare_)) {
      int64_t radix = left % 4 == 0 ? 4 : 2;
      while (left % radix != 0) ++radix;
      constexpr std::array kPasses{fourier_pass<T, 2>, fourier_pass<T, 3>, fourier_pass<T, 4>, fourier_pass<T, 5>,
                                   fourier_pass<T, 0>};
      left /= radix;
      kPasses[std::min<int64_t>(radix - 2, 4)](data_.swapped_if(is_inverse_), spare_.swapped_if(is_inverse_), radix,
                                               left, pitch, twiddles_, step);
      pitch *= radix;
      step *= radix;
    }
  }

  // Between the spectrum of a real line, and that of its even and odd positions taken as complex numbers.
  void mix_halves() {
    using Z = ComplexVector<T>;
    if (gives_real_) {
      for (const int64_t k : {int64_t{0}, points_}) std::fill_n(data_.im + k * width_, width_, T{});
    }
    for (int64_t k = 0, rows = points_ + (takes_real_ ? 1 : 0); k < rows; ++k) {
      const Z turn = gives_real_ ? Z::of(-std::conj(twiddles_[k])) : Z::of(k == points_ ? -1 : twiddles_[k]);
      const int64_t own = k == points_ ? 0 : k;
      const int64_t opposite = takes_real_ && k == 0 ? 0 : points_ - k;
      for_each_stretch<T>(width_, [&](auto s) HWY_ATTR {
        const Z a = Z::of(data_ + own * width_, s);
        const Z b = Z::of(data_ + opposite * width_, s).conjugate();
        const Z mixed = (a + b) + ((a - b) * turn).over_i();
        (gives_real_ ? mixed : Z::of(0).plus_scaled(mixed, T{0.5})).put(spare_ + k * width_, s);
      });
    }
    std::swap(data_, spare_);
  }

  const Twiddles& twiddles_;
  bool is_inverse_, takes_real_, gives_real_;
  int64_t points_;  // of the complex transform
  int64_t plane_;
  Scratch<T> memory_;
  int64_t width_ = 0;
  Planes<T> data_{}, spare_{};
};

template <class T>
void transform_lines(const RoutineCall& call) {
  const int64_t axis = call.option(0);
  const int64_t length = std::max(call.in[0].sizes()[axis], call.out[0].sizes()[axis]);
  std::vector<const Tensor*> operands;
  for (const auto* side : {&call.in, &call.out}) {
    for (const Tensor& tensor : *side) operands.push_back(&tensor);
  }
  const Lines lines(operands, axis);
  // The last length's table is kept, since sines cost more than a short transform.
  thread_local std::pair<int64_t, std::shared_ptr<const Twiddles>> last;
  if (last.first != length) last = {length, std::make_shared<const Twiddles>(length)};
  const std::shared_ptr<const Twiddles> twiddles = last.second;
  const int64_t line_bytes = 4 * length * int64_t{sizeof(T)};
  const int64_t least = line_bytes * kLanes<T> > 2 * cache_sizes().l2 ? 1 : kLanes<T>;
  const int64_t width = lines.width_for(least, cache_sizes().l1 / line_bytes, call.threads.count());
  call.share_out(lines.tile_count(width), 16.0 * static_cast<double>(width * length), [&](Range tiles) HWY_ATTR {
    LineTransform<T> transform(call, *twiddles, length, width);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) transform.run(lines.tile(index, width));
  });
}

}  // namespace

void run_fourier(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) { transform_lines<T>(call); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
