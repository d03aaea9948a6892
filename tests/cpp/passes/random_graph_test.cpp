// Random programs of views, element-wise ops, reductions and products: whatever the passes do to them, the CPU must
// give what the reference device gives.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"
#include "gpu/gpu_case.h"
#include "support/graph_case.h"

namespace weft::test::random_graph_test {
namespace {

class RandomGraph {
 public:
  explicit RandomGraph(uint64_t seed)
      : rng_(seed), dtype_(rng_.chance(0.7) ? DType::F32 : DType::F64), freezes_(rng_.chance(0.3)) {
    values_.push_back(input(factors(rng_.pick<int64_t>({1, 12, 36, 360, 1680, 1680, 20160}), rng_.integer(1, 4))));
    for (int64_t steps = rng_.integer(1, 14); steps > 0; --steps) values_.push_back(step(pick()));
    for (const Value& value : values_) {
      if (&value != &values_.back() && !rng_.chance(0.15)) continue;
      GraphOutput output{value.node};
      if (rng_.chance(0.7)) output.order = rng_.permutation(value.sizes.size());
      graph.graph->add_output(output);
    }
  }

  // Makes some values overwrite inputs: those that the graph reads, and new ones in any layout, as `out=` does.
  std::vector<int> add_overwrites() {
    std::vector<int> targets;
    for (int count = 0; count < 3; ++count) {
      Value value = pick();
      int target = static_cast<int>(graph.inputs.size());
      for (int i = 0; i < std::ssize(graph.inputs); ++i) {
        const Tensor& tensor = std::get<Tensor>(graph.inputs[i]);
        const bool can_be_written = graph.graph->inputs()[i].kind == InputKind::Tensor &&
                                    std::ranges::count(tensor.strides(), 0) == 0 && std::ranges::count(targets, i) == 0;
        if (can_be_written && element_count(tensor.sizes()) == value.count() && rng_.chance(0.7)) target = i;
      }
      if (target == std::ssize(graph.inputs)) graph.input(blank_tensor(rng_, dtype_, value.sizes));
      value = reshaped(value, std::get<Tensor>(graph.inputs[target]).sizes());
      graph.graph->add_output({.value = value.node, .overwrites_input = target, .writes_directly = true});
      targets.push_back(target);
    }
    return targets;
  }

  double tolerance() const { return dtype_ == DType::F32 ? 2e-4 : 1e-11; }

  GraphCase graph;

 private:
  struct Value {
    NodeRef node;
    Dims sizes;

    int64_t count() const { return element_count(sizes); }
  };

  Value input(const Dims& sizes) {
    const InputKind kind = freezes_ && rng_.chance(0.6) ? InputKind::FrozenTensor : InputKind::Tensor;
    return {graph.input(random_tensor(rng_, dtype_, sizes), kind), sizes};
  }

  Value pick() { return rng_.chance(0.7) ? values_.back() : values_[rng_.integer(0, std::ssize(values_) - 1)]; }
  int64_t axis_of(const Value& x) { return rng_.integer(0, std::ssize(x.sizes) - 1); }

  Dims factors(int64_t count, int64_t rank) {
    Dims sizes(rank, 1);
    for (int64_t prime = 2; count > 1; ++prime) {
      for (; count % prime == 0; count /= prime) sizes[rng_.integer(0, rank - 1)] *= prime;
    }
    return sizes;
  }

  Value reshaped(const Value& x, const Dims& sizes) const { return {graph.op("view", {x.node, sizes}), sizes}; }
  Value with_rank(const Value& x, int64_t rank) {
    return std::ssize(x.sizes) == rank ? x : reshaped(x, factors(x.count(), rank));
  }

  // An earlier value if one has the right count, or else a new input, perhaps to be broadcast.
  Value partner(const Value& x, bool may_broadcast) {
    for (int tries = 0; tries < 3; ++tries) {
      const Value& other = values_[rng_.integer(0, std::ssize(values_) - 1)];
      if (other.count() == x.count() && rng_.chance(0.6)) return reshaped(other, x.sizes);
    }
    Dims sizes = x.sizes;
    for (int64_t& size : sizes) size = may_broadcast && rng_.chance(0.3) ? 1 : size;
    return input(sizes);
  }

  Value view(Value x) {
    const int64_t axis = axis_of(x);
    switch (rng_.integer(0, 5)) {
      case 0:
      case 1:
        return reshaped(x, factors(x.count(), rng_.integer(1, 4)));
      case 2:
        return {graph.op("flip", {x.node, Dims{axis}}), x.sizes};
      case 3: {
        const int64_t start = rng_.integer(0, x.sizes[axis] / 3);
        const int64_t stride = rng_.integer(1, 2);
        const int64_t end = std::exchange(x.sizes[axis], ceil_div(x.sizes[axis] - start, stride));
        return {graph.op("slice.Tensor", {x.node, axis, start, end, stride}), x.sizes};
      }
      default: {
        const Dims order = rng_.permutation(x.sizes.size());
        Dims sizes;
        for (const int64_t d : order) sizes.push_back(x.sizes[d]);
        return {graph.op("permute", {x.node, order}), sizes};
      }
    }
  }

  Value element_wise(const Value& x) {
    switch (rng_.integer(0, 7)) {
      case 0:
        return {graph.op(rng_.pick({"tanh", "relu", "sin", "neg"}), {x.node}), x.sizes};
      case 1:
        return {graph.op("mul.Tensor", {x.node, rng_.real(-1, 1)}), x.sizes};
      case 2:
        return {graph.op("threshold_backward", {x.node, input(x.sizes).node, 0}), x.sizes};
      case 3:
        return {graph.op("add.Tensor", {x.node, graph.op("rand_like", {x.node, {}, {}, {}, {}, {}}), 1}), x.sizes};
      case 4:
        return {graph.op("mul.Tensor", {graph.op("tanh", {partner(x, true).node}), x.node}), x.sizes};
      default:
        return {graph.op(rng_.pick({"add.Tensor", "sub.Tensor"}), {x.node, partner(x, true).node, 1}), x.sizes};
    }
  }

  Value reduction(const Value& x) {
    Dims axes{axis_of(x)};
    if (const int64_t other = axis_of(x); other != axes[0]) axes.push_back(other);
    Value reduced{{}, x.sizes};
    for (const int64_t axis : axes) reduced.sizes[axis] = 1;
    switch (rng_.integer(0, 2)) {
      case 0:
        reduced.node = graph.op("mean.dim", {x.node, axes, true, {}});
        break;
      case 1:
        reduced.node = graph.op("amax", {x.node, axes, true});
        break;
      default:
        reduced.node = graph.op("var.correction", {graph.op("tanh", {x.node}), axes, 0, true});
    }
    return rng_.chance(0.3) ? reduced : Value{graph.op("sub.Tensor", {x.node, reduced.node, 1}), x.sizes};
  }

  Value product(const Value& source) {
    const int64_t rank = rng_.integer(2, 4);
    Value x = with_rank(source, rank);
    const size_t axis = rank == 4 ? 1 : rank - 1;
    const int64_t depth = x.sizes[axis];
    const int64_t width = std::min(rng_.pick<int64_t>({1, 6, 24, 40}), depth * 40000 / x.count() + 1);
    x.sizes[axis] = width;
    NodeRef result{};
    if (rank == 4) {
      const int64_t taps = rng_.pick<int64_t>({1, 3});
      result = graph.conv2d(x.node, input({width, depth, taps, taps}).node, input({width}).node, taps / 2);
    } else {
      result = rank == 2 ? graph.op("mm", {x.node, input({depth, width}).node})
                         : graph.op("bmm", {x.node, input({x.sizes[0], depth, width}).node});
    }
    return {graph.op("mul.Tensor", {result, 1 / static_cast<double>(depth)}), x.sizes};
  }

  Value step(Value x) {
    const int64_t choice = rng_.integer(0, 19);
    if (choice < 7) return view(x);
    if (choice < 13) return element_wise(x);
    if (choice < 16) return reduction(x);
    if (choice < 19 || x.count() > 30000) return product(x);
    const int64_t axis = axis_of(x);
    const NodeRef joined = graph.op("cat", {std::vector{x.node, partner(x, false).node}, axis});
    x.sizes[axis] *= 2;
    return {joined, x.sizes};
  }

  Rng rng_;
  DType dtype_;
  bool freezes_;
  std::vector<Value> values_;
};

uint64_t seed_count() {
  const char* const rounds = std::getenv("WEFT_TEST_ROUNDS");
  return 300 * (rounds != nullptr ? std::strtoull(rounds, nullptr, 10) : 1);
}

TEST(RandomGraphs, MatchTheReference) {
  const std::unique_ptr<Threads> pool = make_thread_pool(3);
  for (uint64_t seed = 0; seed < seed_count() && !HasFailure(); ++seed) {
    const RandomGraph random(seed);
    SCOPED_TRACE(text("seed ", seed, "\n", *random.graph.graph));
    const std::vector<Tensor> want = random.graph.run(reference_device(), {.seed = seed});
    for (const std::string& target : cpu_targets()) {
      const RunOptions options{.threads = seed % 2 == 0 ? pool.get() : nullptr, .seed = seed};
      const std::vector<Tensor> got = random.graph.run(cpu_device(target), options);
      expect_close(got, want, random.tolerance());
      expect_close(random.graph.run(cpu_device(target), options), got, 0);
      for (size_t i = 0; i < got.size(); ++i) {
        if (random.graph.graph->outputs()[i].order) {
          EXPECT_EQ(got[i].layout, want[i].layout);
        }
      }
    }
  }
}

void expect_direct_writes(const Device& tested, const RunOptions& options) {
  const auto results = [&](const Device& device) {
    RandomGraph random(options.seed);
    const std::vector<int> targets = random.add_overwrites();
    std::vector<Tensor> tensors = random.graph.run(device, options);
    tensors.resize(tensors.size() - targets.size());
    for (const int target : targets) {
      tensors.push_back(std::get<Tensor>(random.graph.inputs[target]));
      EXPECT_TRUE(gaps_are_untouched(tensors.back()));
    }
    return tensors;
  };
  SCOPED_TRACE(text("seed ", options.seed));
  expect_close(results(tested), results(reference_device()), RandomGraph(options.seed).tolerance());
}

TEST(RandomGraphs, WriteTheirInputsDirectly) {
  const std::unique_ptr<Threads> pool = make_thread_pool(3);
  for (uint64_t seed = 0; seed < seed_count() && !HasFailure(); ++seed) {
    expect_direct_writes(cpu_device(), {.threads = pool.get(), .seed = seed});
  }
}

TEST_F(OpenCl, RunsRandomGraphs) {
  for (uint64_t seed = 0; seed < gpu_rounds(3, 16) && !HasFailure(); ++seed) {
    const bool takes_float64 = RandomGraph(seed).tolerance() < 1e-6;
    if (takes_float64 && !has_float64()) continue;
    expect_direct_writes(seed % 2 == 0 || takes_float64 ? device() : lesser_device(), {.seed = seed});
  }
}

TEST(DirectWrites, TakeOneStepWhateverTheLayout) {
  Rng rng(0);
  for (const LayoutKind kind : {LayoutKind::Contiguous, LayoutKind::Sliced, LayoutKind::Flipped}) {
    for (const std::string op : {"add.Tensor", "addmm", "index_put"}) {
      GraphCase graph;
      const NodeRef x = graph.input(random_tensor(rng, DType::F32, {40, 40}, kind));
      const NodeRef y = graph.input(random_tensor(rng, DType::F32, {40, 40}, LayoutKind::Contiguous));
      const NodeRef rows = graph.input(random_tensor(rng, DType::I64, {40}));
      const std::vector<Argument> args = op == "addmm"       ? std::vector<Argument>{x, y, y, 1, 1}
                                         : op == "index_put" ? std::vector<Argument>{x, std::vector{rows}, y, true}
                                                             : std::vector<Argument>{x, y, 1};
      graph.graph->add_output({.value = graph.op(op, args), .overwrites_input = 0, .writes_directly = true});
      std::vector<std::string> steps = graph.steps(cpu_device());
      std::erase_if(steps, [](const std::string& step) { return step.starts_with("pack"); });
      EXPECT_EQ(steps.size(), 1) << op << ": " << testing::PrintToString(steps);
    }
  }
}

}  // namespace
}  // namespace weft::test::random_graph_test
