#include "gpu/cuda_case.h"

namespace weft::test::cuda_test {

std::string routes(const GraphCase& call, const Device& device) {
  std::string all;
  for (const std::string& step : call.steps(device)) all += step.substr(step.find('('));
  for (size_t at = all.find("vector "); at != std::string::npos; at = all.find("vector ")) all.erase(at, 7);
  return all;
}

int64_t occurrences(const std::string& whole, std::string_view part) {
  int64_t count = 0;
  for (size_t at = whole.find(part); at != std::string::npos; at = whole.find(part, at + 1)) ++count;
  return count;
}

Case convolutions(DType dtype, LayoutKind kind, const Dims& image, int64_t stride, int64_t dilation, int64_t groups,
                  std::optional<LayoutKind> weight_kind) {
  Case c(dtype);
  const size_t rank = image.size() - 2;
  Dims filter{16, image[1] / groups};
  Dims result{image[0], 16};
  for (size_t d = 0; d < rank; ++d) {
    filter.push_back(3);
    result.push_back((image[d + 2] + 1 - 2 * dilation) / stride + 1);
  }
  Dims order = identity_order(image.size());
  if (kind == ChannelsLast) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const NodeRef x = c.tensor(image, kind);
  const NodeRef weight = c.tensor(filter, weight_kind.value_or(kind));
  const auto each = [&](int64_t value) { return Dims(rank, value); };
  c.output(c.op("convolution", {x, weight, {}, each(stride), each(1), each(dilation), false, each(0), groups}), order);
  const NodeRef gradients = c.op("convolution_backward", {c.tensor(result, kind),
                                                          x,
                                                          weight,
                                                          {},
                                                          each(stride),
                                                          each(1),
                                                          each(dilation),
                                                          false,
                                                          each(0),
                                                          groups,
                                                          Dims{1, 1, 0}});
  c.output(c.item(gradients, 0), order);
  c.output(c.item(gradients, 1), weight_kind == Contiguous ? identity_order(image.size()) : order);
  return c;
}

Case attention(const AttentionShape& shape) {
  Case c(shape.dtype);
  const auto heads = [&](int64_t count, int64_t length) {
    return c.op("transpose.int", {c.tensor({2, length, count, shape.width}), 1, 2});
  };
  const NodeRef q = heads(4, shape.queries);
  const NodeRef k = heads(shape.key_heads, shape.keys);
  const NodeRef v = heads(shape.key_heads, shape.keys);
  std::vector<Argument> settings{shape.dropout, shape.causal, {}, {}};
  if (shape.mask) settings[2] = c.tensor(*shape.mask, shape.mask_kind);
  if (shape.dropout != 0) {
    settings.emplace_back(c.input(random_tensor(c.rng, DType::Bool, {2, 4, shape.queries, shape.keys}, Contiguous)));
  }
  const auto call = [&](const char* suffix, std::vector<Argument> args) {
    args.insert(args.end(), settings.begin(), settings.end());
    return c.op(
        text(shape.dropout != 0 ? "weft.dropout_attention" : "_scaled_dot_product_flash_attention_for_cpu", suffix),
        args);
  };
  const NodeRef forward = call("", {q, k, v});
  const NodeRef gradients =
      call("_backward", {heads(4, shape.queries), q, k, v, c.item(forward, 0), c.item(forward, 1)});
  for (int i = 0; i < 2; ++i) c.output(c.item(forward, i));
  for (int i = 0; i < 3; ++i) c.output(c.item(gradients, i));
  return c;
}

}  // namespace weft::test::cuda_test
