#include <algorithm>

#include "passes/verify/accesses.h"
#include "passes/verify/verify.h"

namespace weft {
namespace {

using AccessKind = BufferAccess::Kind;

void verify_loop(const Loop& loop, const std::optional<KernelCall>& product) {
  using Kind = Instruction::Kind;
  verify(std::ranges::all_of(loop.sizes, [](int64_t size) { return size > 1; }), "has an axis of size 0 or 1");
  verify(!loop.stores.empty(), "stores nothing");
  bool reads_result = false;
  for (int i = 0; i < std::ssize(loop.body); ++i) {
    const Instruction& instruction = loop.body[i];
    const int arity = instruction.kind == Kind::Map ? instruction.op->arity : instruction.kind == Kind::Cast ? 1 : 0;
    verify(std::ssize(instruction.args) == arity, "gives instruction ", i, " the wrong number of arguments");
    for (const int arg : instruction.args) verify(arg >= 0 && arg < i, "uses instruction ", arg, " before it has run");
    verify(!instruction.has_place() || instruction.place.strides.size() == loop.sizes.size(), "has strides ",
           instruction.place.strides, " in instruction ", i);
    reads_result = reads_result || instruction.kind == Kind::Result;
  }
  verify(reads_result == product.has_value(), "has a product's result without a product, or the reverse");
  verify(!product || element_count(loop.sizes) == element_count(product->outputs[0].access.sizes()),
         "has an epilogue that does not go over its product's result");
  const Store* reduction = nullptr;
  for (const Store& store : loop.stores) {
    verify(store.reduction || store.place.is_full(), "writes one element of buffer ", store.place.buffer, " twice");
    if (!store.reduction) continue;
    if (reduction == nullptr) reduction = &store;
    const auto both_or_neither = [](int64_t a, int64_t b) { return (a == 0) == (b == 0); };
    verify(std::ranges::equal(store.place.strides, reduction->place.strides, both_or_neither),
           "has reductions over different axes");
  }
}

class ScheduleVerifier {
 public:
  ScheduleVerifier(const Problem& problem, const Schedule& schedule)
      : problem_(problem), schedule_(schedule), buffers_(schedule.buffers), states_(buffers_.count()) {
    for (size_t i = 0; i < problem.outputs.size(); ++i) {
      const ProblemOutput& output = problem.outputs[i];
      if (!output.overwrites_input) continue;
      states_[*output.overwrites_input].is_writable = true;
      states_[buffers_.outputs()[i].buffer].is_in_input = output.writes_directly;
    }
  }

  void run() {
    for (size_t i = 0; i < schedule_.steps.size(); ++i) {
      verify_at([&] { return name_step(i, schedule_.steps[i]); }, [&] { verify_step(schedule_.steps[i]); });
    }
    for (size_t i = 0; i < problem_.outputs.size(); ++i) {
      const State& state = states_[buffers_.outputs()[i].buffer];
      verify(state.is_in_input || state.is_whole() || count_of(problem_.program, problem_.outputs[i].value) == 0,
             "output ", i, " is not all written");
    }
  }

 private:
  struct State {
    std::optional<Footprint> tensor;
    std::optional<WriteCover> cover;
    bool is_read = false;
    bool is_writable = false;  // an input that an output overwrites
    bool is_in_input = false;  // an output that gets no memory of its own

    bool is_whole() const { return cover && cover->is_whole(); }
  };

  void verify_step(const Step& step) {
    verify(step.call || step.loop, "does nothing");
    if (step.loop) verify_loop(*step.loop, step.call);
    for (const BufferAccess& access : accesses_of(step)) {
      verify(access.buffer >= 0 && access.buffer < buffers_.count(), "uses buffer ", access.buffer, ", which is none");
      verify_bounds(access);
      verify_order(step, access);
    }
    if (!step.donation) return;
    const Buffer& from = buffers_[step.donation->from];
    verify(from.role == BufferRole::Temporary && !from.constant && from.bytes >= buffers_[step.donation->to].bytes,
           "takes over buffer ", step.donation->from, ", which is not its to take or is too small");
  }

  void verify_bounds(const BufferAccess& access) {
    const Buffer& buffer = buffers_[access.buffer];
    State& state = states_[access.buffer];
    verify(access.dtype == buffer.dtype, "takes buffer ", access.buffer, " of ", buffer.dtype, " as ", access.dtype);
    if (!state.tensor) state.tensor.emplace(0, buffer.layout.sizes, buffer.layout.strides);
    const bool is_callers = buffer.role == BufferRole::Input || state.is_in_input;
    const int64_t first = is_callers ? state.tensor->lowest() : 0;
    const int64_t last = is_callers ? state.tensor->highest() : buffer.bytes / size_of(buffer.dtype) - 1;
    verify(!state.tensor->is_empty() && access.footprint.lies_within(first, last), "reaches elements ",
           access.footprint.lowest(), " to ", access.footprint.highest(), " of buffer ", access.buffer, ", which has ",
           first, " to ", last);
  }

  void verify_order(const Step& step, const BufferAccess& access) {
    const Buffer& buffer = buffers_[access.buffer];
    State& state = states_[access.buffer];
    const bool is_input = buffer.role == BufferRole::Input;
    if (access.kind == AccessKind::Read || access.kind == AccessKind::Update) {
      verify(is_input || state.is_whole(), "reads buffer ", access.buffer, " before all of it is written");
      verify(buffer.constant || !step.constant, "runs only once, but reads buffer ", access.buffer, ", which changes");
    }
    if (access.kind == AccessKind::Read) {
      state.is_read = true;
      return;
    }
    verify(buffer.constant == step.constant, "and buffer ", access.buffer, " are not both constant");
    verify(is_input ? state.is_writable : !state.is_read, "writes buffer ", access.buffer,
           is_input ? ", which is only an input" : " after it has been read");
    if (is_input || access.kind == AccessKind::Update) return;
    if (!state.cover) state.cover.emplace(state.tensor.value());
    state.cover->add(access.kind == AccessKind::Reduce ? access.footprint.without_repeats() : access.footprint);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Buffers& buffers_;
  std::vector<State> states_;
};

// Whether the step's loop writes `to` element by element, and reads `from` only at the element that it writes.
bool replaces_in_place(const std::vector<BufferAccess>& accesses, const Donation& pair) {
  for (const BufferAccess& write : accesses) {
    if (write.buffer != pair.to) continue;
    if (write.kind != AccessKind::Write || write.place == nullptr) return false;
    for (const BufferAccess& read : accesses) {
      if (read.buffer == pair.from && (read.place == nullptr || read.place->offset != write.place->offset ||
                                       read.place->strides != write.place->strides || read.dtype != write.dtype)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

void verify_shared_memory(const Schedule& schedule, std::span<const Donation> pairs) {
  if (pairs.empty()) return;
  constexpr size_t kNoStep = -1;
  std::vector<size_t> first_write(schedule.buffers.count(), kNoStep);
  std::vector<size_t> last_read(first_write.size(), kNoStep);
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    const BufferUse use = schedule.steps[i].use();
    for (const BufferId buffer : use.reads) last_read[buffer] = i;
    for (const BufferId buffer : use.writes) first_write[buffer] = std::min(first_write[buffer], i);
  }
  for (const Donation& pair : pairs) {
    const size_t writer = first_write[pair.to];
    const size_t reader = last_read[pair.from];
    if (writer == kNoStep || reader == kNoStep || reader < writer) continue;
    verify_at([&] { return name_step(reader, schedule.steps[reader]); },
              [&] {
                verify(reader == writer && replaces_in_place(accesses_of(schedule.steps[reader]), pair),
                       "reads buffer ", pair.from, " after buffer ", pair.to, " has taken its memory");
              });
  }
}

void verify_schedule(const Problem& problem, const Schedule& schedule) {
  ScheduleVerifier(problem, schedule).run();
  std::vector<Donation> donations;
  for (const Step& step : schedule.steps) {
    if (step.donation) donations.push_back(*step.donation);
  }
  verify_shared_memory(schedule, donations);
}

}  // namespace weft
