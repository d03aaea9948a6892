#include "devices/gpu/kernels/accumulator.h"

#include "core/error.h"

namespace weft::gpu {
namespace {

// Merged as by Chan, Golub and LeVeque. $0 is the compute type.
constexpr std::string_view kMomentsSource = R"(typedef struct { $0 count, mean, squares; } Moments_$0;
FUNCTION Moments_$0 make_Moments_$0($0 count, $0 mean) {
  Moments_$0 made = {count, mean, 0};
  return made;
}
FUNCTION Moments_$0 merge_Moments_$0(Moments_$0 a, Moments_$0 b) {
  const $0 count = a.count + b.count, gap = b.mean - a.mean, share = count > 0 ? b.count / count : 0;
  a.squares += b.squares + gap * (a.count * share) * gap;
  a.mean = isfinite(gap) ? a.mean + gap * share : a.mean + b.mean;
  a.count = count;
  return a;
}
)";

}  // namespace

Accumulator::Accumulator(Writer& w, prim::Reduction kind, DType dtype)
    : w_(w), kind_(kind), dtype_(dtype), type_(w.type(dtype)) {
  if (!is_moments()) return;
  if (!is_float(dtype)) fail(ErrorKind::Unsupported, "got ", dtype, " for a mean and variance, expected floats");
  w.define(fill(kMomentsSource, {type_}));
  type_ = "Moments_" + type_;
}

Names Accumulator::fields() const { return is_moments() ? Names{".count", ".mean", ".squares"} : Names{""}; }

std::string Accumulator::empty() const {
  if (is_moments()) return fill("make_$0(0, 0)", {type_});
  if (kind_ == prim::Reduction::Max) return is_integer(dtype_) ? "LOWEST_I64" : "-INFINITE";
  if (kind_ == prim::Reduction::Min) return is_integer(dtype_) ? "HIGHEST_I64" : "INFINITE";
  return kind_ == prim::Reduction::Product ? "1" : "0";
}

std::string Accumulator::of(const std::string& value) const {
  return is_moments() ? fill("make_$0(1, $1)", {type_, value}) : value;
}

std::string Accumulator::combined(const std::string& a, const std::string& b) const {
  constexpr std::string_view kFunctions[] = {"add", "mul", "maximum", "minimum"};
  if (is_moments()) return w_.let(type_, "merge_$0($1, $2)", {type_, a, b});
  return w_.apply(kFunctions[static_cast<size_t>(kind_)], dtype_, {a, b});
}

std::string Accumulator::output(const std::string& total, int index) const {
  if (!is_moments()) return total;
  // Deviations from an infinite mean are NaN.
  return fill(index == 0 ? "$0.mean" : "$0.squares + ($0.mean - $0.mean)", {total});
}

std::string Accumulator::shared() const {
  std::string array = "shared_" + type_;
  w_.share(array, type_, size_of(w_.compute(dtype_)) * std::ssize(fields()), w_.target().group_size());
  return array;
}

}  // namespace weft::gpu
