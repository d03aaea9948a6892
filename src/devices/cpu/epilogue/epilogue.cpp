#include "devices/cpu/epilogue/epilogue.h"

#include "devices/cpu/loops/roundings.h"
#include "passes/coverage.h"

namespace weft::cpu {
namespace {

std::optional<PostOpsPlan> take_post_ops(LoopSpace& space, PostOpSupport support, bool joins_chains) {
  if (joins_chains) turn_roundings_into_maps(space.loop);  // which drops those that stand before a clamp
  return PostOpsPlan::take_from(space, support);
}

}  // namespace

Epilogue::Epilogue(LoopSpace space, DType compute, PostOpSupport post_op_support, const LoopFunctions& functions,
                   bool joins_chains)
    : compute_(compute),
      post_ops_(take_post_ops(space, post_op_support, joins_chains)),
      destination_(take_destination(space, compute)),
      program_(std::move(space), destination_.buffer, functions, joins_chains) {
  if (post_ops_) cover(Optimisation::PostOps);
}

std::string Epilogue::description() const {
  if (!post_ops_) return program_.description;
  return post_ops_->description() + (program_.description.empty() ? "" : ", ") + program_.description;
}

Epilogue::Destination Epilogue::take_destination(LoopSpace& space, DType compute) {
  Loop& loop = space.loop;
  Destination destination;
  for (auto store = loop.stores.begin(); store != loop.stores.end(); ++store) {
    const std::optional<int64_t> apart = space.stride_of_rows(store->place);
    if (!apart) continue;
    const int64_t stride = space.rows == 1 ? space.columns : *apart;
    if (store->reduction || loop.body[store->value].dtype != compute || stride < space.columns ||
        loads_from(loop, store->place.buffer))
      continue;
    destination = {store->place.buffer, store->place.offset, stride,
                   loop.body[store->value].kind == Instruction::Kind::Result};
    if (destination.holds_result) {
      loop.stores.erase(store);
      break;
    }
  }
  return destination;
}

EpilogueSink::EpilogueSink(const Epilogue& epilogue, LoopRun& run, const Frame& frame, int64_t first_row,
                           std::optional<int> task)
    : epilogue_(epilogue), run_(run), frame_(frame), first_row_(first_row), task_(task) {
  destination_stride = epilogue_.destination_.stride;
  destination = frame.address(epilogue_.destination_.buffer,
                              epilogue_.destination_.offset + first_row_ * destination_stride, epilogue_.compute_);
  if (epilogue_.post_ops_) post_ops = epilogue_.post_ops_->in(frame).from(first_row_, 0);
}

void EpilogueSink::accept(int part, void* block, int64_t row_stride, Range rows, Range columns) {
  const LoopProgram& program = epilogue_.program_;
  if (epilogue_.destination_.holds_result) {
    void* const place = static_cast<char*>(destination) +
                        (rows.begin * destination_stride + columns.begin) * size_of(epilogue_.compute_);
    if (block != place) {
      program.functions->write(block, row_stride, place, epilogue_.compute_, destination_stride, 1,
                               {rows.size(), columns.size()});
    }
  }
  if (!program.ops.empty())
    run_.run_block(task_.value_or(0) + part, frame_, in_whole(rows), columns, block, row_stride);
}

PrefetchRanges EpilogueSink::ranges_to_prefetch(Range rows, Range columns) const {
  return run_.ranges_to_prefetch(frame_, in_whole(rows), columns, epilogue_.destination_.buffer);
}

}  // namespace weft::cpu
