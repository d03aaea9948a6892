#include "devices/gpu/codegen/dialect.h"

#include "core/error.h"

namespace weft::gpu {

std::string Dialect::definitions() const {
  std::string source(header);
  const auto define = [&](std::string_view name, std::string_view spelling) {
    source += fill("#define $0 $1\n", {name, fill(spelling, {"a", "b", "c"})});
  };
  define("FUNCTION", function_qualifier);
  define("GLOBAL", global_qualifier);
  define("LOCAL", local_qualifier);
  define("PRIVATE", private_qualifier);
  define("THREAD", fill("((int)$0)", {thread_index}));
  define("GROUP_INDEX", fill("((I)$0)", {group_index}));
  define("BARRIER", barrier);
  define("SUBGROUP_SIZE", text(subgroup_size));
  define("shuffle_xor(a, b)", subgroup_shuffle_xor);
  define("float_of_bits(a)", float_of_bits);
  define("bits_of_float(a)", bits_of_float);
  define("double_of_bits(a)", double_of_bits);
  define("bits_of_double(a)", bits_of_double);
  define("high_product(a, b)", high_product);
  define("dot_bytes(a, b, c)", dot_bytes);
  define("claim(a, b)", fill("($0 == 0)", {fill(compare_and_swap, {"a", "0", "b"})}));
  return source + fill(
                      "FUNCTION float widen_half(u16 bits) { float value; $0 return value; }\n"
                      "FUNCTION u16 narrow_half(float value) { u16 bits; $1 return bits; }\n",
                      {widen_half, narrow_half});
}

std::string Dialect::parameters(const Names& buffers) const {
  if (std::ssize(buffers) >= most_buffers) {
    fail(ErrorKind::Unsupported, "a fused kernel needs ", buffers.size() + 1, " buffers, but the device takes ",
         most_buffers);
  }
  Names all;
  for (Name buffer : buffers) all.push_back(fill(buffer_parameter, {buffer, std::ssize(all)}));
  all.push_back(fill(arguments_parameter, {std::ssize(all)}));
  return join(all, ", ");
}

}  // namespace weft::gpu
