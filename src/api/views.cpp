// A tensor's views. The op table checks each and says where it leads.
#include "ops/builder/views.h"
#include "api/aliasing.h"
#include "api/trace.h"

namespace weft::v1 {
namespace detail {
namespace {

View describe_view(std::string op, GraphArg::List args, const TensorType& source) {
  Graph graph;
  GraphArg::List all{{graph.add_input(InputKind::Tensor)}};
  all.insert(all.end(), args.begin(), args.end());
  graph.add_output({graph.add_node(op, std::move(all))});
  try {
    const InputBinding input = TensorType{real_type(source.dtype), source.sizes};  // whose view is one node
    const BoundGraph bound = decompose(graph, {&input, 1});
    const ValueId value = std::get<ValueId>(bound.outputs[0]);
    const auto* affine = bound.program.producer(value).as<prim::View>();
    return {std::move(op), std::move(args), affine != nullptr ? std::optional(affine->map) : std::nullopt, source.sizes,
            bound.program.type(value).sizes};
  } catch (const Error& error) {
    raise_with_operands(error, {&source, 1});
  }
}

Tensor view_of(const Tensor& tensor, const std::string& op, GraphArg::List args) {
  TensorData data = Trace::current() != nullptr ? Trace::current()->traced(tensor, op) : memory_of(tensor, op);
  const View view = describe_view(op, std::move(args), data.type());
  data.read_only |= element_count(view.sizes) > element_count(view.source_sizes);
  return make_tensor(viewed(std::move(data), view));
}

// Axes of size 1 get the stride that they would have in a row-major tensor, which other libraries look for.
Layout conventional(Layout layout) {
  int64_t next = 1;
  for (size_t axis = layout.sizes.size(); axis-- > 0;) {
    if (layout.sizes[axis] == 1) layout.strides[axis] = next;
    next = layout.strides[axis] * layout.sizes[axis];
  }
  return layout;
}

}  // namespace

TensorData viewed(TensorData data, const View& view) {
  data.views.push_back(view);
  if (data.trace != 0) return data;
  if (element_count(view.sizes) == 0) {
    data.base.layout = Layout::contiguous(view.sizes);
    data.views.clear();
    return data;
  }
  std::optional<Access> access = Access::of(data.base.layout);
  for (const View& step : data.views) {
    if (access) access = step.map ? access->viewed(*step.map, step.sizes) : access->reshaped(step.sizes);
  }
  if (!access || !access->is_simple()) return data;
  data.base.data = static_cast<char*>(data.base.data) + access->offset * size_of(data.base.dtype);
  data.base.layout = conventional(access->layout());
  data.views.clear();
  return data;
}

}  // namespace detail

using detail::integers;
using detail::view_of;

Tensor Tensor::reshape(const Dims& sizes) const { return view_of(*this, "reshape", {integers(sizes)}); }

Tensor Tensor::flatten(int64_t first_axis) const {
  if (dim() == 0) return reshape({1});
  if (first_axis < -dim() || first_axis >= dim()) {
    fail(ErrorKind::Index, "flatten: got axis ", first_axis, ", which is out of range for sizes ", sizes());
  }
  const int64_t first = ops::wrap_axis(first_axis, dim());
  return reshape(ops::joined(ops::part(sizes(), 0, first), {element_count(ops::part(sizes(), first, dim()))}));
}

Tensor Tensor::permute(const Dims& axes) const { return view_of(*this, "permute", {integers(axes)}); }

Tensor Tensor::transpose(int64_t first, int64_t second) const {
  return view_of(*this, "transpose.int", {{Scalar(first)}, {Scalar(second)}});
}

Tensor Tensor::unsqueeze(int64_t axis) const { return view_of(*this, "unsqueeze", {{Scalar(axis)}}); }

Tensor Tensor::squeeze(int64_t axis) const { return view_of(*this, "squeeze.dim", {{Scalar(axis)}}); }

Tensor Tensor::slice(int64_t axis, int64_t start, int64_t end, int64_t step) const {
  return view_of(*this, "slice.Tensor", {{Scalar(axis)}, {Scalar(start)}, {Scalar(end)}, {Scalar(step)}});
}

Tensor Tensor::select(int64_t axis, int64_t index) const {
  return view_of(*this, "select.int", {{Scalar(axis)}, {Scalar(index)}});
}

Tensor Tensor::diagonal(int64_t offset, int64_t first, int64_t second) const {
  return view_of(*this, "diagonal", {{Scalar(offset)}, {Scalar(first)}, {Scalar(second)}});
}

Tensor Tensor::flip(const Dims& axes) const { return view_of(*this, "flip", {integers(axes)}); }

Tensor Tensor::expand(const Dims& sizes) const { return view_of(*this, "expand", {integers(sizes)}); }

Tensor Tensor::detach() const { return view_of(*this, "detach", {}); }

}  // namespace weft::v1
