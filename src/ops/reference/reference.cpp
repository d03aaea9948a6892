// Dispatch, and the kernels that work on one element at a time.
#include "ops/reference.h"

#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "ops/reference/kernels.h"

namespace weft {
namespace reference {
namespace {

// `sizes` must not be empty.
Tensor view_of(const Tensor& source, const AffineMap& map, const Dims& sizes) {
  const auto offset_of = [&](const Dims& position) {
    return std::inner_product(position.begin(), position.end(), source.strides().begin(), int64_t{0});
  };
  Dims strides;
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    strides.push_back(sizes[axis] > 1 ? offset_of(map.steps[axis]) : 0);
  return {
      source.dtype, {sizes, strides}, static_cast<char*>(source.data) + offset_of(map.start) * size_of(source.dtype)};
}

template <class T>
void map_in_compute_type(ElementOp::Loop loop, Tensors in, const Tensor& out) {
  const std::vector<Dense<T>> operands(in.begin(), in.end());
  std::array<const void*, 3> data{};
  for (size_t k = 0; k < operands.size(); ++k) data[k] = operands[k].data();
  loop(operands[0].data(), data.data(), operands[0].count());
  operands[0].store(out);
}

}  // namespace

void run(const prim::Input&, Tensors, Tensors) { fail(ErrorKind::Value, "an input has no kernel"); }

void run(const prim::Complex&, Tensors, Tensors) { fail(ErrorKind::Value, "a complex value has no kernel"); }

void run(const prim::Routine& routine, Tensors, Tensors) {
  fail(ErrorKind::Value, routine.name, " has only the CPU's kernel");
}

void run(const prim::Constant& constant, Tensors, Tensors out) { constant.value.store(out[0].data, out[0].dtype); }

void run(const prim::Iota&, Tensors, Tensors out) {
  const Dense<int64_t> indices(out[0].sizes());
  std::iota(indices.data(), indices.data() + indices.count(), int64_t{0});
  indices.store(out[0]);
}

void run(const prim::Random& random, uint64_t seed, const Tensor& out) {
  const Dense<float> values(out.sizes());
  const uint64_t key = stream_key(seed, random.stream);
  for (int64_t i = 0, count = values.count(); i < count; ++i) values[i] = uniform(key, i);
  values.store(out);
}

void run(const prim::Map& map, Tensors in, Tensors out) {
  const DType compute = compute_type(in.back().dtype);
  const ElementOp::Loop loop = map.op->loop(compute);
  check(loop != nullptr, map.op->name, " is not defined for ", in.back().dtype);
  if (compute == DType::F32) return map_in_compute_type<float>(loop, in, out[0]);
  with_wide_type(compute, [&]<class T>(T) { map_in_compute_type<T>(loop, in, out[0]); });
}

void run(const prim::Cast&, Tensors in, Tensors out) { convert_elements(in[0], out[0]); }

void run(const prim::View& view, Tensors in, Tensors out) {
  copy_elements(view_of(in[0], view.map, out[0].sizes()), out[0]);
}

void run(const prim::Reshape&, Tensors in, Tensors out) {
  Tensor row_major = Tensor::empty(in[0].dtype, Layout::contiguous(in[0].sizes()));
  copy_elements(in[0], row_major);
  row_major.layout = Layout::contiguous(out[0].sizes());
  copy_elements(row_major, out[0]);
}

void run(const prim::Assemble& assemble, Tensors in, Tensors out) {
  for (size_t i = 0; i < in.size(); ++i) {
    if (element_count(in[i].sizes()) > 0) copy_elements(in[i], view_of(out[0], assemble.places[i], in[i].sizes()));
  }
}

}  // namespace reference

void run_reference(const Primitive& primitive, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                   uint64_t seed) {
  if (std::ranges::all_of(outputs, [](const Tensor& out) { return element_count(out.sizes()) == 0; })) return;
  std::visit(
      [&]<class P>(const P& chosen) {
        if constexpr (std::is_same_v<P, prim::Random>) {
          reference::run(chosen, seed, outputs[0]);
        } else {
          reference::run(chosen, inputs, outputs);
        }
      },
      primitive);
}

}  // namespace weft
