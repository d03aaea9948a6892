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

// NVIDIA's compiler copies a small structure to each thread's stack if a variable indexes it.
constexpr int64_t kMostEntriesToCompare = 4;

std::string own_entry(Name field, int64_t entries) {
  if (entries > kMostEntriesToCompare) return fill("arguments.$0[entry]", {field});
  std::string choice = "(";
  for (int64_t e = 1; e < entries; ++e) choice += fill("entry == $1 ? arguments.$0[$1] : ", {field, e});
  return choice + fill("arguments.$0[0])", {field});
}

// Finds the group's entry, by bisection if there are many, and takes its buffers.
std::string choose_entry(int64_t entries, int64_t buffers) {
  std::string statements = "int entry = 0;\n";
  if (entries > kMostEntriesToCompare) {
    for (int64_t step = entries / 2; step > 0; step /= 2) {
      statements += fill("if (GROUP_INDEX >= arguments.first_group[entry + $0]) entry += $0;\n", {step});
    }
  } else {
    for (int64_t e = 1; e < entries; ++e) {
      statements += fill("if (GROUP_INDEX >= arguments.first_group[$0]) entry = $0;\n", {e});
    }
  }
  for (int64_t b = 0; b < buffers; ++b) {
    statements += fill("GLOBAL u8* b$0 = b0_$0;\n", {b});
  }
  statements += "switch (entry) {\n";
  for (int64_t entry = 1; entry < entries; ++entry) {
    statements += fill("case $0:", {entry});
    for (int64_t b = 0; b < buffers; ++b) statements += fill(" b$0 = b$1_$0;", {b, entry});
    statements += " break;\n";
  }
  return statements + "}\n";
}

}  // namespace

size_t Arguments::buffer(BufferId id) {
  const size_t place = std::ranges::find(buffers_, id) - buffers_.begin();
  if (place == buffers_.size()) buffers_.push_back(id);
  return place;
}

std::string Arguments::word(Word word) {
  words_.push_back(std::move(word));
  return fill("word_$0", {std::ssize(words_) - 1});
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

int64_t Arguments::most_in_launch(const Target& target, bool wide_indices) const {
  const int64_t bytes = 8 * (std::ssize(buffers_) + std::ssize(words_) + std::ssize(constants_)) +
                        (wide_indices ? 8 : 4) * (std::ssize(sizes_) + 1);
  return std::min(target.argument_bytes / bytes, (target.dialect->most_buffers - 1) / std::ssize(buffers_));
}

// The structure has each number of every entry before the next number.
Arguments::Declarations Arguments::pass(std::span<const Entry> entries, const Target& target, bool wide_indices,
                                        Launch& launch) {
  const Arguments& first = *entries[0].arguments;
  const bool is_batch = entries.size() > 1;
  const int64_t buffers = std::ssize(first.buffers_);
  Names names;
  for (int64_t e = 0; e < std::ssize(entries); ++e) {
    std::ranges::copy(entries[e].arguments->buffers_, std::back_inserter(launch.parameters));
    for (int64_t b = 0; b < buffers; ++b) names.push_back(fill(is_batch ? "b$1_$0" : "b$0", {b, e}));
  }
  launch.reports_faults = !first.fault_origin_.empty();
  if (launch.reports_faults) names.emplace_back("fault_bytes");
  for (size_t i = 0; i < first.words_.size(); ++i) {
    for (size_t e = 0; e < entries.size(); ++e) {
      Word& word = launch.words.emplace_back(entries[e].arguments->words_[i]);
      if (auto* start = std::get_if<word::Start>(&word)) start->parameter += e * buffers;
    }
  }
  launch.arguments.assign(launch.words.size(), 0);
  const int64_t varying_bytes = 8 * (std::ssize(names) + std::ssize(launch.words));
  if (varying_bytes > target.argument_bytes) {
    fail(ErrorKind::Unsupported, "a fused kernel needs ", varying_bytes, " bytes of arguments, but the device takes ",
         target.argument_bytes);
  }

  Dims constants;
  Dims sizes;
  for (size_t i = 0; i < first.constants_.size(); ++i) {
    for (const Entry& entry : entries) constants.push_back(entry.arguments->constants_[i]);
  }
  for (size_t i = 0; i < first.sizes_.size(); ++i) {
    for (const Entry& entry : entries) sizes.push_back(entry.arguments->sizes_[i].passed(wide_indices));
  }
  for (size_t e = 0; is_batch && e < entries.size(); ++e) sizes.push_back(entries[e].first_group);
  Dims fixed = constants;
  for (const int64_t bits : as_words(sizes, wide_indices)) fixed.push_back(bits);
  // With too little room the fixed ones go into the text after all. A batch always has room.
  const bool passes_fixed = varying_bytes + 8 * std::ssize(fixed) <= target.argument_bytes;
  if (passes_fixed) launch.arguments.insert(launch.arguments.end(), fixed.begin(), fixed.end());

  Declarations declared{.parameters = target.dialect->parameters(names)};
  if (is_batch) declared.statements = choose_entry(std::ssize(entries), buffers);
  std::string fields;
  const auto pass_as = [&](std::string_view type, const std::string& name) {
    fields += fill(is_batch ? "$0 $1[$2]; " : "$0 $1; ", {type, name, std::ssize(entries)});
    return is_batch ? own_entry(name, std::ssize(entries)) : "arguments." + name;
  };
  const auto declare = [&](std::string_view type, std::string_view stem, size_t count, const Dims* in_text) {
    for (size_t i = 0; i < count; ++i) {
      const std::string name = text(stem, i);
      declared.statements += fill("const $0 $1 = ($0)$2;\n",
                                  {type, name, in_text != nullptr ? literal((*in_text)[i]) : pass_as(type, name)});
    }
  };
  declare("i64", "word_", first.words_.size(), nullptr);
  declare("i64", "k", first.constants_.size(), passes_fixed ? nullptr : &constants);
  declare("I", "n", first.sizes_.size(), passes_fixed ? nullptr : &sizes);
  declared.statements += fill("const I GROUP = GROUP_INDEX - $0;\n", {is_batch ? pass_as("I", "first_group") : "0"});
  declared.structure = fill("typedef struct { $0} Arguments;\n", {fields});
  return declared;
}

}  // namespace weft::gpu
