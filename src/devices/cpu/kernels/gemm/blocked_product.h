// The loops around the micro-kernels: how a product is cut for the caches and shared between threads. Matrix products
// and the three directions of a convolution differ only in how they find a block of each operand.
#pragma once

#include "core/memory.h"
#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

// `groups` independent products of [rows, depth] and [depth, columns], with the depth cut into slices.
struct ProductShape {
  int64_t groups;
  int64_t rows;
  int64_t columns;
  int64_t slices;
  int64_t kc;                // of the deepest
  bool groups_side_by_side;  // in the result; otherwise one below the other
  int64_t row_quantum;       // threads' shares of rows are cut at its multiples
  bool packs_ahead;          // B goes through Kernel::pack()
  int64_t phases = 1;        // each result takes only one in so many of the terms
};

// A slice of some columns of B, which stays in L2 while the rows pass by.
struct BlockOfB {
  int64_t group;
  int64_t slice;
  Range columns;
};

// One thread's working memory.
template <class T>
struct ProductScratch {
  T* values;
  int64_t* offsets;
  // Of what the next block, the next pass over B and the next launch will touch.
  std::array<Prefetcher, 3> prefetchers{};
  // The last block of B that a product has looked through, and whether it was finite.
  std::array<int64_t, 3> checked_block{-1, -1, -1};
  bool is_finite = true;
};

// T is the accumulators' type.
template <class T>
class BlockedProduct : public Kernel {
 public:
  void run(const Launch& launch) const override;
  PostOpSupport post_op_support() const override;
  int64_t packed_bytes() const override;
  void pack(const void* weight, void* packed, const Threads& threads) const override;

 protected:
  BlockedProduct(const KernelRequest& request, bool can_pair)
      : micro_kernel_(micro_kernel_for(request.inputs[1].dtype, can_pair)) {}

  const MicroKernel& micro_kernel() const { return micro_kernel_; }
  bool pairs() const { return micro_kernel_.k_step == 2; }
  int64_t mr() const { return micro_kernel_.mr; }
  int64_t nr() const { return micro_kernel_.nr; }
  // The deepest slice worth taking of a product with so many columns.
  int64_t best_kc(int64_t columns) const;

  // Derived constructors call this, and then say how much scratch memory they need.
  void plan(const ProductShape& shape, int threads);
  void reserve(int64_t values, int64_t offsets);

  const ProductShape& shape() const { return shape_; }
  int64_t panel_stride() const { return shape_.kc * nr(); }
  int64_t block_columns() const { return block_columns_; }
  // How many groups are taken together with this one, the first of them.
  int64_t members_from(int64_t group) const { return std::min(bundle_, shape_.groups - group); }
  // How many rows make a good block for the sink.
  int64_t block_rows() const;

  // Gives the block as panels: packed into `staging`, or where it lies, unless the shape packs ahead.
  virtual PanelsB open_b(const void* b, const BlockOfB& block, T* staging, ProductScratch<T>& scratch) const = 0;
  // Where the block of rows that starts at rows.begin ends.
  virtual int64_t end_of_block(Range rows) const = 0;
  virtual void multiply_block(const void* a, Range rows, const BlockOfB& block, const PanelsB& panels,
                              const MatrixC& sums, ProductScratch<T>& scratch) const = 0;
  // Whether multiply_block() does MatrixC::post_ops to every element.
  virtual bool applies_post_ops() const { return true; }
  // These may add the memory of a block that comes next.
  virtual void prefetch_a(const void* a, Range rows, const BlockOfB& block, Prefetcher& prefetcher) const = 0;
  virtual void prefetch_b(const void* b, const BlockOfB& block, Prefetcher& prefetcher) const = 0;

 private:
  // How many ways the threads divide each loop.
  struct Split {
    int bundles = 1;
    int rows = 1;
    int columns = 1;
    int slices = 1;

    int parts() const { return bundles * rows * columns * slices; }
  };
  class Part;

  int64_t bundles() const { return ceil_div(shape_.groups, bundle_); }
  int64_t panels_size(int64_t columns) const { return ceil_div(columns, nr()) * panel_stride(); }
  // Short floats that the micro-kernel takes singly are packed as they are, and widened block by block.
  bool packs_short() const { return !pairs() && is_short_float(micro_kernel_.b); }
  int64_t packed_size() const { return packs_short() ? size_of(micro_kernel_.b) : int64_t{sizeof(T)}; }
  int64_t packed_offset(const BlockOfB& block) const;  // in bytes
  double cost(const Split& split) const;
  void add_partial_results(const Launch& launch, T* partials, int64_t live_rows) const;

  const MicroKernel& micro_kernel_;
  ProductShape shape_{};
  Split split_;
  int64_t result_rows_ = 0;
  int64_t result_columns_ = 0;
  int64_t bundle_ = 1;  // narrow groups that lie side by side are taken together, so the sink gets wide blocks
  int64_t block_columns_ = 0;
  int64_t band_rows_ = 0;  // so many rows go through all slices before the next do
  int64_t scratch_values_ = 0;
  int64_t scratch_offsets_ = 0;
};

// For the rows that lie past a product's row count.
template <class T>
void hand_over_zeros(const Launch& launch, Range rows, int64_t columns, int most_parts);

// Null unless the operands are floats.
template <template <class> class Product>
std::unique_ptr<Kernel> make_for_compute_type(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype;
  if (!is_float(dtype)) return nullptr;
  if (dtype == DType::F64) return std::make_unique<Product<double>>(request);
  return std::make_unique<Product<float>>(request);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
