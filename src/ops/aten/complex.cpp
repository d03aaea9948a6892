// Ops that put complex numbers together and take them apart.
#include "ops/builder/complex.h"

#include "ops/aten/families.h"

namespace weft::ops {
namespace {

// The first two arguments, as floats of one dtype.
std::pair<Val, Val> two_floats(const Call& c) {
  const std::string& first = c.op().arguments[0];
  const std::string& second = c.op().arguments[1];
  const Val x = expect_float(c.tensor(first), first);
  return {x, expect_dtype(c.tensor(second), second, x.dtype())};
}

}  // namespace

void add_complex(Registry& table) {
  table.add("complex(real, imag)", {Elementwise, NeedsExactOut},
            [](const Call& c) { return std::apply(complex, two_floats(c)); });
  table.add("polar(abs, angle)", {Elementwise, NeedsExactOut}, [](const Call& c) {
    const auto [size, angle] = two_floats(c);
    return complex(size * apply("cos", {angle}), size * apply("sin", {angle}));
  });
  table.add("view_as_real(self)", TakesComplex, [](const Call& c) {
    check(is_complex(c.self().dtype()), "got ", c.self(), ", expected a complex tensor");
    return to_pairs(c.self());
  });
  table.add("view_as_complex(self)", [](const Call& c) {
    const Val pairs = expect_rank(expect_float(c.self(), "input"), "input", 1, INT64_MAX);
    check(pairs.size(-1) == 2, "got ", pairs, ", expected a last axis of size 2");
    return from_pairs(pairs);
  });
  table.add("_conj _conj_physical conj_physical(self)", {TakesComplex, Elementwise},
            [](const Call& c) { return conj(c.self()); });
  table.add("_neg_view(self)", TakesComplex, [](const Call& c) { return call_op(c, "neg", {c.self()}); });
  table.add("weft.complex_number(real, imag)", [](const Call& c) {
    const Val z = complex(cast(c.number("real"), DType::F64), cast(c.number("imag"), DType::F64));
    return Val(z.program(), z.id(), true);
  });
}

}  // namespace weft::ops
