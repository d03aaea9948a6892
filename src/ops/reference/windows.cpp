// Convolution and pooling. Both slide a window over the planes (D x H x W) of [N, C, D, H, W] tensors.
#include "core/error.h"
#include "ops/reference/kernels.h"

namespace weft::reference {
namespace {

// An output position reads an input position through a tap. All three are row-major in their planes.
struct Link {
  int64_t output;
  int64_t input;
  int64_t tap;
};

int64_t plane_size(const Dims& sizes) { return sizes[2] * sizes[3] * sizes[4]; }

// Calls visit(link) for each link inside the input. Those of one output come in row-major order of their taps.
template <class Visit>
void for_each_link(const prim::PoolWindow& window, const Dims& x, const Dims& y, const Visit& visit) {
  std::array<std::vector<Link>, 3> along;
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t inputs = x[axis + 2];
    const int64_t outputs = y[axis + 2];
    for (int64_t o = 0; o < outputs; ++o) {
      const int64_t first = window.adaptive ? o * inputs / outputs : o * window.stride[axis] - window.padding[axis];
      const int64_t taps = window.adaptive ? ceil_div((o + 1) * inputs, outputs) - first : window.kernel[axis];
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t i = first + tap * (window.adaptive ? 1 : window.dilation[axis]);
        if (i >= 0 && i < inputs) along[axis].push_back({o, i, tap});
      }
    }
  }
  for (const Link& d : along[0]) {
    for (const Link& h : along[1]) {
      for (const Link& w : along[2]) {
        visit(Link{(d.output * y[3] + h.output) * y[4] + w.output, (d.input * x[3] + h.input) * x[4] + w.input,
                   (d.tap * window.kernel[1] + h.tap) * window.kernel[2] + w.tap});
      }
    }
  }
}

// Calls term(x, weight, y) with the three row-major indices of each product in a convolution.
template <class Term>
void for_each_term(const prim::ConvGeometry& geometry, const Dims& x, const Dims& weight, const Dims& y,
                   const Term& term) {
  std::vector<Link> links;
  const prim::PoolWindow window{
      {weight[2], weight[3], weight[4]}, geometry.stride, geometry.padding, geometry.dilation, false};
  for_each_link(window, x, y, [&](const Link& link) { links.push_back(link); });
  for (int64_t n = 0; n < x[0]; ++n) {
    for (int64_t k = 0; k < weight[0]; ++k) {
      const int64_t group = k / (weight[0] / geometry.groups);
      for (int64_t c = 0; c < weight[1]; ++c) {
        const int64_t x_plane = (n * x[1] + group * weight[1] + c) * plane_size(x);
        const int64_t weight_plane = (k * weight[1] + c) * plane_size(weight);
        const int64_t y_plane = (n * y[1] + k) * plane_size(y);
        for (const Link& link : links) term(x_plane + link.input, weight_plane + link.tap, y_plane + link.output);
      }
    }
  }
}

// Calls member(x, y, position of x in its plane) with the row-major indices of each member of each window.
template <class Member>
void for_each_member(const prim::PoolWindow& window, const Dims& x, const Dims& y, const Member& member) {
  std::vector<Link> links;
  for_each_link(window, x, y, [&](const Link& link) { links.push_back(link); });
  for (int64_t plane = 0; plane < x[0] * x[1]; ++plane) {
    const int64_t x_plane = plane * plane_size(x);
    const int64_t y_plane = plane * plane_size(y);
    for (const Link& link : links) member(x_plane + link.input, y_plane + link.output, link.input);
  }
}

template <class T>
void add_product(T& to, T a, T b) {
  to = static_cast<T>(wrapping(to) + wrapping(a) * wrapping(b));
}

// Calls body(first input, second input, zeros) on wide copies, and stores the third as the output.
template <class Body>
void with_two_operands(Tensors in, const Tensor& out, const Body& body) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> result(out.sizes());
    body(Dense<T>(in[0]), Dense<T>(in[1]), result);
    result.store(out);
  });
}

}  // namespace

void run(const prim::Conv& conv, Tensors in, Tensors out) {
  with_two_operands(in, out[0], [&](const auto& x, const auto& weight, const auto& y) {
    for_each_term(conv.geometry, in[0].sizes(), in[1].sizes(), out[0].sizes(),
                  [&](int64_t i, int64_t w, int64_t o) { add_product(y[o], x[i], weight[w]); });
  });
}

void run(const prim::ConvInputGrad& conv, Tensors in, Tensors out) {
  with_two_operands(in, out[0], [&](const auto& dy, const auto& weight, const auto& dx) {
    for_each_term(conv.geometry, out[0].sizes(), in[1].sizes(), in[0].sizes(),
                  [&](int64_t i, int64_t w, int64_t o) { add_product(dx[i], dy[o], weight[w]); });
  });
}

void run(const prim::ConvWeightGrad& conv, Tensors in, Tensors out) {
  with_two_operands(in, out[0], [&](const auto& x, const auto& dy, const auto& dweight) {
    for_each_term(conv.geometry, in[0].sizes(), out[0].sizes(), in[1].sizes(),
                  [&](int64_t i, int64_t w, int64_t o) { add_product(dweight[w], x[i], dy[o]); });
  });
}

void run(const prim::MaxPool& pool, Tensors in, Tensors out) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> x(in[0]);
    const Dense<T> y(out[0].sizes());
    const Dense<int64_t> positions(out[0].sizes());
    std::fill_n(positions.data(), positions.count(), -1);
    for_each_member(pool.window, in[0].sizes(), out[0].sizes(), [&](int64_t i, int64_t o, int64_t position) {
      if (positions[o] < 0 || x[i] > y[o] || std::isnan(x[i])) {
        y[o] = x[i];
        positions[o] = position;
      }
    });
    y.store(out[0]);
    positions.store(out[1]);
  });
}

void run(const prim::MaxPoolBackward&, Tensors in, Tensors out) {
  const Dense<double> dy(in[0]);
  const Dense<int64_t> positions(in[1]);
  const Dense<double> dx(out[0].sizes());
  const int64_t inputs = plane_size(out[0].sizes());
  const int64_t outputs = plane_size(in[0].sizes());
  for (int64_t o = 0, count = dy.count(); o < count; ++o) {
    if (positions[o] < 0 || positions[o] >= inputs) {
      fail(ErrorKind::Index, "index ", positions[o], " is out of range for a plane of size ", inputs);
    }
    dx[o / outputs * inputs + positions[o]] += dy[o];
  }
  dx.store(out[0]);
}

void run(const prim::SumPool& pool, Tensors in, Tensors out) {
  with_wide_type(in[0].dtype, [&]<class T>(T) {
    const Dense<T> x(in[0]);
    const Dense<T> y(out[0].sizes());
    for_each_member(pool.window, in[0].sizes(), out[0].sizes(),
                    [&](int64_t i, int64_t o, int64_t) { y[o] = combine(Reduction::Sum, y[o], x[i]); });
    y.store(out[0]);
  });
}

void run(const prim::SumPoolBackward& pool, Tensors in, Tensors out) {
  const Dense<double> dy(in[0]);
  const Dense<double> dx(out[0].sizes());
  for_each_member(pool.window, out[0].sizes(), in[0].sizes(), [&](int64_t i, int64_t o, int64_t) { dx[i] += dy[o]; });
  dx.store(out[0]);
}

}  // namespace weft::reference
