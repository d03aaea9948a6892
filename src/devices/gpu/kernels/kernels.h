// The generators. Each adds to a step the launches that do one loop or primitive.
#pragma once

#include <optional>

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// Where a product that was split along its depth has left its sums: [parts, the positions of its ResultShape].
using PartialSums = std::optional<Operand>;

void add_loop(StepCode& step, Loop loop, const PartialSums& result = {});
// For a loop whose results the step itself does not read. One with a reduction is left in `step.last_reduction`.
void add_last_loop(StepCode& step, Loop loop, const PartialSums& result = {});
void write_last_reduction(StepCode& step);

// Takes the primitive to one of those below. Raises Unsupported if there is none.
void add_call(StepCode& step, const KernelCall& call, const std::optional<Loop>& epilogue);

// Products without an epilogue store to their output.
void add_matmul(StepCode& step, const KernelCall& call, const std::optional<Loop>& epilogue);
void add_quantized_matmul(StepCode& step, const KernelCall& call, prim::Activations activations,
                          const std::optional<Loop>& epilogue);
void add_conv(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry,
              const std::optional<Loop>& epilogue);
void add_conv_input_grad(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry,
                         const std::optional<Loop>& epilogue);
void add_conv_weight_grad(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry);

void add_kernel(StepCode& step, const KernelCall& call, const prim::Attention& attention);
void add_kernel(StepCode& step, const KernelCall& call, const prim::LiveAttention& attention);
void add_kernel(StepCode& step, const KernelCall& call, const prim::AttentionBackward& attention);
void add_kernel(StepCode& step, const KernelCall& call, const prim::MaxPool& pool);
void add_kernel(StepCode& step, const KernelCall& call, const prim::MaxPoolBackward& pool);
void add_kernel(StepCode& step, const KernelCall& call, const prim::SumPool& pool);
void add_kernel(StepCode& step, const KernelCall& call, const prim::SumPoolBackward& pool);
void add_kernel(StepCode& step, const KernelCall& call, const prim::Gather& gather);
void add_kernel(StepCode& step, const KernelCall& call, const prim::Scatter& scatter);
void add_kernel(StepCode& step, const KernelCall& call, const prim::Scan& scan);
void add_kernel(StepCode& step, const KernelCall& call, const prim::Sort& sort);

// Sorts each row of I64 `keys` [lines, length], stably, and may overwrite them.
struct SortedKeys {
  Operand keys;
  Operand positions;
};
SortedKeys sort_keys(StepCode& step, const Operand& keys);

}  // namespace weft::gpu
