// cuDNN promises nothing of a score of -inf, and is known to give NaN for one near the end of float32's range, and in
// the gradient of a row whose log-sum-exp is below -88. So each row of a mask is moved by its greatest element, `top`:
//
//   |top| <= 64    The row stays where it is.
//   |top| <= 2^24  Top moves to 0. Subtracting it is exact for all the elements near it.
//   finite         Top swallows any score, as a dtype's lowest value does. It moves to 2^41, which does so too.
//   -inf           The row is hidden whole, and its results are set to 0.
//
// What is then very low is raised to a floor, and the log-sum-exp moves with its row.
#include "devices/cuda/attention_masks.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ops/reference.h"

namespace weft::cuda {
namespace {

constexpr double kFarthestUnmoved = 64;
constexpr double kFarthestBesideScores = 0x1p24;
// A power of two, so that it stays exact when cuDNN changes the exponential's base.
constexpr double kSwallowsScores = 0x1p41;
constexpr double kLowestFloat16 = -65504;

// A loop over four axes, in float32. An operand's axes of size 1, and those that it lacks at the end, are broadcast.
class LoopBuilder {
 public:
  explicit LoopBuilder(Dims sizes) : sizes_(std::move(sizes)) {}

  int load(const Operand& from) { return cast(add({.dtype = from.dtype, .place = place_of(from)}), DType::F32); }
  int number(double value) { return add({.kind = Instruction::Kind::Constant, .value = value}); }
  int map(std::string_view name, std::vector<int> args, DType dtype = DType::F32) {
    return add({.kind = Instruction::Kind::Map, .dtype = dtype, .op = &element_op(name), .args = std::move(args)});
  }
  int test(std::string_view name, int value, double bound) { return map(name, {value, number(bound)}, DType::Bool); }
  int where(int condition, int then, int otherwise) { return map("where", {condition, then, otherwise}); }

  Loop store(int value, const Operand& to, std::optional<prim::Reduction> reduction = {}) {
    loop_.stores.push_back({cast(value, to.dtype), place_of(to), reduction});
    std::ranges::copy_if(sizes_, std::back_inserter(loop_.sizes), [](int64_t size) { return size > 1; });
    simplify(loop_);
    return std::move(loop_);
  }

 private:
  int add(Instruction instruction) {
    loop_.body.push_back(std::move(instruction));
    return static_cast<int>(loop_.body.size()) - 1;
  }
  int cast(int value, DType dtype) { return add({.kind = Instruction::Kind::Cast, .dtype = dtype, .args = {value}}); }

  Place place_of(const Operand& operand) const {
    Dims strides = operand.access.layout().strides;
    strides.resize(sizes_.size());
    Place place{operand.buffer, operand.access.offset};
    for (size_t d = 0; d < sizes_.size(); ++d) {
      if (sizes_[d] > 1) place.strides.push_back(strides[d]);
    }
    return place;
  }

  Dims sizes_;
  Loop loop_;
};

// A row's top goes from `from` to `to`. Both are 0 if it stays.
struct RowMove {
  RowMove(LoopBuilder& b, const Operand& tops) {
    const int top = b.load(tops);
    const int zero = b.number(0);
    is_hidden = b.test("eq", top, -std::numeric_limits<double>::infinity());
    const int distance = b.where(is_hidden, zero, b.map("abs", {top}));
    from = b.where(b.test("gt", distance, kFarthestUnmoved), top, zero);
    to = b.where(b.test("gt", distance, kFarthestBesideScores), b.number(kSwallowsScores), zero);
  }

  int is_hidden, from, to;
};

// With size 1 where one of the first `axes` only repeats.
Dims sizes_without_repeats(const Operand& mask, size_t axes) {
  auto [sizes, strides] = mask.access.layout();
  for (size_t d = 0; d < axes; ++d) sizes[d] = strides[d] == 0 ? 1 : sizes[d];
  return sizes;
}

// cuDNN broadcasts a bias over the batch and the heads.
Dims bias_sizes(const Operand& mask) { return sizes_without_repeats(mask, 2); }

class MaskRewriter {
 public:
  explicit MaskRewriter(Buffers& buffers) : buffers_(buffers) {}

  // Layers that share a mask share its bias, for as long as the mask stays as it is.
  void keep(Step step) {
    for (const BufferId written : step.use().writes) {
      std::erase_if(biases_, [&](const Bias& bias) { return bias.mask.buffer == written; });
    }
    steps_.push_back(std::move(step));
  }

  void rewrite(Step step, std::span<Step> later) {
    like_ = {.origin = step.origin, .graph_nodes = step.graph_nodes};
    KernelCall& call = step.call.value();
    const MaskInputs masks(call);
    const bool is_forward = is_any_of<prim::Attention>(call.primitive);
    std::optional<Operand> tops;
    if (masks.added) {
      const Bias bias = bias_for(call.inputs[*masks.added]);
      call.inputs[*masks.added] = bias.values;
      tops = bias.tops;
    }
    if (masks.kept) {
      call.inputs[*masks.kept] =
          factors(call.inputs[*masks.kept], call.inputs[0].dtype, is_forward ? tops : std::nullopt);
    }
    std::vector<Loop> after;
    if (tops && is_forward) {
      if (!masks.kept) zero_hidden_rows(call.outputs[0], *tops, later, after);
      move_log_sums_back(call.outputs[1], *tops, after);
    } else if (tops) {
      call.inputs[5] = moved_log_sums(call.inputs[5], *tops);
    }
    keep(std::move(step));
    for (Loop& loop : after) add(std::move(loop));
  }

  std::vector<Step> finish() && { return std::move(steps_); }

 private:
  struct Bias {
    Operand mask, tops, values;
  };

  void add(Loop loop) { steps_.emplace_back(like_).loop = std::move(loop); }
  Operand temporary(DType dtype, const Dims& sizes) {
    return buffers_.add_temporary(-1, dtype, Layout::contiguous(sizes), false);
  }

  Bias bias_for(const Operand& mask) {
    for (const Bias& known : biases_) {
      if (known.mask.buffer == mask.buffer && known.mask.access == mask.access) return known;
    }
    Dims sizes = sizes_without_repeats(mask, 3);
    LoopBuilder search(sizes);
    sizes[3] = 1;
    const Operand tops = temporary(DType::F32, sizes);
    add(search.store(search.load(mask), tops, prim::Reduction::Max));

    Layout layout = Layout::contiguous(bias_sizes(mask));
    const BufferId buffer = buffers_.add({.bytes = byte_count(layout.sizes, mask.dtype),
                                          .format = std::string(kBiasFormat),
                                          .dtype = mask.dtype,
                                          .layout = layout});
    LoopBuilder b(layout.sizes);
    const RowMove move(b, tops);
    const int moved = b.map("sub", {b.load(mask), move.from});
    const int raised =
        b.map("maximum", {moved, b.number(mask.dtype == DType::F16 ? kLowestFloat16 : -kSwallowsScores)});
    add(b.store(b.where(b.test("eq", moved, 0), move.to, raised), {buffer, mask.dtype, Access::of(layout)}));

    for (size_t d = 0; d < 2; ++d) layout.strides[d] *= layout.sizes[d] > 1 ? 1 : 0;
    layout.sizes = mask.access.sizes();
    return biases_.emplace_back(Bias{mask, tops, {buffer, mask.dtype, Access::of(layout)}});
  }

  // With `tops` it also drops every weight of a hidden row, which gives that row's zeros at no further cost.
  Operand factors(const Operand& kept, DType dtype, const std::optional<Operand>& tops) {
    Operand result = temporary(dtype, kept.access.sizes());
    LoopBuilder b(kept.access.sizes());
    const int factor = b.load(kept);
    add(b.store(tops ? b.where(RowMove(b, *tops).is_hidden, b.number(0), factor) : factor, result));
    return result;
  }

  // The loops that round the output do it if they can.
  void zero_hidden_rows(Operand& output, const Operand& tops, std::span<Step> later, std::vector<Loop>& after) {
    if (output.buffer == kNoBuffer) return;
    const Layout layout = output.access.layout();
    const Operand wanted = std::exchange(
        output, buffers_.add_temporary(-1, output.dtype, Layout::dense(layout.sizes, order_of(layout)), false));
    LoopBuilder b(layout.sizes);
    Loop zeroing = b.store(b.where(RowMove(b, tops).is_hidden, b.number(0), b.load(output)), wanted);
    bool is_stored = buffers_[wanted.buffer].role != BufferRole::Temporary;
    for (Step& reader : later) {
      if (std::ranges::count(reader.use().reads, wanted.buffer) == 0) continue;
      std::optional<Loop> both = reader.call ? std::nullopt : merged(zeroing, reader.loop.value());
      is_stored = is_stored || !both;
      if (!both) continue;
      both->stores.erase(both->stores.begin());
      reader.loop = std::move(both);
      reader.donation.reset();
    }
    if (is_stored) after.push_back(std::move(zeroing));
  }

  void move_log_sums_back(Operand& output, const Operand& tops, std::vector<Loop>& after) {
    if (output.buffer == kNoBuffer) return;
    const Operand wanted = std::exchange(output, temporary(output.dtype, output.access.sizes()));
    LoopBuilder b(wanted.access.sizes());
    const RowMove move(b, tops);
    const int log_sum = b.map("add", {b.map("sub", {b.load(output), move.to}), move.from});
    after.push_back(b.store(b.where(move.is_hidden, b.number(0), log_sum), wanted));
  }

  // A hidden row keeps its 0, which is so far above the floor that its weights vanish.
  Operand moved_log_sums(const Operand& log_sums, const Operand& tops) {
    Operand result = temporary(log_sums.dtype, log_sums.access.sizes());
    LoopBuilder b(log_sums.access.sizes());
    const RowMove move(b, tops);
    add(b.store(b.map("add", {b.map("sub", {b.load(log_sums), move.from}), move.to}), result));
    return result;
  }

  Buffers& buffers_;
  std::vector<Step> steps_;
  std::vector<Bias> biases_;
  Step like_;  // what a new step takes from its attention
};

}  // namespace

MaskInputs::MaskInputs(const KernelCall& call) {
  const auto* forward = std::get_if<prim::Attention>(&call.primitive);
  rule = forward != nullptr ? forward->rule : std::get<prim::AttentionBackward>(call.primitive).rule;
  const size_t first = forward != nullptr ? 3 : 6;
  if (call.inputs.size() > first + rule.extra_inputs()) added = first;
  if (has_dropout(call.primitive)) kept = call.inputs.size() - 1;
}

int64_t rewritten_mask_bytes(const KernelCall& call) {
  const MaskInputs masks(call);
  if (masks.kept) return byte_count(call.inputs[*masks.kept].access.sizes(), call.inputs[0].dtype);
  return masks.added ? byte_count(bias_sizes(call.inputs[*masks.added]), call.inputs[0].dtype) : 0;
}

void rewrite_masks(std::vector<Step>& steps, Buffers& buffers, const std::function<bool(const Step&)>& suits) {
  MaskRewriter rewriter(buffers);
  for (size_t i = 0; i < steps.size(); ++i) {
    Step& step = steps[i];
    if (step.call && is_any_of<prim::Attention, prim::AttentionBackward>(step.call->primitive) &&
        rewritten_mask_bytes(*step.call) > 0 && suits(step)) {
      rewriter.rewrite(std::move(step), std::span(steps).subspan(i + 1));
    } else {
      rewriter.keep(std::move(step));
    }
  }
  steps = std::move(rewriter).finish();
}

}  // namespace weft::cuda
