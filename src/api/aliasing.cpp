#include "api/aliasing.h"

#include <algorithm>

#include "ops/op.h"

namespace weft::v1::detail {
namespace {

uintptr_t address_of(const weft::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); }

// How many elements each of the tensor's lies past `origin`.
NodeRef positions_of(TypedGraph& graph, const weft::Tensor& tensor, uintptr_t origin) {
  const auto first = static_cast<int64_t>(address_of(tensor) - origin) / size_of(tensor.dtype);
  NodeRef positions = graph.add_node("full", {integers(tensor.sizes()), {Scalar(first)}, {DType::I64}});
  for (size_t axis = 0; axis < tensor.sizes().size(); ++axis) {
    Dims along(tensor.sizes().size(), 1);
    along[axis] = tensor.sizes()[axis];
    const NodeRef steps =
        graph.add_node("reshape", {{graph.add_node("arange", {{Scalar(along[axis])}})}, integers(along)});
    positions = graph.add_node("add.Tensor", {{positions}, {steps}, {Scalar(tensor.strides()[axis])}});
  }
  return positions;
}

}  // namespace

GraphArg integers(const Dims& values) {
  GraphArg::List list;
  for (const int64_t value : values) list.push_back({Scalar(value)});
  return {std::move(list)};
}

NodeRef write_through(TypedGraph& graph, NodeRef source, const View& view, NodeRef value) {
  const auto with_view_args = [&](GraphArg::List args) {
    args.insert(args.end(), view.args.begin(), view.args.end());
    return args;
  };
  if (view.op == "flip" || view.op == "transpose.int") return graph.add_node(view.op, with_view_args({{value}}));
  if (view.op == "permute") {
    const auto& axes = *view.args[0].get_if<GraphArg::List>();
    const int64_t rank = std::ssize(axes);
    Dims inverse(rank);
    for (int64_t i = 0; i < rank; ++i) inverse[(axes[i].get_if<Scalar>()->to_int() + rank) % rank] = i;
    return graph.add_node("permute", {{value}, integers(inverse)});
  }
  if (const ops::Op* scatter = ops::find_op(view.op)->related("scatter")) {
    return graph.add_node(scatter->name, with_view_args({{source}, {value}}));
  }
  return graph.add_node("reshape", {{value}, integers(view.source_sizes)});
}

NodeRef after_overlapping_write(TypedGraph& graph, const weft::Tensor& reader, NodeRef old, const weft::Tensor& writer,
                                NodeRef written) {
  if (reader.dtype != writer.dtype || (address_of(reader) - address_of(writer)) % size_of(reader.dtype) != 0) {
    fail(ErrorKind::Unsupported, "got a ", TensorType{reader.dtype, reader.sizes()}, " that overlaps a ",
         TensorType{writer.dtype, writer.sizes()},
         " which is written or differentiated, expected the same dtype and whole elements in common");
  }
  const uintptr_t origin = std::min(extent_of(reader).begin, extent_of(writer).begin);
  const uintptr_t end = std::max(extent_of(reader).end, extent_of(writer).end);
  const Dims span{static_cast<int64_t>(end - origin) / size_of(reader.dtype)};
  const GraphArg to{GraphArg::List{{positions_of(graph, writer, origin)}}};
  const GraphArg from{GraphArg::List{{positions_of(graph, reader, origin)}}};
  const auto through_memory = [&](NodeRef values, DType dtype) {
    const NodeRef blank = graph.add_node("zeros", {integers(span), {dtype}});
    return graph.add_node("index.Tensor",
                          {{graph.add_node("index_put", {{blank}, to, {values}, {Scalar(false)}})}, from});
  };
  const NodeRef is_shared =
      through_memory(graph.add_node("ones", {integers(writer.sizes()), {DType::Bool}}), DType::Bool);
  return graph.add_node("where.self", {{is_shared}, {through_memory(written, writer.dtype)}, {old}});
}

Dims overlap_pattern(std::span<const Tensor> tensors) {
  std::vector<std::pair<Extent, int64_t>> extents;
  extents.reserve(tensors.size());
  for (int64_t i = 0; i < std::ssize(tensors); ++i)
    extents.emplace_back(extent_of(Internals::impl(tensors[i])->data.base), i);
  std::sort(extents.begin(), extents.end(), [](const auto& a, const auto& b) {
    return std::pair(a.first.begin, a.second) < std::pair(b.first.begin, b.second);
  });

  // For each tensor, the lowest in its cluster and its distance from that.
  Dims pattern(2 * tensors.size());
  Extent cluster;
  int64_t lowest = 0;
  for (const auto& [extent, index] : extents) {
    if (!cluster.overlaps(extent)) {
      cluster = extent;
      lowest = index;
    }
    cluster.end = std::max(cluster.end, extent.end);
    pattern[2 * index] = lowest;
    pattern[2 * index + 1] = static_cast<int64_t>(extent.begin - cluster.begin);
  }
  return pattern;
}

}  // namespace weft::v1::detail
