// The common element-wise functions: alone in float32 and float64, and in the short float32 chains that models use
// most.
#include <map>
#include <string>

#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/kernels/simd/elementary.h"
#include "devices/cpu/kernels/simd/short_floats.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using math::constant;

template <class V>
HWY_INLINE auto is_zero(V x) {
  return hn::Eq(x, constant<V>(0));
}

template <class V>
HWY_INLINE V truth(hn::Mask<hn::DFromV<V>> mask) {
  return hn::IfThenElseZero(mask, constant<V>(1));
}

// x86's instructions give their second operand when either is NaN.
HWY_INLINE Vec<float> at_least(Vec<float> x, Vec<float> bound) {
  return HWY_ARCH_X86 ? hn::Max(bound, x) : hn::IfThenElse(hn::Lt(x, bound), bound, x);
}
HWY_INLINE Vec<float> at_most(Vec<float> x, Vec<float> bound) {
  return HWY_ARCH_X86 ? hn::Min(bound, x) : hn::IfThenElse(hn::Lt(bound, x), bound, x);
}

#define WEFT_STAGE(Type, name, operands, expression)                             \
  struct Type {                                                                  \
    static constexpr std::string_view kName = name;                              \
    static constexpr int kOperands = operands;                                   \
    template <class V>                                                           \
    static HWY_INLINE V apply(V x, [[maybe_unused]] V a, [[maybe_unused]] V b) { \
      return expression;                                                         \
    }                                                                            \
  }

WEFT_STAGE(Add, "add", 1, hn::Add(x, a));
WEFT_STAGE(Sub, "sub", 1, hn::Sub(x, a));
WEFT_STAGE(Mul, "mul", 1, hn::Mul(x, a));
WEFT_STAGE(Div, "div", 1, hn::Div(x, a));
WEFT_STAGE(Fma, "fma", 2, hn::MulAdd(x, a, b));
WEFT_STAGE(Maximum, "maximum", 1, maximum(x, a));
WEFT_STAGE(Minimum, "minimum", 1, minimum(x, a));
WEFT_STAGE(Where, "where", 2, hn::IfThenElse(is_zero(x), b, a));
WEFT_STAGE(Eq, "eq", 1, truth<V>(hn::Eq(x, a)));
WEFT_STAGE(Ne, "ne", 1, truth<V>(hn::Not(hn::Eq(x, a))));
WEFT_STAGE(Lt, "lt", 1, truth<V>(hn::Lt(x, a)));
WEFT_STAGE(Le, "le", 1, truth<V>(hn::Le(x, a)));
WEFT_STAGE(Gt, "gt", 1, truth<V>(hn::Gt(x, a)));
WEFT_STAGE(Ge, "ge", 1, truth<V>(hn::Ge(x, a)));
WEFT_STAGE(Outside, "outside", 2, truth<V>(hn::Or(hn::Le(x, a), hn::Ge(x, b))));
WEFT_STAGE(And, "logical_and", 1, truth<V>(hn::Not(hn::Or(is_zero(x), is_zero(a)))));
WEFT_STAGE(Or, "logical_or", 1, truth<V>(hn::Not(hn::And(is_zero(x), is_zero(a)))));
WEFT_STAGE(Not, "logical_not", 0, truth<V>(is_zero(x)));
WEFT_STAGE(Neg, "neg", 0, hn::Neg(x));
WEFT_STAGE(Abs, "abs", 0, hn::Abs(x));
WEFT_STAGE(Sign, "sign", 0, hn::Sub(truth<V>(hn::Gt(x, constant<V>(0))), truth<V>(hn::Lt(x, constant<V>(0)))));
WEFT_STAGE(Sqrt, "sqrt", 0, hn::Sqrt(x));
WEFT_STAGE(Rsqrt, "rsqrt", 0, hn::Div(constant<V>(1), hn::Sqrt(x)));
WEFT_STAGE(Reciprocal, "reciprocal", 0, hn::Div(constant<V>(1), x));
WEFT_STAGE(Floor, "floor", 0, hn::CopySign(hn::Floor(x), x));
WEFT_STAGE(Ceil, "ceil", 0, hn::CopySign(hn::Ceil(x), x));
WEFT_STAGE(Trunc, "trunc", 0, hn::CopySign(hn::Trunc(x), x));
WEFT_STAGE(Exp, "exp", 0, vector_exp(x));
WEFT_STAGE(Log, "log", 0, vector_log(x));
WEFT_STAGE(Tanh, "tanh", 0, vector_tanh(x));
WEFT_STAGE(Erf, "erf", 0, vector_erf(x));
WEFT_STAGE(Sigmoid, "sigmoid", 0, vector_sigmoid(x));
WEFT_STAGE(Rounded, "bfloat16", 0, rounded_to<BFloat16>(x));
WEFT_STAGE(LowerBound, "maximum", 1, at_least(x, a));
WEFT_STAGE(UpperBound, "minimum", 1, at_most(x, a));
#undef WEFT_STAGE

// The stage with a single value as its first operand, or as each of its two. A bound is never NaN.
template <class Stage, int kCount = 1>
struct By : Stage {};

template <class Stage>
constexpr int kSingles = 0;
template <class Stage, int kCount>
constexpr int kSingles<By<Stage, kCount>> = kCount;

using AtLeast = By<LowerBound>;
using AtMost = By<UpperBound>;

template <class T, class... Stages>
struct Chain {
  explicit HWY_INLINE Chain(const void* const* /*in*/) {}

  template <class Fetch>
  HWY_INLINE Vec<T> apply(Vec<T> x, const Fetch& /*fetch*/) const {
    return x;
  }
};

template <class T, class Stage, class... Rest>
struct Chain<T, Stage, Rest...> {
  const T* a;
  const T* b;
  Vec<T> single_a;
  Vec<T> single_b;
  Chain<T, Rest...> rest;

  explicit HWY_INLINE Chain(const void* const* in)
      : a(Stage::kOperands > 0 ? static_cast<const T*>(in[0]) : nullptr),
        b(Stage::kOperands > 1 ? static_cast<const T*>(in[1]) : nullptr),
        single_a(splat(kSingles<Stage> > 0 ? *a : T{0})),
        single_b(splat(kSingles<Stage> > 1 ? *b : T{0})),
        rest(in + Stage::kOperands) {}

  template <class Fetch>
  HWY_INLINE Vec<T> apply(Vec<T> x, const Fetch& fetch) const {
    const Vec<T> first = Stage::kOperands > 0 && kSingles<Stage> < 1 ? fetch(a) : single_a;
    const Vec<T> second = Stage::kOperands > 1 && kSingles<Stage> < 2 ? fetch(b) : single_b;
    return rest.apply(Stage::apply(x, first, second), fetch);
  }
};

struct WholeVector {
  int64_t at;
  template <class T>
  HWY_INLINE Vec<T> operator()(const T* from) const {
    return load(from + at);
  }
};

struct LastVector {
  int64_t at;
  int64_t count;
  template <class T>
  HWY_INLINE Vec<T> operator()(const T* from) const {
    return load_tail(from + at, count);
  }
};

template <class T, class... Stages>
void run_chain(void* out, const void* const* in, int64_t count) {
  constexpr int64_t kStep = kLanes<T>;
  const auto* x = static_cast<const T*>(in[0]);
  auto* y = static_cast<T*>(out);
  const Chain<T, Stages...> chain(in + 1);
  int64_t i = 0;
  // Four at a time, since a polynomial is one long dependency. The result may lie on an operand, so stores come last.
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    const Vec<T> first = chain.apply(load(x + i), WholeVector{i});
    const Vec<T> second = chain.apply(load(x + i + kStep), WholeVector{i + kStep});
    const Vec<T> third = chain.apply(load(x + i + 2 * kStep), WholeVector{i + 2 * kStep});
    const Vec<T> fourth = chain.apply(load(x + i + 3 * kStep), WholeVector{i + 3 * kStep});
    store(first, y + i);
    store(second, y + i + kStep);
    store(third, y + i + 2 * kStep);
    store(fourth, y + i + 3 * kStep);
  }
#pragma GCC unroll 1
  for (; i + kStep <= count; i += kStep) store(chain.apply(load(x + i), WholeVector{i}), y + i);
  if (i < count) {
    const LastVector fetch{i, count - i};
    store_tail(Chain<T, Stages...>(in + 1).apply(fetch(x), fetch), y + i, count - i);
  }
}

using ChainTable = std::map<std::string, ElementOp::Loop, std::less<>>;

template <class... Stages>
void add_chain(ChainTable& table) {
  static_assert(1 + (Stages::kOperands + ...) <= kMostChainInputs);
  std::string name;
  ((name.append(name.empty() ? "" : " ").append(Stages::kName).append(kSingles<Stages>, '#')), ...);
  table.emplace(name, run_chain<float, Stages...>);
}

template <class... Stages>
void add_each(ChainTable& table) {
  (add_chain<Stages>(table), ...);
}

template <class... Stages>
struct Set {
  static void add_to(ChainTable& table) { add_each<Stages...>(table); }

  static ElementOp::Loop in_float64(std::string_view name) {
    ElementOp::Loop found = nullptr;
    ((found = name == Stages::kName ? run_chain<double, Stages> : found), ...);
    return found;
  }
};

using Functions = Set<Add, Sub, Mul, Div, Fma, Maximum, Minimum, Where, Eq, Ne, Lt, Le, Gt, Ge, Outside, And, Or, Not,
                      Neg, Abs, Sign, Sqrt, Rsqrt, Reciprocal, Floor, Ceil, Trunc, Exp, Log, Tanh, Erf, Sigmoid>;

template <class... Stages>
void add_between_roundings(ChainTable& table) {
  (add_chain<Rounded, Stages>(table), ...);
  (add_chain<Stages, Rounded>(table), ...);
  (add_chain<Rounded, Stages, Rounded>(table), ...);
}

// A chain is found by adding one stage at a time, so each of its beginnings is listed too.
ChainTable make_table() {
  ChainTable table;
  Functions::add_to(table);
  add_each<By<Add>, By<Sub>, By<Fma>, By<Eq>, By<Mul>, By<Div>, AtLeast, AtMost, By<Lt>, By<Le>, By<Gt>, By<Ge>,
           By<Where>, By<Outside, 2>, By<Fma, 2>>(table);
  // A bias or a norm, a residual, and a rectifier.
  add_chain<AtLeast, AtMost>(table);
  add_chain<Add, AtLeast>(table);
  add_chain<Add, AtLeast, AtMost>(table);
  add_chain<Add, Add>(table);
  add_chain<Add, Add, AtLeast>(table);
  add_chain<Fma, AtLeast>(table);
  add_chain<Fma, AtLeast, AtMost>(table);
  add_chain<Fma, Add>(table);
  add_chain<Fma, Add, AtLeast>(table);
  // The gradients of rectifiers.
  add_chain<By<Le>, By<Where>>(table);
  add_chain<By<Outside, 2>, By<Where>>(table);
  add_chain<Fma, By<Le>>(table);
  add_chain<Fma, By<Le>, By<Where>>(table);
  add_chain<Fma, By<Outside, 2>>(table);
  add_chain<Fma, By<Outside, 2>, By<Where>>(table);
  // Norms and softmax.
  add_chain<Sub, Mul>(table);
  add_chain<Sub, Mul, Fma>(table);
  add_chain<Sub, Fma>(table);
  add_chain<Sub, Exp>(table);
  // The same with statistics that are constant along a row.
  add_chain<By<Sub>, Mul>(table);
  add_chain<By<Sub>, Exp>(table);
  add_chain<By<Sub>, By<Sub>>(table);
  add_chain<By<Sub>, By<Mul>>(table);
  add_chain<By<Sub>, By<Mul>, Mul>(table);
  add_chain<By<Sub>, By<Mul>, Fma>(table);
  add_chain<By<Sub>, By<Fma, 2>>(table);
  add_chain<By<Fma, 2>, AtLeast>(table);
  add_chain<By<Fma>, Add>(table);
  add_chain<Mul, By<Fma>>(table);
  add_chain<Exp, By<Fma>>(table);
  // Smooth activations and dropout.
  add_chain<Mul, Mul>(table);
  add_chain<Mul, Add>(table);
  add_chain<Mul, By<Mul>>(table);
  add_chain<By<Mul>, Mul>(table);
  add_chain<By<Mul>, Add>(table);
  add_chain<By<Mul>, By<Add>>(table);
  add_chain<By<Add>, Mul>(table);
  add_chain<Mul, By<Fma, 2>>(table);
  add_chain<Sigmoid, Mul>(table);
  add_chain<Tanh, By<Add>>(table);
  add_chain<By<Mul>, Tanh>(table);
  add_chain<By<Mul>, Tanh, By<Add>>(table);
  add_chain<By<Mul>, Erf>(table);
  add_chain<By<Mul>, Erf, By<Fma, 2>>(table);
  add_chain<By<Mul>, Erf, By<Fma, 2>, Mul>(table);
  // In bfloat16: a norm, a residual and a rectifier, after a product or on their own, and the rectifier's gradient.
  add_chain<Rounded>(table);
  add_chain<Rounded, Fma>(table);
  add_chain<Rounded, Fma, AtLeast>(table);
  add_chain<Rounded, Fma, AtLeast, AtMost>(table);
  add_chain<Rounded, Fma, Rounded>(table);
  add_chain<Rounded, Fma, Rounded, Add>(table);
  add_chain<Rounded, Fma, Rounded, Add, AtLeast>(table);
  add_chain<Fma, Rounded>(table);
  add_chain<Fma, Rounded, Add>(table);
  add_chain<Fma, Rounded, Add, AtLeast>(table);
  add_chain<Fma, Rounded, By<Le>>(table);
  add_chain<Fma, Rounded, By<Le>, By<Where>>(table);
  add_chain<Fma, Rounded, By<Outside, 2>>(table);
  add_chain<Fma, Rounded, By<Outside, 2>, By<Where>>(table);
  add_between_roundings<Add, Sub, Mul, By<Add>, By<Mul>, Tanh>(table);
  return table;
}

const ChainTable& chains() {
  static const ChainTable table = make_table();
  return table;
}

}  // namespace

ElementOp::Loop find_chain(std::string_view name) {
  const auto found = chains().find(name);
  return found != chains().end() ? found->second : nullptr;
}

ElementOp::Loop find_float64_function(std::string_view name) { return Functions::in_float64(name); }

std::vector<std::string_view> chain_names() {
  std::vector<std::string_view> names;
  for (const auto& [name, function] : chains()) names.emplace_back(name);
  return names;
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
