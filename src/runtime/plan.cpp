#include "runtime/plan.h"

#include <algorithm>
#include <chrono>
#include <functional>

#include "core/error.h"
#include "ops/builder/complex.h"
#include "passes/decompose.h"
#include "passes/optimisations.h"
#include "runtime/device.h"
#include "runtime/verify_tasks.h"

namespace weft {
namespace {

constexpr int64_t kBytesPerRecipeNode = 400;
// A step on so little takes hardly longer than allocating its result would.
constexpr int64_t kLargestInWorkspace = 16 << 10;
constexpr size_t kBytesPerLayout = 96;
constexpr double kSecondsBetweenPolls = 0.1;

void check_overwrite(const TensorType& value, const ProblemInput& input) {
  const TensorType target{input.dtype, input.layout.sizes};
  check(value == target, "copy_: got a value of type ", value, ", expected ", target,
        " like the input that it overwrites");
  for (size_t d = 0; d < target.sizes.size() && element_count(target.sizes) > 0; ++d) {
    check(target.sizes[d] == 1 || input.layout.strides[d] != 0, "copy_: got an input of sizes ", target.sizes,
          " and strides ", input.layout.strides,
          " to write to, expected no two of its elements to share a memory location");
  }
}

// A complex tensor lies in memory as a real one with a last axis of two.
ProblemInput as_stored(ProblemInput input) {
  if (!is_complex(input.dtype)) return input;
  input.dtype = real_type(input.dtype);
  for (int64_t& stride : input.layout.strides) stride *= 2;
  input.layout.sizes.push_back(2);
  input.layout.strides.push_back(1);
  return input;
}

ProblemOutput as_stored(Program& program, ProblemOutput output) {
  const ops::Val z(program, output.value);
  output.value = ops::to_pairs(z).id();
  output.order = output.order.value_or(identity_order(z.rank()));
  output.order->push_back(z.rank());
  return output;
}

OutputBuffer as_complex(OutputBuffer output) {
  output.dtype = ops::complex_type(output.dtype);
  output.layout.sizes.pop_back();
  output.layout.strides.pop_back();
  for (int64_t& stride : output.layout.strides) stride = ceil_div(stride, 2);
  return output;
}

Program with_named_inputs(const Program& recipe, const Graph& graph) {
  Program named;
  for (Node node : recipe.nodes()) {
    if (auto* input = std::get_if<prim::Input>(&node.primitive))
      input->index = graph.inputs()[input->index].name.value();
    copy_node(recipe, node, node.inputs, named);
  }
  return named;
}

std::string tasks_text(const std::vector<Task>& tasks) {
  const auto numbers = [](const std::vector<BufferId>& buffers) { return Dims(buffers.begin(), buffers.end()); };
  std::string lines;
  for (const Task& task : tasks) {
    lines += text(task.constant ? "constant " : "", task.description, "\n  reads ", numbers(task.use.reads),
                  ", writes ", numbers(task.use.writes), "\n");
  }
  return lines;
}

}  // namespace

struct Plan::Bound {
  Problem problem;
  std::vector<std::variant<Scalar, size_t>> results;
  std::vector<size_t> complex_outputs;

  Bound(const PlanKey& key, PassControl control) : problem{.control = std::move(control)} {
    const Graph& graph = *key.graph();
    if (problem.control.dumps()) problem.control.dump("graph.txt", to_text(graph));
    std::vector<InputBinding> bindings;
    for (const RunValue& input : key.inputs()) {
      if (const auto* tensor = std::get_if<Tensor>(&input)) {
        const InputKind kind = graph.inputs()[bindings.size()].kind;
        problem.inputs.push_back(
            {tensor->dtype, tensor->layout, kind == InputKind::FrozenTensor, kind == InputKind::Number});
        bindings.emplace_back(TensorType{tensor->dtype, tensor->sizes()});
      } else {
        problem.inputs.emplace_back();
        bindings.emplace_back(std::get<Scalar>(input));
      }
    }
    BoundGraph bound =
        decompose(graph, bindings, key.device().prefers_routines() && problem.control.allows(Optimisation::Routines));
    problem.program = std::move(bound.program);
    for (size_t i = 0; i < bound.outputs.size(); ++i) {
      if (const auto* number = std::get_if<Scalar>(&bound.outputs[i])) {
        results.emplace_back(*number);
        continue;
      }
      const GraphOutput& output = graph.outputs()[i];
      const ValueId value = std::get<ValueId>(bound.outputs[i]);
      if (output.overwrites_input)
        check_overwrite(problem.program.type(value), problem.inputs[*output.overwrites_input]);
      results.emplace_back(problem.outputs.size());
      problem.outputs.push_back({value, output.order, output.overwrites_input, output.writes_directly});
      if (!is_complex(problem.program.type(value).dtype)) continue;
      complex_outputs.push_back(problem.outputs.size() - 1);
      problem.program.set_origin(graph.nodes()[output.value.node].op, output.value.node);
      problem.outputs.back() = as_stored(problem.program, problem.outputs.back());
    }
    for (ProblemInput& input : problem.inputs) input = as_stored(input);
  }
};

// The memory of one run.
class Plan::Execution {
 public:
  Execution(const Plan& plan, const Threads& threads, const RunOptions& options)
      : plan_(plan),
        options_(options),
        addresses_(plan.lowering_.buffers.count()),
        storages_(addresses_.size()),
        frame_{addresses_, threads, options.seed} {
    const Workspace& workspace = plan.workspace_;
    if (workspace.bytes > 0) workspace_ = allocate(workspace.bytes);
    for (const auto& [buffer, offset] : workspace.offsets)
      addresses_[buffer] = static_cast<char*>(workspace_.get()) + offset;
  }

  void bind(BufferId buffer, void* address, Storage storage) {
    addresses_[buffer] = address;
    storages_[buffer] = std::move(storage);
  }

  void* address(BufferId buffer) const { return addresses_[buffer]; }
  const Storage& storage(BufferId buffer) const { return storages_[buffer]; }

  void run_task(size_t index) {
    if (options_.poll != nullptr) poll();
    options_.profile != nullptr ? run_profiled(index) : run_plain(index);
  }

  // Gives how many tasks it ran.
  size_t run_from(size_t first) {
    const Task& task = plan_.lowering_.tasks[first];
    if (task.together == 1 || options_.profile != nullptr) {
      run_task(first);
      return 1;
    }
    if (options_.poll != nullptr) poll();
    for (size_t i = first; i < first + task.together; ++i) take_buffers(i);
    task.run_together(frame_);
    for (size_t i = first; i < first + task.together; ++i) release_after(i);
    return task.together;
  }

  void release_after(size_t index) {
    for (const BufferId buffer : plan_.workspace_.others[index].end) storages_[buffer].reset();
  }

 private:
  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  void poll() {
    const double time = now();
    if (time < next_poll_) return;
    if (next_poll_ > 0) {
      frame_.threads.disband();
      options_.poll();
    }
    next_poll_ = time + kSecondsBetweenPolls;
  }

  void take_buffers(size_t index) {
    const Task& task = plan_.lowering_.tasks[index];
    try {
      for (const BufferId buffer : plan_.workspace_.others[index].begin) {
        if (addresses_[buffer] != nullptr) continue;  // the caller's
        const Storage storage = task.donation && task.donation->to == buffer && storages_[task.donation->from]
                                    ? storages_[task.donation->from]
                                    : plan_.device_->allocate(plan_.lowering_.buffers[buffer].bytes);
        bind(buffer, storage.get(), storage);
      }
    } catch (const Error& error) {
      fail(error.kind(), task.origin, ": ", error.what());
    }
  }

  void run_plain(size_t index) {
    const Task& task = plan_.lowering_.tasks[index];
    take_buffers(index);
    try {
      task.run(frame_);
    } catch (const Error& error) {
      fail(error.kind(), task.origin, ": ", error.what());
    }
    release_after(index);
  }

  void run_profiled(size_t index) {
    const Task& task = plan_.lowering_.tasks[index];
    const Lifetimes& lifetimes = plan_.lifetimes_[index];
    live_bytes_ += workspace_bytes(lifetimes.begin);
    StepProfile step{.description = task.description,
                     .flops = task.flops,
                     .bytes = task.bytes_moved,
                     .graph_nodes = task.graph_nodes,
                     .reads = profiles_of(task.use.reads),
                     .writes = profiles_of(task.use.writes),
                     .live_bytes = live_bytes_ - (task.donation ? workspace_bytes({task.donation->from}) : 0),
                     .layout_copies = task.layout_copies,
                     .constant = task.constant};
    live_bytes_ -= workspace_bytes(lifetimes.end);
    plan_.device_->synchronize();
    const std::shared_ptr<void> mark = options_.mark_step ? options_.mark_step(step) : nullptr;
    step.start = now();
    run_plain(index);
    plan_.device_->synchronize();
    step.seconds = now() - step.start;
    options_.profile->push_back(std::move(step));
  }

  int64_t workspace_bytes(const std::vector<BufferId>& ids) const {
    int64_t bytes = 0;
    for (const BufferId id : ids) {
      const Buffer& buffer = plan_.lowering_.buffers[id];
      bytes += buffer.constant ? 0 : buffer.bytes;
    }
    return bytes;
  }

  std::vector<BufferProfile> profiles_of(const std::vector<BufferId>& ids) const {
    const Buffers& buffers = plan_.lowering_.buffers;
    std::vector<BufferProfile> profiles;
    for (const BufferId id : ids) {
      const Buffer& buffer = buffers[id];
      BufferProfile& profile = profiles.emplace_back(BufferProfile{id, buffer.bytes, buffer.dtype, buffer.layout});
      if (buffer.role == BufferRole::Input) profile.input = id;
      for (int i = 0; buffer.role == BufferRole::Output && i < std::ssize(plan_.results_); ++i) {
        const auto* index = std::get_if<size_t>(&plan_.results_[i]);
        if (index != nullptr && buffers.outputs()[*index].buffer == id) profile.output = i;
      }
    }
    return profiles;
  }

  const Plan& plan_;
  const RunOptions& options_;
  std::vector<void*> addresses_;
  std::vector<Storage> storages_;
  Storage workspace_;
  Frame frame_;
  double next_poll_ = 0;
  int64_t live_bytes_ = 0;  // kept only for a profile
};

Plan::Plan(const PlanKey& key, PassControl control) : Plan(key, Bound(key, std::move(control))) {}

Plan::Plan(const PlanKey& key, Bound bound)
    : device_(&key.device()),
      graph_(key.graph()),
      results_(std::move(bound.results)),
      lowering_(key.device().lower(bound.problem, key.threads())),
      outputs_(lowering_.buffers.outputs()) {
  for (const size_t output : bound.complex_outputs) outputs_[output] = as_complex(outputs_[output]);
  std::vector<Task>& tasks = lowering_.tasks;
  constant_tasks_ = std::stable_partition(tasks.begin(), tasks.end(), std::mem_fn(&Task::constant)) - tasks.begin();
  std::vector<BufferUse> uses;
  bytes_ = static_cast<int64_t>(sizeof(Plan) + lowering_.buffers.count() * (sizeof(Buffer) + kBytesPerLayout));
  for (const Task& task : tasks) {
    uses.push_back(task.use);
    bytes_ += task.bytes_held + static_cast<int64_t>(sizeof(Task) + 2 * sizeof(Lifetimes) + task.description.size());
  }
  lifetimes_ = plan_lifetimes(uses, lowering_.buffers);
  if (bound.problem.control.dumps()) bound.problem.control.dump("tasks.txt", tasks_text(tasks));
  verify_tasks(lowering_, lifetimes_);
  const bool has_workspace = device_->is_host() && !checks_each_allocation();
  workspace_ = plan_workspace(lifetimes_, lowering_.buffers, has_workspace ? kLargestInWorkspace : -1);
  find_kept_constants(bound.problem.program);
}

void Plan::find_kept_constants(const Program& program) {
  const bool has_names = std::ranges::all_of(
      graph_->inputs(), [](const GraphInput& input) { return input.name || input.kind != InputKind::FrozenTensor; });
  auto keys = std::make_shared<ConstantKeys>(ConstantKeys{has_names ? nullptr : graph_});
  for (const Lifetimes& lifetimes : std::span(lifetimes_).subspan(constant_tasks_)) {
    for (const BufferId id : lifetimes.end) {
      const Buffer& buffer = lowering_.buffers[id];
      if (!buffer.constant || buffer.role != BufferRole::Temporary) continue;
      ConstantKey key{buffer.format, buffer.value};
      key.recipe = extract(program, {&key.value, 1});
      if (has_names) key.recipe = with_named_inputs(key.recipe, *graph_);
      bytes_ += kBytesPerRecipeNode * std::ssize(key.recipe.nodes());
      keys->keys.push_back(std::move(key));
      kept_.push_back(id);
    }
  }
  kept_keys_ = std::move(keys);
}

void Plan::compute_constants(Execution& execution, FrozenConstants::Values& values) const {
  std::vector<bool> wanted(lowering_.buffers.count());
  for (size_t i = 0; i < kept_.size(); ++i) wanted[kept_[i]] = !values[i];
  std::vector<bool> needed(constant_tasks_);
  for (size_t i = constant_tasks_; i-- > 0;) {
    const BufferUse& use = lowering_.tasks[i].use;
    needed[i] = std::ranges::any_of(use.writes, [&](BufferId buffer) { return wanted[buffer]; });
    if (!needed[i]) continue;
    for (const BufferId buffer : use.reads) wanted[buffer] = true;
    // A buffer that several tasks write is allocated by the first.
    for (const BufferId buffer : use.writes) wanted[buffer] = true;
  }
  for (size_t i = 0; i < constant_tasks_; ++i) needed[i] ? execution.run_task(i) : execution.release_after(i);
  for (size_t i = 0; i < kept_.size(); ++i) {
    if (!values[i]) values[i] = execution.storage(kept_[i]);
  }
}

std::vector<RunValue> Plan::run(std::span<RunValue> inputs, const Threads& threads, const RunOptions& options) const {
  std::vector<RunValue> results;
  const auto run_on = [&](const Threads& team) { results = run_as_team(inputs, team, options); };
  threads.as_team(std::cref(run_on));
  return results;
}

std::vector<RunValue> Plan::run_as_team(std::span<RunValue> inputs, const Threads& team,
                                        const RunOptions& options) const {
  Execution execution(*this, team, options);
  for (BufferId i = 0; i < std::ssize(inputs); ++i) {
    if (const auto* number = std::get_if<Scalar>(&inputs[i]); graph_->inputs()[i].kind == InputKind::Number) {
      const auto bits = std::make_shared<int64_t>(number->bits());
      execution.bind(i, bits.get(), bits);
    } else if (auto* tensor = std::get_if<Tensor>(&inputs[i])) {
      execution.bind(i, tensor->data, std::move(tensor->storage));
    }
  }

  for (size_t i = 0; i < results_.size(); ++i) {
    const auto* index = std::get_if<size_t>(&results_[i]);
    if (index == nullptr || !graph_->outputs()[i].caller_allocates) continue;
    check(options.allocate_output != nullptr, "output ", i, " is the caller's to allocate, but no allocator was given");
    const OutputBuffer& output = outputs_[*index];
    Tensor tensor = options.allocate_output(static_cast<int>(i), output.dtype, output.layout);
    execution.bind(output.buffer, tensor.data, std::move(tensor.storage));
  }

  if (!kept_.empty()) {
    FrozenConstants for_this_call;
    const auto values =
        (options.frozen != nullptr ? *options.frozen : for_this_call).find_or_compute(kept_keys_, [&](auto& missing) {
          compute_constants(execution, missing);
        });
    for (size_t i = 0; i < kept_.size(); ++i) execution.bind(kept_[i], (*values)[i].get(), (*values)[i]);
  }
  for (size_t i = constant_tasks_; i < lowering_.tasks.size();) i += execution.run_from(i);

  std::vector<RunValue> results;
  results.reserve(results_.size());
  for (size_t i = 0; i < results_.size(); ++i) {
    if (const auto* number = std::get_if<Scalar>(&results_[i])) {
      results.emplace_back(*number);
    } else if (graph_->outputs()[i].overwrites_input) {
      results.emplace_back(Tensor{});
    } else {
      const auto& [buffer, dtype, layout] = outputs_[std::get<size_t>(results_[i])];
      const bool untouched = execution.address(buffer) == nullptr && !graph_->outputs()[i].caller_allocates;
      results.emplace_back(untouched ? device_->empty(dtype, layout)
                                     : Tensor{dtype, layout, execution.address(buffer), execution.storage(buffer)});
    }
  }
  return results;
}

}  // namespace weft
