// The facts about an op that its decomposition does not show. They stand in its definition, and nowhere else.
#pragma once

#include <cstdint>
#include <vector>

namespace weft::ops {

// How a formula gets its result's dtype from the common dtype of its operands.
enum class Promotion : uint8_t {
  Common,
  NotBool,    // as Common, but bool is refused
  FloatOnly,  // as Common, but only floats are taken
  ToFloat,    // integers and bool become float32
  Predicate,  // the result is bool
  Logical,    // operands and result are bool
  Bitwise,    // as Common, but floats are refused
};

// What torch.autocast makes of the operands, in all of an op's overloads. It is PyTorch's policy for CUDA.
enum class Autocast : uint8_t { AsGiven, InLowPrecision, InFloat32, InWidest };

// The strides that PyTorch's CPU gives the results.
enum class StrideRule : uint8_t {
  Contiguous,
  ColumnMajor,
  ByColumns,            // matrices column by column, as LAPACK leaves them, and other results contiguous
  Solved,               // the same, but a batch of vectors of floats counts as a matrix
  Transformed,          // the axes `dim` innermost, as an FFT leaves them
  DimOutermost,         // contiguous, but for the axis `dim` if there is one
  Elementwise,          // the axis order that TensorIterator takes from the operands, the first having the most say
  ElementwiseFromLast,  // the same, for ops that hand it their operands in reverse
  Scaled,               // the same, but the second is first made a contiguous power of two, as in ldexp
  Indexed,              // the same, from the axes that indexing keeps and then from the indices
  Preserved,            // that of `self`, as empty_like
  Image,                // channels-last if `self` suggests it
  Volume,               // the same, but four axes are a volume without a batch
  Rolled,               // as Image, but contiguous if an axis is rolled by its whole length
  Concatenated,         // channels-last if all the operands suggest it
  Convolved,            // if `self` or the weight does
};

// The work behind an element of the result: a few operands, a sum of many, or a sum of many products.
enum class Cost : uint8_t { FewTerms, Summing, Multiplying };

// How an in-place form that writes only some of a tensor's elements chooses them.
enum class Choice : uint8_t { None, Mask, Slices, Indices, AboveDiagonal, BelowDiagonal };

enum class Trait : uint8_t {
  TakesComplex,      // its decomposition holds for complex numbers
  Random,            // it draws from the generator
  SizedByData,       // the op in its attribute `count` gives the `size` that the op in `fill` then takes
  OnSizes,           // Python's arithmetic
  ReadsOnlyType,     // of `self`
  Uninitialised,     // PyTorch leaves the result's values open
  ReversibleView,    // another view leads back to `self`
  Assembles,         // its result is put together part by part
  WritesByIndex,     // it gives `self` with some elements changed
  Multilinear,       // each result is a sum of products of the operands' elements
  Ranks,             // which of two equal values comes first is left open
  GivesStatistics,   // from its results 1 and 2, batch_norm_elemt gives result 0 again
  RunTimeOperand,    // a number as `other` needs no plan of its own
  StopsGradient,     // as detach
  TakesAllTangents,  // its gradient rule does, where others take only that of the first result
  Internal,          // no front end may call it
  OnlyOnCpu,         // GPUs have no kernel for its primitive, at least for some arguments
  // What PyTorch does for it.
  LeftToPyTorch,     // the device keeps PyTorch's kernel: a view, a copy across devices or an allocation
  Idempotent,        // writing an element twice is the same as once, so a target's elements may share memory
  CastsToOut,        // a target may have a wider dtype than the result, as those of element-wise ops may
  NeedsExactOut,     // a target neither widens the result nor stands for a missing `dtype`
  ReadsAllApart,     // no operand may overlap a target
  ReadsRestApart,    // no operand but the first may
  LacksIndexError,   // an index out of range is a RuntimeError
  MistracedStrides,  // tracing gives its result other strides than the CPU does
};

class Val;
struct Forward;

// For an op whose backward op is faster, steadier or reads less than the gradient of its primitives, or for which
// PyTorch chooses another slope at a kink. It gives a gradient, which may still have to be summed over a broadcast, for
// each of the first arguments. If a wanted one is missing, the op is differentiated through its primitives.
using GradientRule = std::vector<Val> (*)(const Forward& call);

// Made from any of the above, in a list. A Promotion makes the strides Elementwise, unless a StrideRule follows it.
struct Traits {
  template <class... Each>
  constexpr Traits(Each... each) {
    (set(each), ...);
  }
  constexpr bool has(Trait trait) const { return (flags >> static_cast<int>(trait) & 1) != 0; }

  constexpr void set(Promotion given) { promotion = given, strides = StrideRule::Elementwise; }
  constexpr void set(Autocast given) { autocast = given; }
  constexpr void set(StrideRule given) { strides = given; }
  constexpr void set(Cost given) { cost = given; }
  constexpr void set(Choice given) { choice = given; }
  constexpr void set(Trait given) { flags |= uint32_t{1} << static_cast<int>(given); }
  constexpr void set(GradientRule given) { gradient = given; }

  Promotion promotion{};
  Autocast autocast{};
  StrideRule strides{};
  Cost cost{};
  Choice choice{};
  uint32_t flags = 0;
  GradientRule gradient = nullptr;
};

}  // namespace weft::ops
