// How one GPU language spells what the generator needs. $0, $1 and so on are as in fill().
#pragma once

#include <limits>
#include <string>

#include "devices/gpu/codegen/fill.h"

namespace weft::gpu {

struct Dialect {
  // Opens each kernel, and defines the types i8, u8, i16, u16, i32, u32, i64 and u64.
  std::string_view header;
  // Of the kernel $0, with the parameters $1, for groups of $2 threads.
  std::string_view kernel_signature;
  // The buffer $0 in slot $1, and the structure of numbers in slot $0, which takes the slot after the last buffer's.
  std::string_view buffer_parameter = "GLOBAL u8* $0";
  std::string_view arguments_parameter = "Arguments arguments";
  int64_t most_buffers = std::numeric_limits<int64_t>::max();  // with that structure

  std::string_view function_qualifier;
  std::string_view global_qualifier;
  std::string_view local_qualifier;
  std::string_view private_qualifier;  // for a pointer to a thread's own variable

  std::string_view thread_index;  // within the group
  std::string_view group_index;
  std::string_view barrier;

  // How many threads run in step, and the value $0 of the one whose place among them is this one's xor $1.
  int64_t subgroup_size = 1;
  std::string_view subgroup_shuffle_xor;

  std::string_view float_of_bits;
  std::string_view bits_of_float;
  std::string_view double_of_bits;
  std::string_view bits_of_double;
  std::string_view high_product;      // the upper half of two u32's product
  std::string_view dot_bytes;         // the int $2, plus the products of the signed bytes of the u32's $0 and $1
  std::string_view compare_and_swap;  // sets the int at $0 to $2 if it is $1, and gives what it was
  // Statements that set `float value` from `u16 bits`, and the reverse.
  std::string_view widen_half;
  std::string_view narrow_half;

  // The header, and then the names under which generated text uses the rest.
  std::string definitions() const;
  // Raises Unsupported if there are too many.
  std::string parameters(const Names& buffers) const;
  std::string signature(Name name, Name parameters, int64_t group_size) const {
    return fill(kernel_signature, {name, parameters, group_size});
  }
};

}  // namespace weft::gpu
