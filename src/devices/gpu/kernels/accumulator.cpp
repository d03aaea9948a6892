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

// In pairs. The counts within them are constants, so moments take one division in all.
void Accumulator::add_all(Name total, Name terms, int64_t count) const {
  Names level;
  for (int64_t i = 0; i < count; ++i) level.push_back(of(fill("$0[$1]", {terms, i})));
  for (; count > 1; count /= 2) {
    for (int64_t i = 0; i < count / 2; ++i) level[i] = combined(level[2 * i], level[2 * i + 1]);
  }
  w_.add("$0 = $1;", {total, combined(total, level[0])});
}

void Accumulator::add_to_each(Name totals, Name terms, int64_t count) const {
  // A compiler that sees that the counts are equal divides once.
  const std::string seen = is_moments() ? w_.let(w_.type(dtype_), "$0[0].count", {totals}) : "";
  w_.repeat("item", count);
  if (is_moments()) w_.add("$0[item].count = $1;", {totals, seen});
  w_.add("$0[item] = $1;\n}", {totals, combined(totals + "[item]", of(terms + "[item]"))});
}

void Accumulator::combine_lanes(Name total) const {
  const std::string all = shared();
  const int64_t subgroup = w_.target().dialect->subgroup_size;
  if (subgroup == 1 || subgroup > w_.target().group_size()) {
    w_.add("$0[THREAD] = $1;\nBARRIER;\nfor (I gap = lanes >> 1; gap > 0; gap >>= 1) {\nif (lane < gap) {",
           {all, total});
    w_.add("$0[THREAD] = $2;\n}\nBARRIER;\n}\n$1 = $0[THREAD - lane * lane_step];\nBARRIER;",
           {all, total, combined(all + "[THREAD]", all + "[THREAD + gap * lane_step]")});
    return;
  }
  // Both threads of a pair put the lower one's total first, and so get the same bits.
  w_.add("for (I gap = lane_step; gap < lesser(lanes * lane_step, SUBGROUP_SIZE); gap *= 2) {\n$0 other;", {type_});
  for (Name field : fields()) w_.add("other$1 = shuffle_xor($0$1, gap);", {total, field});
  w_.add("const $0 lower = THREAD & gap ? other : $1, upper = THREAD & gap ? $1 : other;", {type_, total});
  w_.add("$0 = $1;\n}", {total, combined("lower", "upper")});
  w_.add(R"(if (lanes > 1 && lanes * lane_step > SUBGROUP_SIZE) {
const I gap = greater(lane_step, SUBGROUP_SIZE), span = lanes * lane_step, lowest = THREAD & ~(span - gap);
$0[THREAD] = $1;
BARRIER;
$1 = $0[lowest];
for (I other = gap; other < span; other += gap) {)",
         {all, total});
  w_.add("$0 = $1;\n}\nBARRIER;\n}", {total, combined(total, all + "[lowest + other]")});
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
