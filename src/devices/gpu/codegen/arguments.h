// What one kernel is called with: its buffers, and a structure of numbers.
#pragma once

#include <span>

#include "devices/gpu/codegen/prelude.h"
#include "devices/gpu/codegen/target.h"
#include "devices/gpu/launch.h"

namespace weft::gpu {

// Each method that takes a number gives the name that the kernel has for it.
class Arguments {
 public:
  // The place among the parameters, which are named b0, b1 and so on.
  size_t buffer(BufferId id);
  // An i64 that is found for each run.
  std::string word(Word word);
  // An i64.
  std::string constant(int64_t bits);
  // An index, or the part of its Divisor that is passed in its place.
  std::string size(int64_t value, int64_t Divisor::*part = nullptr);
  // The op's number. The kernel then has the parameter `fault_bytes`.
  std::string fault_origin();

  // How many sets like this one fit in one launch.
  int64_t most_in_launch(const Target& target, bool wide_indices) const;

  // One set of a launch, which serves the groups from `first_group` up to the next entry's.
  struct Entry {
    const Arguments* arguments;
    int64_t first_group;
  };
  struct Declarations {
    std::string structure;
    std::string parameters;
    std::string statements;  // that name all of the above, and GROUP
  };
  // Sets all that the launch says about arguments. The entries are alike but for their values, and number a power of
  // two. Raises Unsupported if they do not fit.
  static Declarations pass(std::span<const Entry> entries, const Target& target, bool wide_indices, Launch& launch);

 private:
  struct Size {
    int64_t value;
    int64_t Divisor::*part;

    int64_t passed(bool wide_indices) const { return part != nullptr ? divisor_of(value, wide_indices).*part : value; }
  };

  std::vector<BufferId> buffers_;
  std::vector<Word> words_;
  Dims constants_;
  std::vector<Size> sizes_;
  std::string fault_origin_;
};

}  // namespace weft::gpu
