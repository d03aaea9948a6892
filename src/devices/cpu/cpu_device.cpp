// Gives each step of a schedule its CPU code.
#include <map>
#include <tuple>

#include "core/error.h"
#include "devices/cpu/band_chains.h"
#include "devices/cpu/bound_steps.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/pipeline_cuts.h"
#include "devices/cpu/sweeps.h"
#include "devices/cpu/targets.h"
#include "devices/cpu/verify_regions.h"
#include "devices/devices.h"
#include "passes/coverage.h"
#include "passes/schedule.h"
#include "runtime/device.h"

namespace weft::cpu {
namespace {

constexpr int64_t kBytesPerKernel = 2048;
constexpr int64_t kBytesPerInstruction = 448;

std::vector<OperandSpec> specs_of(const std::vector<Operand>& operands) {
  std::vector<OperandSpec> specs;
  specs.reserve(operands.size());
  for (const Operand& operand : operands) specs.push_back({operand.dtype, {operand.access.axes}});
  return specs;
}

// (A B)' = B' A'
void transpose_product(KernelCall& call) {
  std::swap(call.inputs[0], call.inputs[1]);
  for (Operand* operand : {call.inputs.data(), &call.inputs[1], call.outputs.data()}) {
    std::iter_swap(operand->access.axes.end() - 2, operand->access.axes.end() - 1);
  }
}

void cover_kernel(const Primitive& primitive, const Kernel* kernel) {
  const std::string name = kernel != nullptr ? kernel->name() : "reference";
  cover(primitive_name(primitive), name);
  if (name.starts_with("winograd")) cover(Optimisation::Winograd);
}

class Lowerer {
 public:
  Lowerer(std::string_view target_name, Buffers buffers, int threads, const PassControl& control)
      : target_name_(target_name),
        target_(find_target(target_name)),
        threads_(threads),
        control_(control),
        lowering_{std::move(buffers)} {}

  Lowering run(std::span<Step> steps, std::span<const Pipeline> pipelines, std::span<const BandChain> chains,
               std::span<const RowSweep> sweeps) {
    std::vector<const BandChain*> chain_of(steps.size());
    for (const BandChain& chain : chains) {
      for (const size_t member : chain.steps) chain_of[member] = &chain;
    }
    auto pipeline = pipelines.begin();
    auto sweep = sweeps.begin();
    for (size_t i = 0; i < steps.size();) {
      if (chain_of[i] != nullptr && i != chain_of[i]->steps.back()) {
        ++i;
        continue;
      }
      const bool starts_pipeline = pipeline != pipelines.end() && pipeline->first_step == i;
      const bool starts_sweep = sweep != sweeps.end() && sweep->first_step == i;
      const size_t members = starts_sweep ? sweep->steps : 1;
      const std::span<Step> group = steps.subspan(i, starts_pipeline ? pipeline->steps : members);
      Task task{.donation = steps[i].donation, .constant = steps[i].constant, .origin = group.back().origin};
      if (starts_pipeline) {
        lower_pipeline(*pipeline++, group, task);
      } else if (starts_sweep) {
        lower_sweep(*sweep++, group, task);
      } else if (chain_of[i] != nullptr) {
        lower_bands(*chain_of[i], steps, task);
      } else if (steps[i].call) {
        task.run = [kernel = bind_kernel(steps[i], 1, threads_, task)](const Frame& frame) { kernel.run(frame); };
      } else {
        task.run = [program = bind_loop(steps[i], task)](const Frame& frame) { run_loop(*program, frame); };
      }
      lowering_.tasks.push_back(std::move(task));
      i += group.size();
    }
    return std::move(lowering_);
  }

 private:
  bool is_constant(const Operand& operand) const {
    return operand.buffer != kNoBuffer && lowering_.buffers[operand.buffer].constant;
  }

  void describe(const Step& step, Task& task) {
    lowering_.account(step, task);
    if (step.loop) task.bytes_held += kBytesPerInstruction * std::ssize(step.loop->body);
  }

  static void add_use(const Step& step, Task& task) {
    const BufferUse use = step.use();
    for (const BufferId buffer : use.reads) task.use.read(buffer);
    for (const BufferId buffer : use.writes) task.use.write(buffer);
  }

  // The task's threads each have their own copy, so the plan makes none.
  static void keep_within(BufferId buffer, Task& task) {
    std::erase(task.use.reads, buffer);
    std::erase(task.use.writes, buffer);
  }

  void lower_pipeline(const Pipeline& pipeline, std::span<Step> steps, Task& task) {
    const int threads = pipeline.lanes > 1 ? 1 : threads_;
    const std::vector<ImageCut> cuts =
        threads == 1 && control_.allows(Optimisation::Cuts) ? cut_images(steps) : std::vector<ImageCut>{};
    if (!cuts.empty()) cover(Optimisation::Cuts);
    BoundPipeline bound{cuts.empty() ? pipeline.turns : extent(steps.back().call.value().inputs[0], 0), pipeline.lanes};
    bound.cuts.resize(std::max<size_t>(cuts.size(), 1));
    for (size_t cut = 0; cut < cuts.size(); ++cut) bound.cuts[cut].loops = cuts[cut].loops;
    task.description = text("pipeline (", bound.turns * std::ssize(bound.cuts), " turns): ");
    for (Step& step : steps) {
      if (&step != steps.data()) task.description += "; ";
      if (!step.call) {
        bound.loops.push_back(bind_loop(step, task));
        if (cuts.empty()) bound.cuts[0].loops.push_back({0, element_count(step.loop.value().sizes) / bound.turns});
      } else if (cuts.empty()) {
        bound.cuts[0].kernels.push_back(bind_kernel(step, bound.turns, threads, task));
      } else {
        bind_cut_kernel(step, cuts, bound, task);
      }
    }
    for (const BufferId buffer : pipeline.buffers) keep_within(buffer, task);
    task.run = [bound = std::move(bound)](const Frame& frame) { bound.run(frame); };
  }

  void bind_cut_kernel(Step& step, std::span<const ImageCut> cuts, BoundPipeline& pipeline, Task& task) {
    describe(step, task);
    BoundKernel image{{}, step.call.value()};
    image.keep_first_turn(pipeline.turns);
    const size_t index = pipeline.cuts[0].kernels.size();
    KernelsByRows kernels;
    for (const ImageCut& cut : cuts) add_kernel_for(cut.calls[index], image.call, step, kernels, task);
    image.epilogue = finish_binding(step, kernels, task);
    image.call.inputs[1].buffer = step.call->inputs[1].buffer;
    for (size_t cut = 0; cut < cuts.size(); ++cut) {
      const ConvRows& rows = cuts[cut].calls[index];
      BoundKernel& piece = pipeline.cuts[cut].kernels.emplace_back(image);
      static_cast<PackedKernel&>(piece) = kernels.at(rows.shape());
      piece.call = call_for(image.call, rows);
      const Range result = is_any_of<prim::ConvInputGrad>(image.call.primitive) ? rows.x : rows.y;
      piece.first_row = result.begin * extent(image.call.outputs[0], kWidthAxis);
      task.bytes_held += kBytesPerKernel;
    }
  }

  void add_kernel_for(const ConvRows& rows, const KernelCall& call, const Step& step, KernelsByRows& kernels,
                      Task& task) {
    if (kernels.contains(rows.shape())) return;
    kernels.emplace(rows.shape(), make_kernel(call_for(call, rows), !has_batch_axis(call.primitive, 1), 1, step, task));
  }

  // For a step that runs as these kernels. Gives its epilogue, if it has one.
  std::shared_ptr<const Epilogue> finish_binding(Step& step, const KernelsByRows& kernels, Task& task) const {
    const std::shared_ptr<const Kernel>& first = kernels.begin()->second.kernel;
    if (first) task.description += text(" (", first->name(), ")");
    std::shared_ptr<const Epilogue> epilogue;
    if (step.loop) {
      PostOpSupport post_op_support = PostOpSupport::Whole;
      for (const auto& [shape, packed] : kernels)
        post_op_support = std::min(post_op_support, packed.kernel->post_op_support());
      epilogue = make_epilogue(step, false, post_op_support);
      task.description += " | " + epilogue->description();
    }
    const auto is_packed = [](const auto& entry) { return entry.second.packed != kNoBuffer; };
    if (std::ranges::all_of(kernels, is_packed)) step.call.value().inputs[1].buffer = kNoBuffer;
    add_use(step, task);
    return epilogue;
  }

  void lower_sweep(const RowSweep& sweep, std::span<Step> steps, Task& task) {
    BoundSweep bound{sweep};
    task.donation = sweep.donation;
    task.description = "sweep: ";
    for (const Step& step : steps) {
      if (&step != steps.data()) task.description += "; ";
      bound.loops.push_back(bind_loop(step, task));
    }
    for (const RowSweep::Carried& carried : sweep.carried) keep_within(carried.buffer, task);
    task.run = [bound = std::move(bound)](const Frame& frame) { bound.run(frame); };
  }

  void lower_bands(const BandChain& chain, std::span<Step> steps, Task& task) {
    BoundBands bound{chain.plan};
    task.description = "bands: ";
    for (const size_t member : chain.steps) {
      if (member != chain.steps.front()) task.description += "; ";
      bound.stages.push_back(bind_band_stage(chain.plan, bound.stages.size(), steps[member], task));
    }
    for (const auto& stage : std::span(bound.stages).subspan(1)) keep_within(stage.call.inputs[0].buffer, task);
    task.run = [bound = std::move(bound)](const Frame& frame) { bound.run(frame); };
  }

  BoundBands::Stage bind_band_stage(const BandPlan& plan, size_t index, Step& step, Task& task) {
    describe(step, task);
    BoundBands::Stage stage{step.call.value()};
    const auto add_piece = [&](size_t of, const BandPiece& piece) {
      if (of != index) return;
      stage.most_rows = std::max(stage.most_rows, piece.rows.end - piece.kept.begin);
      if (piece.rows.size() > 0) add_kernel_for(piece.conv_rows(), stage.call, step, stage.kernels, task);
    };
    for (int part = 0; part < plan.parts(); ++part) plan.for_each_piece(part, add_piece);
    stage.epilogue = finish_binding(step, stage.kernels, task);
    stage.call = step.call.value();
    return stage;
  }

  std::shared_ptr<const Epilogue> make_epilogue(const Step& step, bool transposed,
                                                PostOpSupport post_op_support) const {
    const KernelCall& call = step.call.value();
    return std::make_shared<const Epilogue>(
        LoopSpace::for_epilogue(step.loop.value(), result_shape(call), transposed), call.outputs[0].dtype,
        control_.allows(Optimisation::PostOps) ? post_op_support : PostOpSupport::None, target_.loop_functions(),
        control_.allows(Optimisation::Chains));
  }

  PackedKernel make_kernel(const KernelCall& call, bool reuses_weight, int threads, const Step& step, Task& task) {
    PackedKernel made{target_.make_kernel({call.primitive, specs_of(call.inputs), specs_of(call.outputs), reuses_weight,
                                           threads, control_.allows(Optimisation::Winograd)})};
    cover_kernel(call.primitive, made.kernel.get());
    task.bytes_held += kBytesPerKernel;
    if (!made.kernel && step.loop) fail(ErrorKind::Unsupported, step.origin, ": no kernel takes ", step.summary());
    if (made.kernel && made.kernel->packed_bytes() > 0) {
      made.packed = add_packing(made.kernel, call.inputs[1], step);
      task.use.read(made.packed);
    }
    return made;
  }

  std::shared_ptr<const LoopProgram> bind_loop(const Step& step, Task& task) {
    describe(step, task);
    add_use(step, task);
    auto program = std::make_shared<const LoopProgram>(LoopSpace::for_loop(step.loop.value()),
                                                       step.donation ? step.donation->to : kNoBuffer,
                                                       target_.loop_functions(), control_.allows(Optimisation::Chains));
    task.description += text(" | ", program->description);
    return program;
  }

  BoundKernel bind_kernel(Step& step, int64_t turns, int threads, Task& task) {
    describe(step, task);
    BoundKernel bound{{}, step.call.value()};
    KernelCall& call = bound.call;
    const bool transposed = step.loop && std::holds_alternative<prim::MatMul>(call.primitive) &&
                            !is_constant(call.inputs[1]) && stores_transpose(*step.loop, result_shape(call));
    if (transposed) transpose_product(call);
    if (turns > 1) bound.keep_first_turn(turns);
    // Over several turns, packing a weight ahead pays as it does for a constant.
    const bool reuses_weight = call.inputs.size() > 1 && !has_batch_axis(call.primitive, 1) && !step.constant &&
                               (turns > 1 || is_constant(call.inputs[1]));
    static_cast<PackedKernel&>(bound) = make_kernel(call, reuses_weight, threads, step, task);
    if (bound.kernel) task.description += text(" (", bound.kernel->name(), ")");
    if (step.loop) {
      bound.epilogue = make_epilogue(step, transposed, bound.kernel->post_op_support());
      task.description += " | " + bound.epilogue->description();
    }
    if (bound.packed != kNoBuffer) call.inputs[1].buffer = kNoBuffer;
    step.call = call;
    add_use(step, task);
    return bound;
  }

  BufferId add_packing(const std::shared_ptr<const Kernel>& kernel, const Operand& weight, const Step& step) {
    const Buffer source = lowering_.buffers[weight.buffer];
    Buffer buffer{BufferRole::Temporary, kernel->packed_bytes(), source.constant, source.value};
    const std::string format = text(kernel->packed_format(), " of ", source.format, " at ", weight.access);
    if (source.constant) buffer.format = text(target_name_, " ", format);
    // Any other weight may change between two steps, and its packing would be held in between.
    const Step* const within = source.constant ? nullptr : &step;
    const auto [known, is_new] =
        packings_.emplace(std::tuple{weight.buffer, format, within}, lowering_.buffers.count());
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

  std::string_view target_name_;
  const VectorTarget& target_;
  int threads_;
  const PassControl& control_;
  Lowering lowering_;
  std::map<std::tuple<BufferId, std::string, const Step*>, BufferId> packings_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::string target) : target_(std::move(target)) {}

  std::string name() const override { return "cpu"; }
  std::string description() const override { return text("the CPU engine, with ", target_, " kernels"); }

  Lowering lower(Problem& problem, int threads) const override {
    Schedule schedule = make_schedule(problem, {cache_sizes().l2, threads});
    auto& [buffers, steps, pipelines] = schedule;
    const PassControl& control = problem.control;
    std::vector<BandChain> chains;
    std::vector<RowSweep> sweeps;
    if (control.allows(Optimisation::Bands)) chains = find_band_chains(steps, buffers, pipelines, threads);
    if (control.allows(Optimisation::Sweeps)) sweeps = find_sweeps(steps, buffers, pipelines, threads);
    if (!chains.empty()) cover(Optimisation::Bands);
    if (!sweeps.empty()) cover(Optimisation::Sweeps);
    verify_regions(schedule, chains, sweeps);
    return Lowerer(target_, std::move(buffers), threads, control).run(steps, pipelines, chains, sweeps);
  }

 private:
  std::string target_;
};

}  // namespace
}  // namespace weft::cpu

namespace weft {

const Device& cpu_device(std::string_view target) {
  static const auto* const devices = [] {
    auto* all = new std::map<std::string, cpu::CpuDevice, std::less<>>;  // never destroyed: plans point at them
    for (const std::string& name : cpu_targets()) all->emplace(name, name);
    return all;
  }();
  cpu::find_target(target);
  return devices->find(target)->second;
}

const Device& cpu_device() {
  static const Device& best = cpu_device(cpu_targets().empty() ? "any" : cpu_targets().front());
  return best;
}

}  // namespace weft
