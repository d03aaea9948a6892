// Each of these adds one file's ops to the table.
#pragma once

#include "ops/compose.h"
#include "ops/registry.h"

namespace weft::ops {

using enum Promotion;
using enum Autocast;
using enum StrideRule;
using enum Cost;
using enum Trait;

using Family = void(Registry& table);
Family add_activations, add_antialiasing, add_arithmetic, add_assembly, add_bags, add_convolutions, add_ctc,
    add_distances, add_distributions, add_factories, add_grids, add_histograms, add_indexing, add_losses, add_masks,
    add_matrices, add_norms, add_optimizers, add_ordering, add_pools, add_products, add_random, add_recurrent,
    add_reductions, add_resampling, add_sizes, add_special, add_transformers, add_views, add_complex, add_fourier,
    add_linear_algebra, add_recurrences, add_detection, add_grouped_products;

}  // namespace weft::ops
