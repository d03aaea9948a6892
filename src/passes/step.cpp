#include "passes/step.h"

#include <algorithm>

#include "core/error.h"

namespace weft {
namespace {

double count_of(const Operand& operand) { return static_cast<double>(element_count(operand.access.sizes())); }

double bytes_at(const Place& place, const Dims& sizes, DType dtype) {
  auto bytes = static_cast<double>(place.buffer != kNoBuffer ? size_of(dtype) : 0);
  for (size_t d = 0; d < place.strides.size(); ++d) bytes *= place.strides[d] != 0 ? static_cast<double>(sizes[d]) : 1;
  return bytes;
}

double bytes_of(const Operand& operand) {
  return bytes_at({operand.buffer, 0, operand.access.layout().strides}, operand.access.sizes(), operand.dtype);
}

double bytes_of_call(const KernelCall& call) {
  const std::vector<Operand>& in = call.inputs;
  const Operand& out = call.outputs[0];
  // Of a table, only the elements that the indices name are touched.
  const auto touched = [](const Operand& table, const Operand& positions) {
    return std::min(bytes_of(table), count_of(positions) * static_cast<double>(size_of(table.dtype)));
  };
  double bytes = 0;
  for (const Operand& input : std::span(in).subspan(1)) bytes += bytes_of(input);
  if (is_any_of<prim::Gather>(call.primitive)) return bytes + touched(in[0], out) + bytes_of(out);
  if (is_any_of<prim::Scatter>(call.primitive)) return bytes + 2 * touched(out, in[1]);
  for (const Operand& output : call.outputs) bytes += bytes_of(output);
  return bytes + bytes_of(in[0]);
}

}  // namespace

void Step::add_graph_node(int node) {
  const auto place = std::ranges::lower_bound(graph_nodes, node);
  if (node >= 0 && (place == graph_nodes.end() || *place != node)) graph_nodes.insert(place, node);
}

void Step::add_failing_op(const std::string& op) {
  if (!may_fail) origin = op;
  if (text(" ", origin, " ").find(text(" ", op, " ")) == std::string::npos) origin += " or " + op;
  may_fail = true;
}

std::string Step::summary() const {
  if (!call) return text(loop && loop->is_copy() ? "copy " : "loop ", loop ? loop->sizes : Dims{});
  std::string line(primitive_name(call->primitive));
  for (const Operand& input : std::span(call->inputs).first(std::min<size_t>(call->inputs.size(), 2))) {
    line += text(" ", input.access.sizes());
  }
  return text(line, " -> ", call->outputs[0].access.sizes());
}

// A convolution counts as its direct sum, whatever the algorithm.
double Step::flops() const {
  if (!call) return 0;
  const std::vector<Operand>& in = call->inputs;
  const Operand& out = call->outputs[0];
  const auto size = [](const Operand& operand, size_t axis) {
    return static_cast<double>(axis_size(operand.access.axes[axis]));
  };
  const auto conv = [&](const Operand& y, const Operand& weight) {
    return 2 * count_of(y) * count_of(weight) / size(weight, 0);
  };
  const auto attention = [&](const Operand& q, const Operand& v) {
    return 2 * count_of(q) / size(q, 3) * size(v, 2) * (size(q, 3) + size(v, 3));
  };
  const Primitive& primitive = call->primitive;
  if (is_matrix_product(primitive)) return 2 * count_of(out) * size(in[0], in[0].access.axes.size() - 1);
  if (const auto* const routine = std::get_if<prim::Routine>(&primitive)) return 2 * routine->work;
  if (is_any_of<prim::Conv>(primitive)) return conv(out, in[1]);
  if (is_any_of<prim::ConvInputGrad>(primitive)) return conv(in[0], in[1]);
  if (is_any_of<prim::ConvWeightGrad>(primitive)) return conv(in[1], out);
  if (is_any_of<prim::Attention, prim::LiveAttention>(primitive)) return attention(in[0], in[2]);
  return is_any_of<prim::AttentionBackward>(primitive) ? 2.5 * attention(in[1], in[3]) : 0;
}

double Step::bytes_moved() const {
  if (!call && donation && loop && loop->is_copy()) return 0;  // its result takes over the memory that it would read
  double bytes = call ? bytes_of_call(*call) : 0;
  if (loop) {
    for (const Instruction& load : loop->body) bytes += bytes_at(load.place, loop->sizes, load.dtype);
    for (const Store& store : loop->stores) bytes += bytes_at(store.place, loop->sizes, loop->body[store.value].dtype);
  }
  return bytes;
}

int Step::layout_copies() const {
  if (constant || !loop) return 0;
  return static_cast<int>(std::ranges::count_if(loop->stores, [&](const Store& copy) {
    const auto holds_it_too = [&](const Store& other) {
      return &other != &copy && other.value == copy.value && !other.reduction;
    };
    return std::ranges::count(for_layout, copy.place.buffer) > 0 &&
           (loop->body[copy.value].kind == Instruction::Kind::Load || std::ranges::any_of(loop->stores, holds_it_too));
  }));
}

BufferUse Step::use() const {
  BufferUse use;
  if (call) {
    for (const Operand& input : call->inputs) use.read(input.buffer);
    for (const Operand& output : call->outputs) use.write(output.buffer);
  }
  if (loop) {
    for (const Instruction& instruction : loop->body) use.read(instruction.place.buffer);
    for (const Store& store : loop->stores) use.write(store.place.buffer);
  }
  return use;
}

ResultShape result_shape(const KernelCall& product) {
  const Dims sizes = product.outputs[0].access.sizes();
  const int64_t count = element_count(sizes);
  if (!is_matrix_product(product.primitive)) return {1, count / sizes[1], sizes[1]};
  const int64_t rows = sizes[sizes.size() - 2];
  return {count / rows / sizes.back(), rows, sizes.back()};
}

Step copy_step(const Operand& from, const Operand& to, std::string origin) {
  Loop loop{
      {}, {{.dtype = from.dtype, .place = {from.buffer, from.access.offset}}}, {{0, {to.buffer, to.access.offset}}}};
  for (size_t d = 0; d < to.access.axes.size(); ++d) {
    append_axes(loop, std::vector{from.access.axes[d], to.access.axes[d]}, axis_size(to.access.axes[d]));
  }
  return {.loop = std::move(loop), .origin = std::move(origin)};
}

}  // namespace weft
