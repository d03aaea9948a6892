// Linear algebra on batches of real matrices, [..., M, N]. Batches broadcast.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

Dims batch_of(Val a);
Val with_batch(Val a, const Dims& batch);
Val transposed(Val a);
// In the compute type.
Val matrix_product(Val a, Val b);
Val identity_matrix(Val like, int64_t rows, int64_t columns);
// These keep the diagonal `offset` places above the main one, and what lies below or above it.
Val lower_triangle(Val a, int64_t offset = 0);
Val upper_triangle(Val a, int64_t offset = 0);
Val diagonal_of(Val a);
Val as_row(Val vector);
Val as_column(Val vector);
Val first_rows(Val a, int64_t count);
Val first_columns(Val a, int64_t count);

// x, where a x = b. Only one triangle of a is read, and with `is_unit` not its diagonal.
Val solve_lower(Val a, Val b, bool is_unit = false);
Val solve_upper(Val a, Val b, bool is_unit = false);

// a = P L U, as LAPACK packs it, but with swaps that count from 0.
struct Lu {
  static Lu of(Val a);

  Val lower() const;
  Val upper() const;
  // The row of a that each row of L U is.
  Val order() const;
  // P' b and P b
  Val pivoted(Val b) const;
  Val unpivoted(Val b) const;
  // x, where a x = b or a' x = b.
  Val solve(Val b, bool is_transposed = false) const;

  Val factors;
  Val swaps;
};

// Q b or Q' b, where Q is the product of the reflections below the diagonal of `vectors`.
Val reflected(Val vectors, Val factors, Val b, bool is_transposed);

// a = left diag(values) right'
struct Spectral {
  static Spectral eigh(Val a);
  static Spectral svd(Val a, bool is_full = false);

  // With other values.
  Val rebuilt(Val diagonal) const;

  Val values, left, right;
};

}  // namespace weft::ops
