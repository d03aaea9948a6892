// MatMul and attention.
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "ops/quantization.h"
#include "ops/reference/kernels.h"

namespace weft::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

template <class T>
void add_scaled(T* to, T scale, const T* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(wrapping(to[i]) + wrapping(scale) * wrapping(from[i]));
}

double dot(const double* a, const double* b, int64_t count) { return std::inner_product(a, a + count, b, 0.0); }

int64_t count_up_to(const Tensor& count, int64_t most) {
  return std::clamp<int64_t>(Dense<int64_t>(count)[0], 0, most);
}

int64_t live_rows(Tensors in) {
  const int64_t rows = element_count(in[0].sizes()) / in[0].sizes().back();
  return in.back().sizes().empty() ? count_up_to(in.back(), rows) : rows;
}

void round_block(std::span<double> block) {
  float largest = 0;
  for (const double x : block) largest = larger(largest, static_cast<float>(std::abs(x)));
  const auto [scale, inverse] = BlockScale::of(largest);
  for (double& x : block) x = static_cast<double>(std::nearbyint(static_cast<float>(x) * inverse)) * scale;
}

// The operands of attention. Rows of q are numbered through [B, H, L], and rows of k and v through [B, G, S].
struct Scores {
  Scores(const prim::AttentionRule& rule, Tensors qkv, Tensors masks)
      : rule(rule),
        q(qkv[0]),
        k(qkv[1]),
        v(qkv[2]),
        queries(qkv[0].sizes()[2]),
        keys(qkv[1].sizes()[2]),
        width(qkv[0].sizes()[3]),
        value_width(qkv[2].sizes()[3]),
        heads_per_key_head(qkv[0].sizes()[1] / qkv[1].sizes()[1]),
        rows(q.count() / width) {
    if (masks.size() > rule.extra_inputs()) mask.emplace(masks[0]);
    if (rule.dropout != 0) kept.emplace(masks.back());
  }

  double dropout_factor(int64_t row, int64_t key) const {
    return kept ? (*kept)[row * keys + key] / (1 - rule.dropout) : 1;
  }

  int64_t first_key(int64_t row) const { return row / queries / heads_per_key_head * keys; }
  int64_t visible_keys(int64_t row) const { return rule.causal ? std::min(row % queries + 1, keys) : keys; }
  double score(int64_t row, int64_t key) const {
    const double product = dot(&q[row * width], &k[(first_key(row) + key) * width], width);
    return product * rule.scale.to_double() + (mask ? (*mask)[row * keys + key] : 0);
  }

  // Adds the row's result over its first keys to zeros, and gives its log-sum-exp.
  double attend(int64_t row, int64_t key_count, double* result) const {
    std::vector<double> scores(key_count);
    for (int64_t key = 0; key < key_count; ++key) scores[key] = score(row, key);
    const double top = std::accumulate(scores.begin(), scores.end(), kMinusInfinity, larger<double>);
    if (top == kMinusInfinity) return 0;
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - top);
    for (int64_t key = 0; key < key_count; ++key) {
      add_scaled(result, scores[key] / total * dropout_factor(row, key), &v[(first_key(row) + key) * value_width],
                 value_width);
    }
    return top + std::log(total);
  }

  prim::AttentionRule rule;
  Dense<double> q, k, v;
  std::optional<Dense<double>> mask, kept;
  int64_t queries, keys, width, value_width, heads_per_key_head, rows;
};

}  // namespace

void run(const prim::MatMul&, Tensors in, Tensors out) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> a(in[0]);
    const Dense<T> b(in[1]);
    const Dense<T> c(out[0].sizes());
    const int64_t height = in[0].sizes().end()[-2];
    const int64_t depth = in[0].sizes().back();
    const int64_t width = in[1].sizes().back();
    for (int64_t row = 0, rows = live_rows(in); row < rows; ++row) {
      const T* matrix = &b[row / height * depth * width];
      for (int64_t k = 0; k < depth; ++k) add_scaled(&c[row * width], a[row * depth + k], matrix + k * width, width);
    }
    c.store(out[0]);
  });
}

void run(const prim::QuantizedMatMul& product, Tensors in, Tensors out) {
  const Dense<double> x(in[0]);
  const Dense<int64_t> codes(in[1]);
  const Dense<double> scales(in[2]);
  const Dense<double> offsets =
      in.size() > 3 && !in[3].sizes().empty() ? Dense<double>(in[3]) : Dense<double>(in[2].sizes());
  const Dense<double> y(out[0].sizes());
  const int64_t depth = in[0].sizes()[1];
  const int64_t width = out[0].sizes()[1];
  const int64_t quads = in[1].sizes()[1];
  const int64_t groups = in[2].sizes()[1];
  const int64_t span = depth_of_quad(in[1].dtype);
  const int64_t rows = live_rows(in);
  for (int64_t row = 0; row < rows && product.activations == prim::Activations::Rounded; ++row) {
    for (int64_t k = 0; k < depth; k += kBlockDepth)
      round_block({&x[row * depth + k], static_cast<size_t>(std::min(kBlockDepth, depth - k))});
  }
  std::vector<double> weights(depth);
  for (int64_t column = 0; column < width; ++column) {
    const int64_t panel = column / kPanelColumns;
    for (int64_t k = 0; k < depth; ++k) {
      int64_t code = codes[((panel * quads + k / span) * kPanelColumns + column % kPanelColumns) * kQuad + k % kQuad];
      if (span > kQuad) code = (k % span < kQuad ? code % 16 : code / 16) - kNibbleZero;
      const int64_t group = (panel * groups + k / (quads * span / groups)) * kPanelColumns + column % kPanelColumns;
      weights[k] = static_cast<double>(code) * scales[group] + offsets[group];
    }
    for (int64_t row = 0; row < rows; ++row) y[row * width + column] = dot(&x[row * depth], weights.data(), depth);
  }
  y.store(out[0]);
}

void run(const prim::Attention& attention, Tensors in, Tensors out) {
  const Scores s(attention.rule, in, in.subspan(3));
  const Dense<double> result(out[0].sizes());
  const Dense<double> log_sums(out[1].sizes());
  for (int64_t row = 0; row < s.rows; ++row)
    log_sums[row] = s.attend(row, s.visible_keys(row), &result[row * s.value_width]);
  result.store(out[0]);
  log_sums.store(out[1]);
}

void run(const prim::LiveAttention& attention, Tensors in, Tensors out) {
  const Scores s(attention.rule, in, in.subspan(5));
  const Dense<double> result(out[0].sizes());
  const int64_t queries = count_up_to(in[3], s.queries);
  for (int64_t row = 0; row < s.rows; ++row) {
    if (row % s.queries < queries) s.attend(row, count_up_to(in[4], s.visible_keys(row)), &result[row * s.value_width]);
  }
  result.store(out[0]);
}

void run(const prim::AttentionBackward& attention, Tensors in, Tensors out) {
  const Scores s(attention.rule, in.subspan(1), in.subspan(6));
  const Dense<double> dout(in[0]);
  const Dense<double> result(in[4]);
  const Dense<double> log_sums(in[5]);
  const Dense<double> dq(in[1].sizes());
  const Dense<double> dk(in[2].sizes());
  const Dense<double> dv(in[3].sizes());
  for (int64_t row = 0; row < s.rows; ++row) {
    const double* tangent = &dout[row * s.value_width];
    const double expected = dot(tangent, &result[row * s.value_width], s.value_width);
    for (int64_t key = 0; key < s.visible_keys(row); ++key) {
      const int64_t at = s.first_key(row) + key;
      const double weight = std::exp(s.score(row, key) - log_sums[row]);
      const double dweight = dot(tangent, &s.v[at * s.value_width], s.value_width) * s.dropout_factor(row, key);
      const double dproduct = weight * (dweight - expected) * s.rule.scale.to_double();
      add_scaled(&dv[at * s.value_width], weight * s.dropout_factor(row, key), tangent, s.value_width);
      add_scaled(&dq[row * s.width], dproduct, &s.k[at * s.width], s.width);
      add_scaled(&dk[at * s.width], dproduct, &s.q[row * s.width], s.width);
    }
  }
  dq.store(out[0]);
  dk.store(out[1]);
  dv.store(out[2]);
}

}  // namespace weft::reference
