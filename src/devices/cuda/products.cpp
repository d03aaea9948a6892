#include "devices/cuda/products.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "devices/cuda/results.h"

namespace weft::cuda::lt {
namespace {

using Kind = Instruction::Kind;

// cuBLASLt's GELU is x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, which is x sigmoid of twice that argument.
constexpr double kGeluSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCurve = kGeluSlope * 0.044715;

// [batch, rows, columns], if each has one stride.
std::optional<Operand> as_batch(Operand operand) {
  Access& access = operand.access;
  const size_t rank = access.axes.size();
  access.axes = {access.joined(0, rank - 2), access.axes[rank - 2], access.axes[rank - 1]};
  return access.is_simple() ? std::optional(std::move(operand)) : std::nullopt;
}

Operand swapped(Operand batch) {
  std::swap(batch.access.axes[1], batch.access.axes[2]);
  return batch;
}

std::optional<Matrix> by_columns(const Operand& batch) {
  const auto [sizes, strides] = batch.access.layout();
  const int64_t leading = sizes[2] == 1 ? sizes[1] : strides[2];
  if ((sizes[1] > 1 && strides[1] != 1) || leading < sizes[1] || strides[0] < 0 ||
      std::max({sizes[0], sizes[2], leading}) > std::numeric_limits<int32_t>::max()) {
    return std::nullopt;
  }
  return Matrix{batch, sizes[1], sizes[2], leading, strides[0]};
}

Matrix factor(const Operand& batch) {
  if (const std::optional<Matrix> plain = by_columns(batch)) return *plain;
  std::optional<Matrix> other = by_columns(swapped(batch));
  if (!other) fail(ErrorKind::Unsupported, "a factor has the strides ", batch.access.layout().strides);
  other->transposed = true;
  return *other;
}

// The part of a loop that cuBLASLt could do.
struct Fusion {
  int value;
  std::vector<int> terms{};
  int activation = kPlain;
};

class Matcher {
 public:
  Matcher(const Epilogue& epilogue, DType dtype) : epilogue_(epilogue), body_(epilogue.loop().body), dtype_(dtype) {}

  // From the shortest to the longest.
  std::vector<Fusion> fusions() const {
    std::vector<Fusion> found{{epilogue_.result()}};
    for (int count = 0; count < 2; ++count) {
      Fusion next = found.back();
      const std::optional<int> sum = epilogue_.find([&](const Instruction& i) {
        return is_map(i, "add") && i.dtype == compute_type(dtype_) && std::ranges::count(i.args, next.value) == 1;
      });
      if (!sum) break;
      const std::vector<int>& args = body_[*sum].args;
      next.terms.push_back(before_widening(args[args[0] == next.value ? 1 : 0]));
      next.value = *sum;
      found.push_back(std::move(next));
    }
    if (is_short_float(dtype_)) {
      const std::optional<int> rounded = epilogue_.find_cast(found.back().value, dtype_);
      if (!rounded) return found;
      found.push_back({*rounded, found.back().terms});
    }
    add_activation(found);
    return found;
  }

 private:
  static bool is_map(const Instruction& i, std::string_view name) { return i.kind == Kind::Map && i.op->name == name; }

  bool is_constant(int value, double wanted) const {
    const Instruction& constant = body_[value];
    return constant.kind == Kind::Constant && std::abs(constant.value.to_double() - wanted) <= 1e-6 * wanted;
  }

  int before_widening(int value) const {
    const Instruction& cast = body_[value];
    const bool widens = is_short_float(dtype_) && cast.kind == Kind::Cast && cast.dtype == DType::F32;
    return widens && body_[cast.args[0]].dtype == dtype_ ? cast.args[0] : value;
  }

  // The other operand of a product that has x as one.
  std::optional<int> times(int product, int x) const {
    const Instruction& i = body_[product];
    if (!is_map(i, "mul") || before_widening(i.args[0]) != x) return std::nullopt;
    return i.args[1];
  }

  bool is_gelu(int value, int x) const {
    const std::optional<int> gate = times(value, x);
    if (!gate || !is_map(body_[*gate], "sigmoid")) return false;
    const std::optional<int> polynomial = times(body_[*gate].args[0], x);
    if (!polynomial || !is_map(body_[*polynomial], "fma")) return false;
    const std::vector<int>& args = body_[*polynomial].args;
    const std::optional<int> again = times(args[0], x);
    return again && before_widening(*again) == x && is_constant(args[1], kGeluCurve) &&
           is_constant(args[2], kGeluSlope);
  }

  void add_activation(std::vector<Fusion>& found) const {
    const int x = found.back().value;
    for (int value = x + 1; value < std::ssize(body_); ++value) {
      const Instruction& i = body_[value];
      const bool is_relu = is_map(i, "maximum") && before_widening(i.args[0]) == x && is_constant(i.args[1], 0);
      // The library does not say how exact its tanh is, so it is trusted only with short floats.
      if (!is_relu && !(is_short_float(dtype_) && is_gelu(value, x))) continue;
      const std::optional<int> last = i.dtype == dtype_ ? value : epilogue_.find_cast(value, dtype_);
      if (last) return found.push_back({*last, found.back().terms, is_relu ? kRelu : kGelu});
    }
  }

  const Epilogue& epilogue_;
  const std::vector<Instruction>& body_;
  DType dtype_;
};

bool add_term(Product& product, const Operand& term) {
  const auto [sizes, strides] = term.access.layout();
  if (term.dtype != product.d.operand.dtype || std::ranges::count(strides, 0) == 3) return false;
  if (strides == Dims{0, 1, 0} && product.bias.buffer == kNoBuffer) {
    product.bias = term;
    return true;
  }
  const std::optional<Matrix> c = by_columns(term);
  if (!c || product.c.operand.buffer != kNoBuffer || (sizes[0] > 1 && strides[0] == 0)) return false;
  product.c = *c;
  return true;
}

void name_epilogue(Product& product, int activation) {
  const bool has_bias = product.bias.buffer != kNoBuffer;
  product.epilogue = activation == kPlain && has_bias ? kBias : activation | (has_bias ? kBias : 0);
  product.name = text("cuBLASLt", product.compute_type == kComputeTf32 ? " in TF32" : "", has_bias ? " + bias" : "",
                      product.c.operand.buffer != kNoBuffer ? " + matrix" : "", activation == kRelu ? " + ReLU" : "",
                      activation == kGelu ? " + GELU" : "");
}

int compute_type_for(DType dtype, Tf32 tf32) {
  if (dtype == DType::F64) return kCompute64;
  return dtype == DType::F32 && tf32.products ? kComputeTf32 : kCompute32;
}

}  // namespace

std::vector<Product> describe_products(const gpu::Offer& offer, bool may_fuse_relu) {
  const std::optional<Operand> left = as_batch(offer.call.inputs[0]);
  const std::optional<Operand> right = as_batch(offer.call.inputs[1]);
  if (!left || !right) fail(ErrorKind::Unsupported, "an axis of a factor has several strides");
  const Epilogue epilogue(offer.call, offer.step.loop.value());
  const std::vector<Instruction>& body = epilogue.loop().body;

  const auto describe = [&](const Fusion& fusion, Epilogue::Cut& cut) -> std::optional<Product> {
    // A result that lies row after row is the transpose of the product of the transposes.
    const bool by_rows = by_columns(swapped(cut.stored)).has_value();
    const auto turned = [&](const Operand& batch) { return by_rows ? swapped(batch) : batch; };
    const std::optional<Matrix> d = by_columns(turned(cut.stored));
    if (!d) return std::nullopt;
    Product product{.batch = epilogue.sizes()[0],
                    .a = factor(turned(by_rows ? *right : *left)),
                    .b = factor(turned(by_rows ? *left : *right)),
                    .d = *d,
                    .compute_type = compute_type_for(left->dtype, offer.tf32),
                    .after = std::move(cut.rest)};
    for (const int term : fusion.terms) {
      if (body[term].kind != Kind::Load) return std::nullopt;
      const std::optional<Operand> operand = epilogue.operand_at(body[term].place, body[term].dtype);
      if (!operand || !add_term(product, turned(*operand))) return std::nullopt;
    }
    name_epilogue(product, fusion.activation);
    return product;
  };

  std::vector<Product> products;
  const std::vector<Fusion> fusions = Matcher(epilogue, left->dtype).fusions();
  for (auto fusion = fusions.rbegin(); fusion != fusions.rend(); ++fusion) {
    if (fusion->activation == kRelu && !may_fuse_relu) continue;
    for (Epilogue::Cut& cut : epilogue.cuts_at(fusion->value, body[fusion->value].dtype, {0, 1, 2}, offer.buffers)) {
      if (std::optional<Product> product = describe(*fusion, cut)) products.push_back(std::move(*product));
    }
  }
  if (products.empty()) fail(ErrorKind::Unsupported, "the result lies neither by rows nor by columns");
  return products;
}

}  // namespace weft::cuda::lt
