// What MatMul and QuantizedMatMul share.
#pragma once

#include "devices/gpu/kernels/product.h"

namespace weft::gpu {

// All but the right factor. It points into the call.
Product product_of_left_matrix(const KernelCall& call);
void add_matrix_product(StepCode& step, const KernelCall& call, const Product& product,
                        const std::optional<Loop>& epilogue);

}  // namespace weft::gpu
