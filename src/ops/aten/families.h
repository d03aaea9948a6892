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

void add_activations(Registry& table);
void add_antialiasing(Registry& table);
void add_arithmetic(Registry& table);
void add_assembly(Registry& table);
void add_bags(Registry& table);
void add_convolutions(Registry& table);
void add_ctc(Registry& table);
void add_distances(Registry& table);
void add_distributions(Registry& table);
void add_factories(Registry& table);
void add_grids(Registry& table);
void add_histograms(Registry& table);
void add_indexing(Registry& table);
void add_losses(Registry& table);
void add_masks(Registry& table);
void add_matrices(Registry& table);
void add_norms(Registry& table);
void add_optimizers(Registry& table);
void add_ordering(Registry& table);
void add_pools(Registry& table);
void add_products(Registry& table);
void add_random(Registry& table);
void add_recurrent(Registry& table);
void add_reductions(Registry& table);
void add_resampling(Registry& table);
void add_sizes(Registry& table);
void add_special(Registry& table);
void add_transformers(Registry& table);
void add_views(Registry& table);

}  // namespace weft::ops
