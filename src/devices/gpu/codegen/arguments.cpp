#include "devices/gpu/codegen/arguments.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/error.h"

namespace weft::gpu {
namespace {

std::string literal(int64_t value) {
  if (value >= 0 && value <= std::numeric_limits<int32_t>::max()) return std::to_string(value);
  const auto bits = static_cast<uint64_t>(value);
  return fill("(i64)((u64)$0u << 32 | $1u)", {static_cast<uint32_t>(bits >> 32), static_cast<uint32_t>(bits)});
}

// The sizes as they lie in the structure.
Dims as_words(const Dims& sizes, bool wide_indices) {
  if (wide_indices || sizes.empty()) return sizes;
  const std::vector<int32_t> narrow(sizes.begin(), sizes.end());
  Dims words(ceil_div(std::ssize(narrow), 2));
  std::memcpy(words.data(), narrow.data(), sizeof(int32_t) * narrow.size());
  return words;
}

}  // namespace

size_t Arguments::buffer(BufferId id) {
  const size_t place = std::ranges::find(buffers_, id) - buffers_.begin();
  if (place == buffers_.size()) buffers_.push_back(id);
  return place;
}

std::string Arguments::word(Word word) {
  words_.push_back(std::move(word));
  return fill("arguments.w$0", {std::ssize(words_) - 1});
}

std::string Arguments::constant(int64_t bits) {
  constants_.push_back(bits);
  return fill("k$0", {std::ssize(constants_) - 1});
}

std::string Arguments::size(int64_t value, int64_t Divisor::*part) {
  sizes_.push_back({value, part});
  return fill("n$0", {std::ssize(sizes_) - 1});
}

std::string Arguments::fault_origin() {
  if (fault_origin_.empty()) fault_origin_ = word(word::Origin{});
  return fault_origin_;
}

Arguments::Declarations Arguments::pass(Launch& launch, bool wide_indices, int64_t room_bytes) const {
  launch.parameters = buffers_;
  launch.reports_faults = !fault_origin_.empty();
  launch.words = words_;
  launch.arguments.assign(words_.size(), 0);
  const int64_t varying_bytes = 8 * (std::ssize(buffers_) + int{launch.reports_faults} + std::ssize(words_));
  if (varying_bytes > room_bytes) {
    fail(ErrorKind::Unsupported, "a fused kernel needs ", varying_bytes, " bytes of arguments, but the device takes ",
         room_bytes);
  }

  Dims sizes;
  for (const auto& [value, part] : sizes_) {
    sizes.push_back(part != nullptr ? divisor_of(value, wide_indices).*part : value);
  }
  Dims fixed = constants_;
  for (const int64_t bits : as_words(sizes, wide_indices)) fixed.push_back(bits);
  // With too little room the fixed ones go into the text after all.
  const bool passes_fixed = varying_bytes + 8 * std::ssize(fixed) <= room_bytes;
  if (passes_fixed) launch.arguments.insert(launch.arguments.end(), fixed.begin(), fixed.end());

  Declarations declared;
  std::string fields;
  for (int64_t i = 0; i < std::ssize(words_); ++i) fields += fill("i64 w$0; ", {i});
  const auto declare = [&](std::string_view type, std::string_view letter, const Dims& values) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const std::string variable = fill("$0$1", {letter, i});
      if (passes_fixed) fields += fill("$0 $1; ", {type, variable});
      declared.statements += fill("const $0 $1 = ($0)$2;\n",
                                  {type, variable, passes_fixed ? "arguments." + variable : literal(values[i])});
    }
  };
  declare("i64", "k", constants_);
  declare("I", "n", sizes);
  declared.structure = fill("typedef struct { $0} Arguments;\n", {fields});
  for (int64_t i = 0; i < std::ssize(buffers_); ++i) declared.parameters += fill("GLOBAL u8* b$0, ", {i});
  declared.parameters += launch.reports_faults ? "GLOBAL i64* fault, Arguments arguments" : "Arguments arguments";
  return declared;
}

}  // namespace weft::gpu
