#include "devices/gpu/codegen/fill.h"

namespace weft::gpu {

Piece::Piece(std::string_view words) : text(words) {}

Piece::Piece(const char* words) : text(words) {}

Piece::Piece(int64_t number) : text(std::to_string(number)) {}

std::string fill(std::string_view pattern, Pieces pieces) {
  std::string filled;
  for (size_t mark = pattern.find('$'); mark != std::string_view::npos; mark = pattern.find('$')) {
    filled += pattern.substr(0, mark);
    filled += pieces.begin()[pattern[mark + 1] - '0'].text;
    pattern.remove_prefix(mark + 2);
  }
  return filled += pattern;
}

std::string join(const Names& parts, std::string_view separator, std::string_view if_none) {
  std::string joined(parts.empty() ? if_none : parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) (joined += separator) += parts[i];
  return joined;
}

}  // namespace weft::gpu
