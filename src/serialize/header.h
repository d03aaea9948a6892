// The JSON header of a safetensors file that holds a model.
#pragma once

#include <string_view>

#include "serialize/model.h"

namespace weft::serialize {

// Where a weight's bytes lie after the header.
struct Extent {
  int64_t begin;
  int64_t end;
  uint32_t checksum;
};

struct Header {
  Model model;                  // its tensors need no data
  std::vector<Extent> extents;  // one for each weight
};

std::string encode_header(const Header& header);
// Checks all that can be checked without the weights' bytes.
Header decode_header(std::string_view bytes);

}  // namespace weft::serialize
