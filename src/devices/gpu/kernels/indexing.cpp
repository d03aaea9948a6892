// Gather and Scatter. A scatter uses no atomics: one thread makes all the updates to an element, in their order.
#include <algorithm>

#include "devices/gpu/kernels/accumulator.h"
#include "devices/gpu/kernels/kernels.h"

namespace weft::gpu {
namespace {

// With no more updates that may collide than this, a thread goes through them all and nothing is sorted.
constexpr int64_t kMostToWalk = 64;

prim::Reduction reduction_of(prim::Combine combine) {
  if (combine == prim::Combine::Add) return prim::Reduction::Sum;
  if (combine == prim::Combine::Multiply) return prim::Reduction::Product;
  return combine == prim::Combine::Max ? prim::Reduction::Max : prim::Reduction::Min;
}

// The positions of a gather or scatter, and where in the table they lead.
struct IndexedSpace {
  const prim::Indexing& indexing;
  const Operand& table;
  std::span<const Operand> indices;
  Dims sizes;

  int64_t count(const Dims& axes) const { return element_count(sizes_of(axes)); }

  Dims sizes_of(const Dims& axes) const {
    Dims chosen;
    for (const int64_t d : axes) chosen.push_back(sizes[d]);
    return chosen;
  }

  // Sets the coordinates on these axes from their row-major index.
  void place(Writer& w, const std::string& index, const Dims& axes, Names& at) const {
    const Names coordinates = w.split(index, sizes_of(axes));
    for (size_t i = 0; i < axes.size(); ++i) at[axes[i]] = coordinates[i];
  }

  std::string walked_offset(Writer& w, Names at) const {
    const Dims table_strides = table.access.layout().strides;
    Dims strides;
    for (size_t d = 0; d < at.size(); ++d) {
      if (indexing.walks[d] < 0) at[d] = std::string("0");
      strides.push_back(indexing.walks[d] < 0 ? 0 : table_strides[indexing.walks[d]]);
    }
    return w.offset(at, strides);
  }

  // For a bad index it reports the fault and runs `give_up`.
  std::string table_offset(Writer& w, const Names& at, const std::string& give_up) const {
    const Layout layout = table.access.layout();
    Names terms{walked_offset(w, at)};
    for (size_t j = 0; j < indices.size(); ++j) {
      const int64_t axis = indexing.indexed[j];
      const std::string index = w.let("i64", w.load(indices[j], at));
      const std::string size = w.size(layout.sizes[axis]);
      w.add("if ($0 >= $1 || $0 < $2) {\n$3\n$4\n}",
            {index, size, w.size(indexing.wraps_negative ? -layout.sizes[axis] : 0),
             w.report(Fault::AxisIndex, index, size), give_up});
      terms.push_back(fill("(I)($0 < 0 ? $0 + $1 : $0) * $2", {index, size, w.size(layout.strides[axis])}));
    }
    return w.let("I", join(terms, " + "));
  }
};

class Scatterer {
 public:
  Scatterer(StepCode& step, const KernelCall& call, const prim::Scatter& scatter)
      : step_(step),
        combine_(scatter.combine),
        updates_(call.inputs[1]),
        space_{scatter.indexing, call.outputs[0], std::span(call.inputs).subspan(2), updates_.access.sizes()} {}

  void add() {
    // Positions that differ on a walked axis never collide.
    Dims walked;
    Dims free;
    Dims slice;
    Dims keyed;
    for (const int64_t d : axes_by_stride(updates_.access.layout().strides)) {
      if (space_.indexing.walks[d] >= 0) walked.push_back(d);
      if (space_.indexing.walks[d] >= 0 && !moves_an_index(d)) slice.push_back(d);
    }
    for (const int64_t d : identity_order(space_.sizes.size())) {
      if (space_.indexing.walks[d] < 0) free.push_back(d);
      if (std::ranges::count(slice, d) == 0) keyed.push_back(d);
    }
    const bool fills_device = space_.count(walked) >= step_.target.busy_groups() * step_.target.group_size();
    if (space_.count(free) <= kMostToWalk || fills_device) return add_walk(walked, free);
    add_sorted(slice, keyed);
  }

 private:
  bool replaces() const { return combine_ == prim::Combine::Replace; }

  bool moves_an_index(int64_t axis) const {
    return std::ranges::any_of(space_.indices,
                               [&](const Operand& index) { return index.access.layout().strides[axis] != 0; });
  }

  std::string combined(Writer& w, const std::string& old_value, const Names& at) const {
    return Accumulator(w, reduction_of(combine_), updates_.dtype).combined(old_value, w.load(updates_, at));
  }

  void replace(Writer& w, const std::string& target, const Names& at) const {
    const auto arrays = w.arrays_to_copy(space_.table, updates_);
    w.add(arrays.first.store(target, arrays.second.load(w.offset(at, updates_.access.layout().strides))));
  }

  void add_walk(const Dims& walked, const Dims& free) {
    Writer w(step_);
    Names at(space_.sizes.size());
    space_.place(w, w.threads(space_.count(walked)), walked, at);
    w.add("for (I update = 0; update < $0; ++update) {", {w.size(space_.count(free))});
    space_.place(w, "update", free, at);
    const std::string target = space_.table_offset(w, at, "continue;");
    if (replaces()) {
      replace(w, target, at);
    } else {
      const Array table = w.array(space_.table);
      w.add(table.store(target, combined(w, table.load(target), at)));
    }
    w.add("}");
    w.finish("scatter");
  }

  // Each key is the offset in the table of one slice of updates, or HIGHEST_I64 for a bad index.
  Operand add_keys(const Dims& keyed) {
    Operand keys = step_.scratch(DType::I64, {1, space_.count(keyed)});
    Writer w(step_);
    const std::string thread = w.threads(space_.count(keyed));
    Names at(space_.sizes.size(), "0");
    space_.place(w, thread, keyed, at);
    const Array to = w.array(keys);
    w.reach(space_.table);
    w.add(to.store(thread, space_.table_offset(w, at, to.store(thread, "HIGHEST_I64") + " return;")));
    w.finish("scatter keys");
    return keys;
  }

  void add_sorted(const Dims& slice, const Dims& keyed) {
    const SortedKeys sorted = sort_keys(step_, add_keys(keyed));
    Writer w(step_);
    const Dims sizes{space_.count(keyed), space_.count(slice)};
    const Names thread = w.split(w.threads(element_count(sizes)), sizes);
    Names at(space_.sizes.size(), "0");
    space_.place(w, thread[1], slice, at);
    const Array keys = w.array(sorted.keys);
    w.name("count", sizes[0]);
    w.add("I update = $0;\nconst i64 key = $1;\nif (key == HIGHEST_I64) return;\nconst I target = (I)key + $2;",
          {thread[0], keys.load("update"), space_.walked_offset(w, at)});
    const auto find_update = [&] {
      space_.place(w, w.let("I", "(I)$0", {w.array(sorted.positions).load("update")}), keyed, at);
    };
    if (replaces()) {
      w.add("if (update + 1 < count && $0 == key) return;", {keys.load("update + 1")});
      find_update();
      replace(w, "target", at);
    } else {
      const Array table = w.array(space_.table);
      w.add("if (update > 0 && $0 == key) return;\n$1 total = $2;\nfor (; update < count && $3 == key; ++update) {",
            {keys.load("update - 1"), table.type, table.load("target"), keys.load("update")});
      find_update();
      w.add("total = $0;\n}\n$1", {combined(w, "total", at), table.store("target", "total")});
    }
    w.finish("scatter sorted");
  }

  StepCode& step_;
  prim::Combine combine_;
  const Operand& updates_;
  IndexedSpace space_;
};

}  // namespace

void add_kernel(StepCode& step, const KernelCall& call, const prim::Gather& gather) {
  const Layout layout = call.outputs[0].access.layout();
  const IndexedSpace space{gather.indexing, call.inputs[0], std::span(call.inputs).subspan(1), layout.sizes};
  Writer w(step);
  const Names at = w.thread_for_each(layout);
  const auto arrays = w.arrays_to_copy(call.outputs[0], space.table);
  const std::string value = arrays.second.load(space.table_offset(w, at, "return;"));
  w.add(arrays.first.store(w.offset(at, layout.strides), value));
  w.finish("gather");
}

void add_kernel(StepCode& step, const KernelCall& call, const prim::Scatter& scatter) {
  Scatterer(step, call, scatter).add();
}

}  // namespace weft::gpu
