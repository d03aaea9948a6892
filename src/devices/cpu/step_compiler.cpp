#include "devices/cpu/step_compiler.h"

#include "core/error.h"
#include "devices/cpu/regions/slicing.h"
#include "passes/coverage.h"

namespace weft::cpu {
namespace {

constexpr int64_t kBytesPerKernel = 2048;
constexpr int64_t kBytesPerInstruction = 448;

std::vector<OperandSpec> specs_of(const std::vector<Operand>& operands) {
  std::vector<OperandSpec> specs;
  specs.reserve(operands.size());
  for (const Operand& operand : operands)
    specs.push_back({operand.dtype, {operand.access.axes}, operand.buffer != kNoBuffer});
  return specs;
}

// (A B)' = B' A'
void transpose_product(KernelCall& call) {
  std::swap(call.inputs[0], call.inputs[1]);
  for (Operand* operand : {call.inputs.data(), &call.inputs[1], call.outputs.data()}) {
    std::iter_swap(operand->access.axes.end() - 2, operand->access.axes.end() - 1);
  }
}

}  // namespace

void CompiledStep::launch(const LaunchShape& shape, const Frame& frame, Sink* sink, std::span<const int64_t> offsets,
                          const PrefetchRanges& later) const {
  // Decoding launches hundreds of kernels in a millisecond, and few have more operands than this.
  std::array<void*, 8> few;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const size_t count = call.inputs.size() + call.outputs.size();
  std::vector<void*> many(count > few.size() ? count : 0);
  const std::span<void*> addresses = many.empty() ? std::span<void*>(few).first(count) : many;
  for (size_t i = 0; i < count; ++i) {
    const auto& [buffer, dtype, access] = operand(i);
    addresses[i] = frame.address(buffer, access.offset + (offsets.empty() ? 0 : offsets[i]), dtype);
  }
  const bool counts_rows = is_matrix_product(call.primitive) && call.inputs.back().access.axes.empty();
  const auto& [kernel, packed] = kernels.at(shape);
  kernel->run({addresses.first(call.inputs.size()), addresses.subspan(call.inputs.size()),
               frame.address(packed, 0, DType::U8), sink, frame.threads, later,
               counts_rows ? static_cast<const int64_t*>(addresses[call.inputs.size() - 1]) : nullptr});
}

void CompiledStep::run(const Frame& frame) const {
  if (loop) return run_loop(*loop, frame);
  if (!epilogue) return launch({}, frame, nullptr);
  LoopRun run(epilogue->program(), kMostPartsPerThread * frame.threads.count(), frame.threads.count(), false);
  EpilogueSink sink(*epilogue, run, frame);
  launch({}, frame, &sink);
  run.finish(frame);
}

CompiledStep StepCompiler::compile(const Step& step, int threads, Task& task, Launches launches) {
  lowering_.account(step, task);
  CompiledStep compiled;
  if (step.call) {
    add_kernels(step, threads, std::move(launches), compiled, task);
  } else {
    compiled.loop = std::make_shared<const LoopProgram>(
        LoopSpace::for_loop(step.loop.value()), step.donation ? step.donation->to : kNoBuffer, target_.loop_functions(),
        control_.allows(Optimisation::Chains));
    task.description += " | " + compiled.loop->description;
  }
  // A weight that is packed is not read again.
  const BufferUse use = Step{step.call ? std::optional(compiled.call) : std::nullopt, step.loop}.use();
  for (const BufferId buffer : use.reads) task.use.read(buffer);
  for (const BufferId buffer : use.writes) task.use.write(buffer);
  if (step.loop) task.bytes_held += kBytesPerInstruction * std::ssize(step.loop->body);
  return compiled;
}

void StepCompiler::add_kernels(const Step& step, int threads, Launches launches, CompiledStep& compiled, Task& task) {
  KernelCall& call = compiled.call = step.call.value();
  const bool transposed = step.loop && is_any_of<prim::MatMul>(call.primitive) && call.inputs.size() == 2 &&
                          !is_constant(call.inputs[1]) && stores_transpose(*step.loop, result_shape(call));
  if (transposed) transpose_product(call);
  // Packing a weight ahead pays as it does for a constant, if many tiles or threads would each pack all of it.
  constexpr int kFewestThreadsToShare = 8;
  const bool is_shared = threads >= kFewestThreadsToShare && conv_geometry(call.primitive) != nullptr &&
                         extent(call.inputs[1], kHeightAxis) == 1 &&
                         bytes_of(call.inputs[1]) <= bytes_of(call.outputs[0]);
  const bool reuses_weight = is_any_of<prim::MatMul, prim::Conv, prim::ConvInputGrad>(call.primitive) &&
                             !step.constant && (!launches.empty() || is_shared || is_constant(call.inputs[1]));
  if (launches.empty()) launches[{}] = call;

  PostOpSupport support = control_.allows(Optimisation::PostOps) ? PostOpSupport::Whole : PostOpSupport::None;
  bool is_always_packed = true;
  for (const auto& [shape, launch] : launches) {
    const KernelRequest request{launch.primitive,
                                specs_of(launch.inputs),
                                specs_of(launch.outputs),
                                reuses_weight,
                                threads,
                                control_.allows(Optimisation::Winograd),
                                control_.allows(Optimisation::Compression)};
    auto& [kernel, packed] = compiled.kernels[shape];
    kernel = target_.make_kernel(request);
    if (!kernel) fail(ErrorKind::Unsupported, step.origin, ": no kernel takes ", step.summary());
    if (is_any_of<prim::Routine>(call.primitive)) cover(Optimisation::Routines);
    cover(primitive_name(call.primitive), kernel->name());
    if (kernel->packed_bytes() > 0) packed = add_packing(kernel, launch.inputs[1], step);
    task.use.read(packed);
    task.bytes_held += kBytesPerKernel;
    support = std::min(support, kernel->post_op_support());
    is_always_packed = is_always_packed && packed != kNoBuffer;
  }
  task.description += text(" (", compiled.kernels.begin()->second.kernel->name(), ")");
  if (is_always_packed) call.inputs[1].buffer = kNoBuffer;
  if (!step.loop) return;
  compiled.epilogue = std::make_shared<const Epilogue>(
      LoopSpace::for_epilogue(*step.loop, result_shape(*step.call), transposed), call.outputs[0].dtype, support,
      target_.loop_functions(), control_.allows(Optimisation::Chains));
  task.description += " | " + compiled.epilogue->description();
}

BufferId StepCompiler::add_packing(const std::shared_ptr<const Kernel>& kernel, const Operand& weight,
                                   const Step& step) {
  const Buffer source = lowering_.buffers[weight.buffer];
  Buffer buffer{BufferRole::Temporary, kernel->packed_bytes(), source.constant, source.value};
  const std::string format = text(kernel->packed_format(), " of ", source.format, " at ", weight.access);
  if (source.constant) buffer.format = text(target_name_, " ", format);
  // Any other weight may change between two steps, and its packing would be held in between.
  const Step* const within = source.constant ? nullptr : &step;
  const auto [known, is_new] = packings_.emplace(std::tuple{weight.buffer, format, within}, lowering_.buffers.count());
  if (!is_new) return known->second;
  const BufferId packed = lowering_.buffers.add(buffer);
  Task task{.use = {{weight.buffer}, {packed}},
            .constant = source.constant,
            .origin = step.origin,
            .description = text("pack ", weight.access.sizes(), " (", kernel->name(), ")"),
            .bytes_moved = static_cast<double>(buffer.bytes + byte_count(weight.access.sizes(), weight.dtype)),
            .graph_nodes = step.graph_nodes};
  task.run = [kernel, weight, packed](const Frame& frame) {
    kernel->pack(frame.address(weight.buffer, weight.access.offset, weight.dtype), frame.buffers[packed],
                 frame.threads);
  };
  lowering_.tasks.push_back(std::move(task));
  return packed;
}

}  // namespace weft::cpu
