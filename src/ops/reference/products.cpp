// MatMul and attention.
#include <limits>
#include <numeric>
#include <optional>

#include "ops/reference/kernels.h"

namespace weft::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

template <class T>
void add_scaled(T* to, T scale, const T* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(wrapping(to[i]) + wrapping(scale) * wrapping(from[i]));
}

double dot(const double* a, const double* b, int64_t count) { return std::inner_product(a, a + count, b, 0.0); }

// The operands of attention. Rows of q are numbered through [B, H, L], and rows of k and v through [B, G, S].
struct Scores {
  Scores(const prim::AttentionRule& rule, Tensors qkv, Tensors optional_mask)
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
    if (!optional_mask.empty()) mask.emplace(optional_mask[0]);
  }

  int64_t first_key(int64_t row) const { return row / queries / heads_per_key_head * keys; }
  int64_t visible_keys(int64_t row) const { return rule.causal ? std::min(row % queries + 1, keys) : keys; }
  double score(int64_t row, int64_t key) const {
    const double product = dot(&q[row * width], &k[(first_key(row) + key) * width], width);
    return product * rule.scale.to_double() + (mask ? (*mask)[row * keys + key] : 0);
  }

  prim::AttentionRule rule;
  Dense<double> q, k, v;
  std::optional<Dense<double>> mask;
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
    for (int64_t row = 0, rows = a.count() / depth; row < rows; ++row) {
      const T* matrix = &b[row / height * depth * width];
      for (int64_t k = 0; k < depth; ++k) add_scaled(&c[row * width], a[row * depth + k], matrix + k * width, width);
    }
    c.store(out[0]);
  });
}

void run(const prim::Attention& attention, Tensors in, Tensors out) {
  const Scores s(attention.rule, in, in.subspan(3));
  const Dense<double> result(out[0].sizes());
  const Dense<double> log_sums(out[1].sizes());
  std::vector<double> scores;
  for (int64_t row = 0; row < s.rows; ++row) {
    scores.clear();
    for (int64_t key = 0; key < s.visible_keys(row); ++key) scores.push_back(s.score(row, key));
    const double top = std::accumulate(scores.begin(), scores.end(), kMinusInfinity, larger<double>);
    if (top == kMinusInfinity) continue;
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - top);
    log_sums[row] = top + std::log(total);
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      add_scaled(&result[row * s.value_width], scores[key] / total, &s.v[(s.first_key(row) + key) * s.value_width],
                 s.value_width);
    }
  }
  result.store(out[0]);
  log_sums.store(out[1]);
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
      const double dweight = dot(tangent, &s.v[at * s.value_width], s.value_width);
      const double dproduct = weight * (dweight - expected) * s.rule.scale.to_double();
      add_scaled(&dv[at * s.value_width], weight, tangent, s.value_width);
      add_scaled(&dq[row * s.width], dproduct, &s.k[at * s.width], s.width);
      add_scaled(&dk[at * s.width], dproduct, &s.q[row * s.width], s.width);
    }
  }
  dq.store(out[0]);
  dk.store(out[1]);
  dv.store(out[2]);
}

}  // namespace weft::reference
