#include "devices/cpu/bands.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/memory.h"
#include "devices/cpu/machine.h"
#include "passes/verify/invalid_plan.h"

namespace weft::cpu {
namespace {

// With fewer, a product would mostly wait for its weights.
constexpr int64_t kFewestBandPixels = 20;
// The slowest thread's work, over an even share of what the convolutions alone would do.
constexpr double kMostExtraWork = 1.35;

int64_t pixels_in_row(const KernelCall& call) { return extent(call.outputs[0], kWidthAxis); }

// Of the dense channels-last image that a stage hands on.
int64_t carried_row_bytes(const Operand& image) {
  return extent(image, 1) * extent(image, kWidthAxis) * size_of(image.dtype);
}

double work_in_row(const KernelCall& call) {
  return static_cast<double>(pixels_in_row(call)) * static_cast<double>(element_count(call.inputs[1].access.sizes()));
}

// One thread's share of one run.
class BandRun {
 public:
  BandRun(const BoundBands& bands, const Frame& shared, EpilogueRun& last, int part)
      : stages_(bands.stages),
        addresses_(shared.buffers.begin(), shared.buffers.end()),
        frame_{addresses_, shared.threads, shared.seed},
        last_(last),
        part_(part) {
    for (size_t stage = 0; stage + 1 < stages_.size(); ++stage) {
      const Operand& carried = stages_[stage + 1].call.inputs[0];
      carried_[stage] = allocate_scratch(stages_[stage].most_rows * carried_row_bytes(carried));
      addresses_[carried.buffer] = carried_[stage].get();
      epilogues_[stage].emplace(*stages_[stage].epilogue, frame_, part + 1);
    }
  }

  void run(size_t index, const BandPiece& piece) {
    const BoundBands::Stage& stage = stages_[index];
    const KernelCall& call = stage.call;
    const bool is_last = index + 1 == stages_.size();
    if (piece.kept.size() > 0) {
      const int64_t bytes = carried_row_bytes(stages_[index + 1].call.inputs[0]);
      auto* const rows = static_cast<char*>(carried_[index].get());
      std::memmove(rows, rows + piece.kept_at * bytes, piece.kept.size() * bytes);
    }
    if (piece.rows.size() == 0) return;

    const Operand& input = call.inputs[0];
    const Operand& weight = call.inputs[1];
    // What a stage hands on starts at the first row that the next one reads.
    const int64_t first = index > 0 ? 0
                                    : input.access.offset + axis_offset(input.access.axes[0], piece.image) +
                                          axis_offset(input.access.axes[kHeightAxis], piece.source.begin);
    const std::array inputs{frame_.address(input.buffer, first, input.dtype),
                            frame_.address(weight.buffer, weight.access.offset, weight.dtype)};
    const int64_t row =
        is_last ? piece.image * extent(call.outputs[0], kHeightAxis) + piece.rows.begin : piece.kept.size();
    EpilogueSink sink(is_last ? last_ : *epilogues_[index], row * pixels_in_row(call), part_);
    const PackedKernel& launched = stage.kernels.at(piece.conv_rows().shape());
    launched.kernel->run({inputs, {}, frame_.address(launched.packed, 0, DType::U8), &sink, frame_.threads});
  }

 private:
  const std::vector<BoundBands::Stage>& stages_;
  std::vector<void*> addresses_;
  Frame frame_;
  EpilogueRun& last_;
  int part_;
  std::array<Storage, BandPlan::kMostStages - 1> carried_;
  std::array<std::optional<EpilogueRun>, BandPlan::kMostStages - 1> epilogues_;
};

}  // namespace

BandPlan::BandPlan(std::span<const KernelCall* const> calls, int threads) : images_(extent(calls[0]->inputs[0], 0)) {
  verify(calls.size() <= kMostStages, "bands have ", calls.size(), " stages, expected at most ", kMostStages);
  double work = 0;
  for (const KernelCall* call : calls) {
    const prim::ConvGeometry& geometry = std::get<prim::Conv>(call->primitive).geometry;
    axes_.push_back({extent(call->inputs[0], kHeightAxis), extent(call->outputs[0], kHeightAxis),
                     extent(call->inputs[1], kHeightAxis), geometry.stride[1], geometry.padding[1],
                     geometry.dilation[1], false, false});
    work += work_in_row(*call) * static_cast<double>(images_ * axes_.back().targets);
  }
  int64_t bytes = 0;  // that are handed on for each row of the last stage
  for (size_t stage = calls.size() - 1, rows = 1; stage > 0; --stage) {
    rows *= axes_[stage].stride;
    bytes += static_cast<int64_t>(rows) * carried_row_bytes(calls[stage]->inputs[0]);
  }
  band_rows_ = std::max<int64_t>(cache_sizes().l2 / 2 / bytes, 1);
  const int useful_threads = parts_for(work, threads);
  const int64_t lines = images_ * axes_.back().targets;
  parts_ = static_cast<int>(std::min<int64_t>(useful_threads, lines));
  const int64_t height = std::min({band_rows_, axes_.back().targets, lines / parts_});
  if (height * pixels_in_row(*calls.back()) < kFewestBandPixels) return;

  double slowest = 0;
  for (int part = 0; part < parts_; ++part) {
    double own = 0;
    for_each_piece(part, [&](size_t stage, const BandPiece& piece) {
      own += work_in_row(*calls[stage]) * static_cast<double>(piece.rows.size());
    });
    slowest = std::max(slowest, own);
  }
  pays_ = slowest * useful_threads <= kMostExtraWork * work;
}

int64_t BandPlan::next_band(Range lines, std::array<BandPiece, kMostStages>& pieces) const {
  const int64_t image = lines.begin / axes_.back().targets;
  const int64_t first = lines.begin % axes_.back().targets;
  const int64_t rest = std::min(lines.size(), axes_.back().targets - first);
  const int64_t height = ceil_div(rest, ceil_div(rest, band_rows_));
  Range wanted{first, first + height};
  for (size_t stage = axes_.size(); stage-- > 0;) {
    BandPiece& piece = pieces[stage];
    const SlidingAxis& axis = axes_[stage];
    const int64_t fresh = piece.image == image ? std::clamp(piece.rows.end, wanted.begin, wanted.end) : wanted.begin;
    const Range rows{fresh, wanted.end};
    const Range source = axis.reach(rows);
    piece = {image,
             rows,
             source,
             source.begin - (rows.begin * axis.stride - axis.padding),
             {wanted.begin, fresh},
             wanted.begin - piece.kept.begin};
    wanted = source;
  }
  return height;
}

void BoundBands::run(const Frame& frame) const {
  EpilogueRun last(*stages.back().epilogue, frame, plan.parts());
  frame.threads.run(plan.parts(), [&](int part) {
    BandRun own(*this, frame, last, part);
    plan.for_each_piece(part, [&](size_t stage, const BandPiece& piece) { own.run(stage, piece); });
  });
  last.finish();
}

}  // namespace weft::cpu
