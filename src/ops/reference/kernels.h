// The reference kernels that reference.cpp does not hold itself.
#pragma once

#include "ops/reference/dense.h"

namespace weft::reference {

void run(const prim::Reduce& reduce, Tensors in, Tensors out);
void run(const prim::Scan& scan, Tensors in, Tensors out);
void run(const prim::Sort& sort, Tensors in, Tensors out);

void run(const prim::MatMul& product, Tensors in, Tensors out);
void run(const prim::QuantizedMatMul& product, Tensors in, Tensors out);
void run(const prim::Attention& attention, Tensors in, Tensors out);
void run(const prim::LiveAttention& attention, Tensors in, Tensors out);
void run(const prim::AttentionBackward& attention, Tensors in, Tensors out);

void run(const prim::Conv& conv, Tensors in, Tensors out);
void run(const prim::ConvInputGrad& conv, Tensors in, Tensors out);
void run(const prim::ConvWeightGrad& conv, Tensors in, Tensors out);
void run(const prim::MaxPool& pool, Tensors in, Tensors out);
void run(const prim::MaxPoolBackward& pool, Tensors in, Tensors out);
void run(const prim::SumPool& pool, Tensors in, Tensors out);
void run(const prim::SumPoolBackward& pool, Tensors in, Tensors out);

void run(const prim::Gather& gather, Tensors in, Tensors out);
void run(const prim::Scatter& scatter, Tensors in, Tensors out);

}  // namespace weft::reference
