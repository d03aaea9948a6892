#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace weft::gpu {

struct Piece {
  Piece(std::string words) : text(std::move(words)) {}
  Piece(std::string_view words);
  Piece(const char* words);
  Piece(int64_t number);

  std::string text;
};

using Pieces = std::initializer_list<Piece>;
// Variables or expressions in a kernel.
using Name = const std::string&;
using Names = std::vector<std::string>;

// Puts the pieces in place of $0 to $9.
std::string fill(std::string_view pattern, Pieces pieces);

// Gives `if_none` for no parts.
std::string join(const Names& parts, std::string_view separator, std::string_view if_none = {});

}  // namespace weft::gpu
