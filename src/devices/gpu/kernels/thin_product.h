// A product of few rows, as in decoding. Its time is that of reading the right matrix, so no tile is staged: a thread
// reads a few columns straight into registers, `lanes` threads share their depth, and a tree adds up their sums.
#pragma once

#include <functional>

#include "devices/gpu/kernels/product.h"

namespace weft::gpu {

// Beyond this, tiles reuse the right matrix better than the cache does.
inline constexpr int64_t kMostThinRows = 16;

class ThinProduct {
 public:
  ThinProduct(const Target& target, const Product& product, const Product::Thin& form);

  // Into how many parts the depth is best split between groups.
  int64_t parts() const;
  int64_t lanes() const { return lanes_; }
  // `depth`, `rows`, `live_rows` and `columns` are declared. It declares `part` and `batch` for `finish`.
  void write(Writer& w, int64_t parts, const std::function<void(Name row, Name column, Name sum)>& finish) const;

 private:
  int64_t steps() const { return ceil_div(product_.depth, form_.depth); }
  int64_t strip_width() const { return target_.group_size() / lanes_ * form_.columns; }
  int64_t groups() const;

  const Target& target_;
  const Product& product_;
  const Product::Thin& form_;
  int64_t neighbours_;
  int64_t rows_ = 1;  // of one thread
  int64_t lanes_ = 1;
};

}  // namespace weft::gpu
