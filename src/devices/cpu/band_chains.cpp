#include "devices/cpu/band_chains.h"

#include <algorithm>

namespace weft::cpu {
namespace {

// How far apart a chain's steps may be. It keeps planning linear in the graph's size.
constexpr size_t kFurthestApart = 32;

const prim::ConvGeometry& conv_geometry(const Step& step) {
  return std::get<prim::Conv>(step.call->primitive).geometry;
}

// A convolution of flat images, each of whose rows reads some row of its input.
bool runs_by_rows(const Step& step) {
  if (!step.call || !step.loop || step.constant || !is_any_of<prim::Conv>(step.call->primitive)) return false;
  const Operand& input = step.call->inputs[0];
  const Dims weight = step.call->inputs[1].access.sizes();
  const prim::ConvGeometry& geometry = conv_geometry(step);
  return is_float(input.dtype) && element_count(input.access.sizes()) > 0 && input.access.sizes()[2] == 1 &&
         weight[2] == 1 && geometry.padding[0] == 0 && geometry.stride[1] <= input.access.sizes()[3] &&
         geometry.padding[1] <= (weight[3] - 1) * geometry.dilation[1];
}

bool is_depthwise(const Step& step) {
  return step.call->inputs[1].access.sizes()[1] == 1 && conv_geometry(step).groups > 1;
}

bool has_one_tap(const Step& step) {
  const Dims weight = step.call->inputs[1].access.sizes();
  return weight[3] == 1 && weight[4] == 1;
}

// Whether the writer's epilogue stores just the reader's input, and does the same at every pixel. It then need not know
// where in the image a band lies.
bool hands_on(const Step& writer, const Step& reader) {
  const Operand& image = reader.call->inputs[0];
  const Dims sizes = writer.call->outputs[0].access.sizes();
  if (image.access.sizes() != sizes || !is_dense_channels_last(image) || loads_from(*reader.loop, image.buffer) ||
      reader.call->inputs[1].buffer == image.buffer || writer.loop->stores.size() != 1) {
    return false;
  }
  const Loop loop = LoopSpace::for_epilogue(*writer.loop, result_shape(*writer.call), false).loop;
  const Store& store = loop.stores[0];
  return !store.reduction && loop.body[store.value].dtype == image.dtype &&
         loop.sizes == Dims{element_count(sizes) / sizes[1], sizes[1]} &&
         store.place == Place{image.buffer, 0, {sizes[1], 1}} &&
         std::ranges::none_of(loop.body,
                              [](const Instruction& at) { return at.has_place() && at.place.strides[0] != 0; });
}

class ChainFinder {
 public:
  ChainFinder(std::span<const Step> steps, const Buffers& buffers, std::span<const Pipeline> pipelines)
      : steps_(steps), buffers_(buffers), users_(buffers.count()), is_taken_(steps.size()) {
    for (size_t i = 0; i < steps.size(); ++i) {
      const BufferUse& use = uses_.emplace_back(steps[i].use());
      for (const auto* list : {&use.reads, &use.writes}) {
        for (const BufferId buffer : *list) users_[buffer].push_back(i);
      }
    }
    for (const Pipeline& pipeline : pipelines) {
      std::fill_n(is_taken_.begin() + static_cast<ptrdiff_t>(pipeline.first_step), pipeline.steps, true);
    }
  }

  std::vector<BandChain> run(int threads) {
    std::vector<BandChain> chains;
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!is_free(i) || !is_depthwise(steps_[i])) continue;
      std::vector<size_t> members{i};
      // Any other may be Winograd's, whose tiles a band would cut.
      const auto before = link_through(steps_[i].call->inputs[0].buffer);
      if (before && (has_one_tap(steps_[before->first]) || conv_geometry(steps_[before->first]).stride[1] > 1)) {
        members.insert(members.begin(), before->first);
      }
      const auto after = link_through(steps_[i].loop->stores[0].place.buffer);
      if (after && has_one_tap(steps_[after->second]) && conv_geometry(steps_[after->second]).stride[1] == 1) {
        members.push_back(after->second);
      }
      if (members.size() == 1 || !can_run_together(members)) continue;
      std::vector<const KernelCall*> calls;
      calls.reserve(members.size());
      for (const size_t member : members) calls.push_back(&*steps_[member].call);
      const BandPlan plan(calls, threads);
      if (!plan.pays()) continue;
      for (const size_t member : members) is_taken_[member] = true;
      chains.push_back({members, plan});
    }
    return chains;
  }

 private:
  bool is_free(size_t step) const { return !is_taken_[step] && runs_by_rows(steps_[step]); }

  // The two convolutions that a buffer lies between, if it serves nothing else.
  std::optional<std::pair<size_t, size_t>> link_through(BufferId buffer) const {
    const std::vector<size_t>& users = users_[buffer];
    if (buffers_[buffer].role != BufferRole::Temporary || users.size() != 2 || users[1] - users[0] > kFurthestApart ||
        !is_free(users[0]) || !is_free(users[1]) || steps_[users[1]].call->inputs[0].buffer != buffer ||
        !hands_on(steps_[users[0]], steps_[users[1]])) {
      return std::nullopt;
    }
    return std::pair{users[0], users[1]};
  }

  // Whether nothing up to the last member's end writes over what an earlier one reads.
  bool can_run_together(const std::vector<size_t>& members) const {
    std::vector<BufferId> read;
    for (size_t i = members.front(); i <= members.back(); ++i) {
      const bool takes_over = steps_[i].donation && std::ranges::count(read, steps_[i].donation->from) > 0;
      if (takes_over || std::ranges::find_first_of(uses_[i].writes, read) != uses_[i].writes.end()) return false;
      if (std::ranges::count(members, i) > 0) read.insert(read.end(), uses_[i].reads.begin(), uses_[i].reads.end());
    }
    return true;
  }

  std::span<const Step> steps_;
  const Buffers& buffers_;
  std::vector<BufferUse> uses_;
  std::vector<std::vector<size_t>> users_;  // of each buffer, in order
  std::vector<bool> is_taken_;
};

}  // namespace

std::vector<BandChain> find_band_chains(std::span<const Step> steps, const Buffers& buffers,
                                        std::span<const Pipeline> pipelines, int threads) {
  if (std::ranges::none_of(steps, [](const Step& step) { return runs_by_rows(step) && is_depthwise(step); })) return {};
  return ChainFinder(steps, buffers, pipelines).run(threads);
}

}  // namespace weft::cpu
