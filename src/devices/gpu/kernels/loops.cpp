// Loops without reductions.
#include <algorithm>

#include "devices/gpu/kernels/loop_body.h"
#include "devices/gpu/kernels/vector_loop.h"

namespace weft::gpu {
namespace {

// A GPU thread reads for this many positions before it writes any, to have enough reads in flight.
constexpr int64_t kPositionsPerThread = 4;
// In additions. A dearer loop waits for arithmetic and not for memory, so copies of it would only be slow to compile.
constexpr int64_t kDearestToUnroll = 96;
constexpr int64_t kLeastToTile = 65536;

// Moves `size` positions of an axis into a new, innermost one.
void split_off(Loop& loop, size_t axis, int64_t size) {
  loop.sizes[axis] /= size;
  loop.sizes.push_back(size);
  for (Place* place : loop.places()) {
    place->strides.push_back(place->strides[axis]);
    place->strides[axis] *= size;
  }
}

// If an operand lies across the innermost axis, gives each group a square, so that both use whole cache lines.
void tile_transposes(Loop& loop, int64_t side) {
  if (element_count(loop.sizes) < kLeastToTile) return;
  const size_t innermost = loop.sizes.size() - 1;
  for (const Place* place : loop.places()) {
    const size_t across = axes_by_stride(place->strides).back();
    if (place->buffer == kNoBuffer || !place->is_full() || across == innermost) continue;
    if (loop.sizes[across] % side != 0 || loop.sizes[innermost] % side != 0) continue;
    split_off(loop, across, side);
    split_off(loop, innermost, side);
    return;
  }
}

int64_t cost_of(const Loop& loop) {
  int64_t cost = 0;
  for (const Instruction& instruction : loop.body) cost += instruction.op != nullptr ? instruction.op->cost : 1;
  return cost;
}

struct PendingStore {
  Array array;
  std::string offset;
  std::string value;
};

std::vector<PendingStore> evaluate_at(Writer& w, const Loop& loop, const std::string& position,
                                      const PartialSums& result) {
  LoopBody body(w, loop, w.split(position, loop.sizes), sum_of_parts(w, result));
  std::vector<PendingStore> stores;
  stores.reserve(loop.stores.size());
  for (const Store& store : loop.stores) {
    stores.push_back({body.array(store), body.offset(store.place), body.value(store.value)});
  }
  return stores;
}

void write_unrolled(Writer& w, const Loop& loop, const PartialSums& result) {
  const int64_t count = element_count(loop.sizes);
  w.name("count", count);
  w.groups(ceil_div(count, kPositionsPerThread * w.target().group_size()));
  w.add("const I first = GROUP * GROUP_SIZE * $0 + THREAD;\nif (first >= count) return;", {kPositionsPerThread});
  for (int64_t i = 0; i < std::ssize(loop.stores); ++i) {
    w.add("I offsets$0[$1];\n$2 values$0[$1];",
          {i, kPositionsPerThread, form_in(w, loop, loop.body[loop.stores[i].value].dtype).working_type});
  }
  w.repeat("item", kPositionsPerThread);
  // Past the end, the thread repeats its own first position, which no other thread writes.
  const std::string position = w.let("I", "first + item * GROUP_SIZE < count ? first + item * GROUP_SIZE : first");
  const std::vector<PendingStore> stores = evaluate_at(w, loop, position, result);
  for (int64_t i = 0; i < std::ssize(stores); ++i) {
    w.add("offsets$0[item] = $1;\nvalues$0[item] = $2;", {i, stores[i].offset, stores[i].value});
  }
  w.add("}");
  w.repeat("item", kPositionsPerThread);
  w.add("if (first + item * GROUP_SIZE >= count) return;");
  for (int64_t i = 0; i < std::ssize(stores); ++i) {
    w.add(stores[i].array.store(fill("offsets$0[item]", {i}), fill("values$0[item]", {i})));
  }
  w.add("}");
}

}  // namespace

void add_loop(StepCode& step, Loop loop, const PartialSums& result) {
  if (find_reduction(loop) != nullptr) return add_reduction(step, std::move(loop), result);
  regroup(loop, {memory_order(loop)});
  tile_transposes(loop, step.target.side());
  Writer w(step);
  if (step.target.is_cpu || loop.sizes.empty() || cost_of(loop) > kDearestToUnroll) {
    for (const PendingStore& store : evaluate_at(w, loop, w.threads(element_count(loop.sizes)), result)) {
      w.add(store.array.store(store.offset, store.value));
    }
  } else if (const int64_t width = vector_width(w, loop); width > 1) {
    write_vector_loop(w, loop, width);
    return w.finish("vector map");
  } else {
    write_unrolled(w, loop, result);
  }
  w.finish("map");
}

}  // namespace weft::gpu
