#include "devices/gpu/kernels/wide_reader.h"

namespace weft::gpu {
namespace {

constexpr const char* kUnalignedWord = R"(FUNCTION u32 unaligned_word(GLOBAL const u8* at) {
  return at[0] | (u32)at[1] << 8 | (u32)at[2] << 16 | (u32)at[3] << 24;
}
)";

}  // namespace

bool WideReader::fits(const StepCode& step, const Operand& operand, size_t axis) {
  const std::vector<Axis>& axes = operand.access.axes;
  if (step.host.find(operand.buffer) != nullptr || axes[axis].size() != 1) return false;
  const int64_t elements = width(operand.dtype);
  for (size_t d = 0; d < axes.size(); ++d) {
    for (const Run& run : axes[d]) {
      if (d == axis ? run.stride != 1 || run.size % elements != 0 : run.stride % elements != 0) return false;
    }
  }
  return true;
}

WideReader::WideReader(Writer& w, const Operand& operand)
    : w_(w), elements_(w.pointer(operand, ElementForm::of_bits(operand.dtype).memory_type)) {
  w.define(kUnalignedWord);
}

void WideReader::load(Name name, int64_t count, const std::function<std::string(Name number)>& offset) const {
  w_.add("u32 $0[$1][4];\nif ((size_t)$2 % 16 == 0) {", {name, count, elements_});
  w_.repeat("number", count);
  w_.add(R"(const uint4 whole = *(GLOBAL const uint4*)($1 + ($2));
$0[number][0] = whole.x; $0[number][1] = whole.y; $0[number][2] = whole.z; $0[number][3] = whole.w;
}
} else {)",
         {name, elements_, offset("number")});
  w_.repeat("number", count);
  w_.repeat("word", 4);
  w_.add("$0[number][word] = unaligned_word((GLOBAL const u8*)($1 + ($2)) + 4 * word);\n}\n}\n}",
         {name, elements_, offset("number")});
}

std::string WideReader::element(DType dtype, Name vector, Name index) {
  if (dtype == DType::F32) return fill("float_of_bits($0[$1])", {vector, index});
  return fill(ElementForm::of_values(dtype).widen, {fill("(u16)($0[$1 / 2] >> $1 % 2 * 16)", {vector, index})});
}

}  // namespace weft::gpu
