// A recurrent layer over a whole sequence. Each step is one product with the packed weight, and then the cells, a row
// at a time. If the batch is large enough each thread takes some sequences from start to end, and never waits.
#include "devices/cpu/kernels/routines/routines.h"
#include "devices/cpu/kernels/simd/elementary.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/matrix_product.h"
#include "graph/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using routines::Cell;

// One row's blocks of `width`, in the order of graph/routines.h.
template <class T>
struct CellRow {
  Cell cell;
  int64_t width;
  T* gates;
  T* products;
  T* saved;

  void forward(const T* bias, T* hidden, T* state) const {
    for_each_stretch<T>(width, [&](auto s) HWY_ATTR {
      const auto product = [&](int64_t k)
                               HWY_ATTR { return hn::Add(s.of(products + k * width), s.of(bias + k * width)); };
      const auto gate = [&](int64_t k) HWY_ATTR { return hn::Add(s.of(gates + k * width), product(k)); };
      const auto keep = [&](int64_t k, Vec<T> value) HWY_ATTR {
        s.put(value, saved + k * width);
        return value;
      };
      if (cell == Cell::Lstm) {
        const auto added = hn::Mul(keep(0, vector_sigmoid(gate(0))), keep(2, vector_tanh(gate(2))));
        const auto next = hn::MulAdd(keep(1, vector_sigmoid(gate(1))), keep(4, s.of(state)), added);
        s.put(next, state);
        s.put(hn::Mul(keep(3, vector_sigmoid(gate(3))), vector_tanh(next)), hidden);
      } else if (cell == Cell::Gru) {
        const auto reset = keep(0, vector_sigmoid(gate(0)));
        const auto candidate = keep(2, vector_tanh(hn::MulAdd(reset, keep(3, product(2)), s.of(gates + 2 * width))));
        s.put(hn::MulAdd(keep(1, vector_sigmoid(gate(1))), hn::Sub(s.of(hidden), candidate), candidate), hidden);
      } else {
        s.put(keep(0, cell == Cell::Tanh ? vector_tanh(gate(0)) : maximum(gate(0), splat(T{}))), hidden);
      }
    });
  }

  // Leaves the gradients in `gates` and `products`, and in `dhidden` what does not go through the products.
  void backward(const T* g, const T* old_hidden, T* dhidden, T* dstate) const {
    for_each_stretch<T>(width, [&](auto s) HWY_ATTR {
      const auto one = splat(T{1});
      const auto kept = [&](int64_t k) HWY_ATTR { return s.of(saved + k * width); };
      const auto through_sigmoid = [&](Vec<T> d, int64_t k)
                                       HWY_ATTR { return hn::Mul(hn::Mul(d, hn::Sub(one, kept(k))), kept(k)); };
      const auto through_tanh = [&](Vec<T> d, Vec<T> y) HWY_ATTR { return hn::Mul(d, hn::NegMulAdd(y, y, one)); };
      const auto give = [&](int64_t k, Vec<T> d) HWY_ATTR {
        s.put(d, gates + k * width);
        s.put(d, products + k * width);
      };
      const auto dh = hn::Add(s.of(dhidden), s.of(g));
      s.put(cell == Cell::Gru ? hn::Mul(dh, kept(1)) : splat(T{}), dhidden);
      if (cell == Cell::Lstm) {
        const auto shown = vector_tanh(hn::MulAdd(kept(1), kept(4), hn::Mul(kept(0), kept(2))));
        const auto ds = hn::Add(through_tanh(hn::Mul(dh, kept(3)), shown), s.of(dstate));
        give(0, through_sigmoid(hn::Mul(ds, kept(2)), 0));
        give(1, through_sigmoid(hn::Mul(ds, kept(4)), 1));
        give(2, through_tanh(hn::Mul(ds, kept(0)), kept(2)));
        give(3, through_sigmoid(hn::Mul(dh, shown), 3));
        s.put(hn::Mul(ds, kept(1)), dstate);
      } else if (cell == Cell::Gru) {
        const auto dcandidate = through_tanh(hn::Mul(dh, hn::Sub(one, kept(1))), kept(2));
        give(0, through_sigmoid(hn::Mul(dcandidate, kept(3)), 0));
        give(1, through_sigmoid(hn::Mul(dh, hn::Sub(s.of(old_hidden), kept(2))), 1));
        s.put(dcandidate, gates + 2 * width);
        s.put(hn::Mul(dcandidate, kept(0)), products + 2 * width);
      } else {
        give(0, cell == Cell::Tanh ? through_tanh(dh, kept(0)) : hn::IfThenZeroElse(hn::Le(kept(0), splat(T{})), dh));
      }
    });
  }
};

template <class T>
void read_rows(const Tensor& from, Range rows, T* to) {
  const MatrixView m = MatrixView::of(from);
  read_block(m.at(rows.begin, 0), m.dtype, {m.row_stride, m.column_stride}, to, m.columns, rows.size(), m.columns);
}

template <class T>
void write_rows(const T* from, const Tensor& to, Range rows) {
  if (to.data == nullptr) return;
  const MatrixView m = MatrixView::of(to);
  write_block(from, m.columns, m.at(rows.begin, 0), m.dtype, {m.row_stride, m.column_stride}, rows.size(), m.columns);
}

template <class T>
class Recurrence {
 public:
  Recurrence(const RoutineCall& call, bool is_backward)
      : call_(call),
        is_backward_(is_backward),
        cell_(static_cast<Cell>(call.option(0))),
        weight_(MatrixView::of(call.in[is_backward ? 3 : 1])),
        width_(weight_.columns),
        gates_(weight_.rows),
        batch_(call.in[is_backward ? 1 : 3].sizes()[0]),
        height_(ceil_div(batch_, teams_for(call.threads.count()))),
        inner_(height_ == batch_ ? call.threads : calling_thread()),
        product_(call.make_kernel, rows_of(nullptr, weight_.dtype, is_backward ? gates_ : width_),
                 is_backward ? weight_ : weight_.transposed(), inner_.count(), call.threads) {
    const Tensor& sizes = call.in.back();
    for (int64_t t = 0, first = 0; t < sizes.sizes()[0]; first = steps_[t++].end)
      steps_.push_back({first, first + element_of<int64_t>(sizes, t)});
    if ((call.option(1) != 0) != is_backward) std::ranges::reverse(steps_);
  }

  void run() const {
    call_.threads.run(static_cast<int>(ceil_div(batch_, height_)), [&](int team) {
      const Range own{team * height_, std::min(batch_, (team + 1) * height_)};
      is_backward_ ? backward(own) : forward(own);
    });
  }

 private:
  // A thread on its own reads the whole weight at each step, which takes many rows to repay unless it stays in cache.
  int64_t teams_for(int threads) const {
    constexpr int64_t kRowsToRepay = 16;
    const bool stays_in_cache = width_ * gates_ * size_of(weight_.dtype) <= cache_sizes().l2 / 2;
    return stays_in_cache || batch_ >= kRowsToRepay * threads ? threads : 1;
  }

  MatrixView rows_of(void* data, DType dtype, int64_t columns) const {
    return {data, dtype, height_, columns, columns, 1};
  }

  // Calls visit(a row's buffers, its number in the team, its place in the sequences) for those that this step has.
  void for_each_row(Range own, Range step, T* products, const auto& visit) const {
    const int64_t count = live(own, step);
    const auto parts = static_cast<int>(
        std::min<int64_t>(count, parts_for(8.0 * static_cast<double>(count * gates_), inner_.count())));
    inner_.run(parts, [&](int part) HWY_ATTR {
      const Scratch<T> buffers(gates_ + (saved_count(cell_) + 2) * width_);
      const Range mine = share(count, parts, part);
      for (int64_t b = mine.begin; b < mine.end; ++b) {
        const int64_t row = step.begin + own.begin + b;
        visit(CellRow<T>{cell_, width_, buffers.get(), products + b * gates_, buffers.get() + gates_}, b,
              Range{row, row + 1});
      }
    });
  }

  static int64_t live(Range own, Range step) { return std::clamp<int64_t>(step.size() - own.begin, 0, own.size()); }

  // The product takes both its operands in the weight's dtype.
  void multiply_rows(T* rows, int64_t count, int64_t depth, T* narrowed, T* results) const {
    const DType compute = compute_type(weight_.dtype);
    if (count == 0) return;
    if (weight_.dtype != compute) write_block(rows, depth, narrowed, weight_.dtype, {depth, 1}, count, depth);
    product_.run(weight_.dtype != compute ? narrowed : rows, count,
                 rows_of(results, compute, is_backward_ ? width_ : gates_), inner_);
  }

  void forward(Range own) const {
    const Scratch<T> hidden(height_ * width_), state(height_ * width_), narrowed(height_ * width_),
        products(height_ * gates_), bias(gates_);
    read_block(call_.in[2].data, call_.in[2].dtype, {0, call_.in[2].strides()[0]}, bias.get(), 0, 1, gates_);
    read_rows(call_.in[3], own, hidden.get());
    read_rows(call_.in[4], own, state.get());
    for (const Range step : steps_) {
      multiply_rows(hidden.get(), live(own, step), width_, narrowed.get(), products.get());
      for_each_row(own, step, products.get(), [&](const CellRow<T>& cells, int64_t b, Range row) HWY_ATTR {
        read_rows(call_.in[0], row, cells.gates);
        write_rows(&hidden[b * width_], call_.out[4], row);
        cells.forward(bias.get(), &hidden[b * width_], &state[b * width_]);
        write_rows(&hidden[b * width_], call_.out[0], row);
        write_rows(cells.saved, call_.out[3], row);
      });
    }
    write_rows(hidden.get(), call_.out[1], own);
    write_rows(state.get(), call_.out[2], own);
  }

  void backward(Range own) const {
    const Scratch<T> dhidden(height_ * width_), dstate(height_ * width_), passed(height_ * width_),
        narrowed(height_ * gates_), dproducts(height_ * gates_);
    read_rows(call_.in[1], own, dhidden.get());
    read_rows(call_.in[2], own, dstate.get());
    for (const Range step : steps_) {
      for_each_row(own, step, dproducts.get(), [&](const CellRow<T>& cells, int64_t b, Range row) HWY_ATTR {
        T* const g = cells.saved + saved_count(cell_) * width_;
        read_rows(call_.in[0], row, g);
        read_rows(call_.in[4], row, cells.saved);
        if (cell_ == Cell::Gru) read_rows(call_.in[5], row, g + width_);
        cells.backward(g, g + width_, &dhidden[b * width_], &dstate[b * width_]);
        write_rows(cells.gates, call_.out[0], row);
        write_rows(cells.products, call_.out[1], row);
      });
      multiply_rows(dproducts.get(), live(own, step), gates_, narrowed.get(), passed.get());
      add_scaled(passed.get(), T{1}, dhidden.get(), live(own, step) * width_);
    }
    write_rows(dhidden.get(), call_.out[2], own);
    write_rows(dstate.get(), call_.out[3], own);
  }

  const RoutineCall& call_;
  bool is_backward_;
  Cell cell_;
  MatrixView weight_;
  int64_t width_, gates_, batch_;
  int64_t height_;  // how many sequences a team takes
  const Threads& inner_;
  RepeatedProduct product_;
  std::vector<Range> steps_;  // the rows of each, in the order in which they are taken
};

}  // namespace

void run_recurrence(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) { Recurrence<T>(call, false).run(); });
}

void run_recurrence_backward(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) { Recurrence<T>(call, true).run(); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
