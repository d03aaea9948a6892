#include "passes/pipelines.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace weft {
namespace {

// With fewer, the whole tensor is small enough to stay in the last cache.
constexpr int64_t kFewestTurns = 4;
// Each turn packs the weights again, or adds up their gradient, so it must be this many times their size.
constexpr int64_t kLeastTurnToWeights = 32;
// Each lane has totals of its own to add up.
constexpr int64_t kMostLanesPerThread = 8;
// How far apart a pipeline's steps may be at first. It keeps planning linear in the graph's size.
constexpr size_t kWidestSpan = 64;

bool is_convolution(const Primitive& primitive) {
  return is_any_of<prim::Conv, prim::ConvInputGrad, prim::ConvWeightGrad>(primitive);
}

// Whether each image lies within its own equal share of the buffer.
bool splits_by_image(const Operand& operand, const Buffer& buffer) {
  const Layout layout = operand.access.layout();
  int64_t last = operand.access.offset;
  for (size_t d = 1; d < layout.sizes.size(); ++d) last += (layout.sizes[d] - 1) * layout.strides[d];
  return is_float(operand.dtype) && std::ranges::min(layout.strides) >= 0 && last < layout.strides[0] &&
         layout.sizes[0] * layout.strides[0] * size_of(operand.dtype) == buffer.bytes;
}

// Whether the step is a loop that goes through all its large operands in step, and fills only such buffers.
bool can_feed(const Step& step, const Buffers& buffers, const std::vector<bool>& carried) {
  if (step.call || !step.loop) return false;
  const Loop& loop = *step.loop;
  const Dims& strides = loop.stores[0].place.strides;
  const auto fills = [&](const Store& store) {
    const int64_t bytes = byte_count(loop.sizes, loop.body[store.value].dtype);
    return carried[store.place.buffer] && !store.reduction && store.place.offset == 0 &&
           store.place.strides == strides && bytes == buffers[store.place.buffer].bytes;
  };
  const auto keeps_step = [&](const Instruction& load) {
    return load.kind != Instruction::Kind::Load || !load.place.is_full() || load.place.strides == strides;
  };
  return std::ranges::all_of(loop.stores, fills) && std::ranges::all_of(loop.body, keeps_step);
}

int64_t weight_bytes(const KernelCall& call) {
  if (!is_convolution(call.primitive)) return 0;
  const Operand& weight = is_any_of<prim::ConvWeightGrad>(call.primitive) ? call.outputs[0] : call.inputs[1];
  return byte_count(weight.access.sizes(), weight.dtype);
}

class Former {
 public:
  Former(std::vector<Step>& steps, Buffers& buffers, Caches caches)
      : steps_(steps), buffers_(buffers), caches_(caches), users_(buffers.count()) {
    const std::vector<bool> carried = find_pipeline_buffers(steps, buffers, caches);
    for (const Step& step : steps) uses_.push_back(step.use());
    for (size_t i = 0; i < steps.size(); ++i) {
      if (can_feed(steps[i], buffers, carried)) {
        for (const BufferId buffer : uses_[i].writes) users_[buffer].push_back(i);
      }
      for (const BufferId buffer : uses_[i].reads) {
        if (!users_[buffer].empty()) users_[buffer].push_back(i);
      }
    }
  }

  std::vector<Pipeline> run() {
    std::vector<Step> ordered;
    std::vector<Pipeline> pipelines;
    std::vector<bool> taken(steps_.size());
    std::vector<Group> ending_at(steps_.size());
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!taken[i] && !steps_[i].call && !uses_[i].writes.empty() && !users_[uses_[i].writes[0]].empty()) {
        Group group = group_of(i);
        if (*group.steps.begin() == i && can_wait(group) && choose_turns(group)) {
          for (const size_t member : group.steps) taken[member] = true;
          ending_at[*group.steps.rbegin()] = std::move(group);
        }
      }
    }
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!taken[i]) ordered.push_back(std::move(steps_[i]));
      const Group& group = ending_at[i];
      if (group.steps.empty()) continue;
      pipelines.push_back(
          {ordered.size(), group.steps.size(), group.turns, group.lanes, {group.buffers.begin(), group.buffers.end()}});
      std::vector<size_t> members(group.steps.begin(), group.steps.end());
      std::stable_partition(members.begin(), members.end(), [&](size_t member) { return !steps_[member].call; });
      for (const size_t member : members) ordered.push_back(std::move(steps_[member]));
      for (const BufferId buffer : group.buffers) buffers_.resize(buffer, buffers_[buffer].bytes / group.turns);
    }
    steps_ = std::move(ordered);
    return pipelines;
  }

 private:
  struct Group {
    std::set<size_t> steps;
    std::set<BufferId> buffers;
    int64_t turns = 1;
    int lanes = 1;
  };

  // The steps that carried buffers connect with this one, or enough of them to span too much.
  Group group_of(size_t first) const {
    Group group{{first}};
    for (std::vector<size_t> pending{first}; !pending.empty() && group.steps.size() <= kWidestSpan;) {
      const BufferUse& use = uses_[pending.back()];
      pending.pop_back();
      for (const auto* list : {&use.reads, &use.writes}) {
        for (const BufferId buffer : *list) {
          if (users_[buffer].empty() || !group.buffers.insert(buffer).second) continue;
          for (const size_t user : users_[buffer]) {
            if (group.steps.insert(user).second) pending.push_back(user);
          }
        }
      }
    }
    return group;
  }

  // Whether all the steps can run in the place of the last: nothing up to there touches what a kernel writes.
  bool can_wait(const Group& group) const {
    const size_t last = *group.steps.rbegin();
    if (last - *group.steps.begin() >= kWidestSpan) return false;
    std::vector<BufferId> written;
    for (size_t i = *group.steps.begin(); i <= last; ++i) {
      for (const auto* list : {&uses_[i].reads, &uses_[i].writes}) {
        if (std::ranges::find_first_of(*list, written) != list->end()) return false;
      }
      if (steps_[i].call && group.steps.contains(i)) {
        written.insert(written.end(), uses_[i].writes.begin(), uses_[i].writes.end());
      }
    }
    return true;
  }

  bool choose_turns(Group& group) const {
    int64_t bytes = 0;
    for (const BufferId buffer : group.buffers) bytes += buffers_[buffer].bytes;
    int64_t images = 0;
    int64_t least_bytes = 0;
    for (const size_t member : group.steps) {
      const std::optional<KernelCall>& call = steps_[member].call;
      if (!call) continue;
      // A weight's gradient is added up as plain memory.
      if (is_any_of<prim::ConvWeightGrad>(call->primitive) && call->outputs[0].access.offset != 0) return false;
      images = std::gcd(images, axis_size(call->inputs[0].access.axes[0]));
      least_bytes = std::max(least_bytes, kLeastTurnToWeights * weight_bytes(*call));
    }
    const auto turns_of = [&](int64_t turn_bytes) {
      int64_t turns = std::min(images, bytes / std::max(least_bytes, turn_bytes));
      while (turns >= kFewestTurns && images % turns != 0) --turns;
      return turns;
    };
    const int64_t threads = caches_.threads;
    group.turns = turns_of(caches_.bytes_each);
    if (group.turns % threads != 0 && group.turns < 4 * threads) {
      group.turns = turns_of(threads * caches_.bytes_each);
    } else if (threads > 1) {
      group.lanes = static_cast<int>(std::min(group.turns, kMostLanesPerThread * threads));
    }
    return group.turns >= kFewestTurns;
  }

  std::vector<Step>& steps_;
  Buffers& buffers_;
  Caches caches_;
  std::vector<BufferUse> uses_;
  std::vector<std::vector<size_t>> users_;  // of each buffer that a loop can feed to a pipeline
};

}  // namespace

bool has_batch_axis(const Primitive& primitive, size_t input) {
  if (is_any_of<prim::ConvWeightGrad>(primitive)) return true;
  return input == 0 && is_any_of<prim::Conv, prim::ConvInputGrad, prim::MaxPool, prim::SumPool>(primitive);
}

std::vector<bool> find_pipeline_buffers(const std::vector<Step>& steps, const Buffers& buffers, Caches caches) {
  std::vector<bool> carried(buffers.count());
  for (BufferId id = 0; id < buffers.count() && caches.bytes_each > 0; ++id) {
    carried[id] = buffers[id].role == BufferRole::Temporary && !buffers[id].constant &&
                  buffers[id].bytes > caches.threads * caches.bytes_each;
  }
  const auto rule_out = [&](BufferId buffer) {
    if (buffer != kNoBuffer) carried[buffer] = false;
  };
  std::vector<bool> written(buffers.count());
  for (const Step& step : steps) {
    // A turn's share must be whole after one loop, which it is not when a slice is written over a fill.
    for (const BufferId buffer : step.use().writes) {
      if (written[buffer]) rule_out(buffer);
      written[buffer] = true;
    }
    if (step.loop) {
      for (const Instruction& load : step.loop->body) rule_out(load.place.buffer);
    }
    for (size_t i = 0; step.call && i < step.call->inputs.size(); ++i) {
      const Operand& input = step.call->inputs[i];
      if (input.buffer == kNoBuffer || !carried[input.buffer]) continue;
      if (!has_batch_axis(step.call->primitive, i) || !splits_by_image(input, buffers[input.buffer]) ||
          axis_size(input.access.axes[0]) < kFewestTurns) {
        rule_out(input.buffer);
      }
    }
  }
  return carried;
}

std::vector<Pipeline> form_pipelines(std::vector<Step>& steps, Buffers& buffers, Caches caches) {
  return Former(steps, buffers, caches).run();
}

}  // namespace weft
