// Which optimisations a plan may use, and what is checked and written out as its passes run.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weft {

// Each can be switched off by itself, and results are then the same up to rounding.
enum class Optimisation : uint8_t;

struct Optimisations {
  uint32_t bits = 0;

  bool has(Optimisation one) const { return (bits >> static_cast<int>(one) & 1U) != 0; }
  Optimisations with(Optimisation one) const { return {bits | 1U << static_cast<int>(one)}; }

  bool operator==(const Optimisations&) const = default;
};

struct PassControl {
  Optimisations disabled;
  bool verifies_each_pass = false;  // and not only the finished plan
  std::string dump_folder{};        // this plan's own; empty if nothing is dumped
  int dumped = 0;

  bool allows(Optimisation optimisation) const { return !disabled.has(optimisation); }
  bool dumps() const { return !dump_folder.empty(); }
  // Writes the folder's next numbered file.
  void dump(std::string_view file_name, std::string_view contents);
};

}  // namespace weft
