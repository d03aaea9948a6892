// When functions are traced, and what their backward passes do with tangents and composites.
#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "support.h"

namespace weft::test {
namespace {

template <class T>
struct Two {
  T left, right;

  void fields(Fields& visit) {
    visit("left", left);
    visit("right", right);
  }
};

struct Tree {
  Tensor leaf;
  std::vector<Tree> branches;

  void fields(Fields& visit) {
    visit("leaf", leaf);
    visit("branches", branches);
  }
};

Tree squared(const Tree& tree) {
  Tree result{tree.leaf * tree.leaf};
  for (const Tree& branch : tree.branches) result.branches.push_back(squared(branch));
  return result;
}

TEST(Compile, TracesOnceForEachSignature) {
  int traces = 0;
  const auto scaled = compile([&](const Tensor& x, const Number& factor, bool negate) {
    ++traces;
    return negate ? -x * factor : x * factor;
  });
  const Tensor x = ones({2, 2});
  scaled(x, 0.5, false);
  const Tensor other = x + 1;
  reset_stats();
  const Tensor result = scaled(other, 2.5, false);
  EXPECT_EQ(std::tuple(traces, counted("plans_built"), counted("plan_hits")), std::tuple(1, 0, 1));
  EXPECT_EQ(values(result), Values(4, 5));
  EXPECT_EQ(values(scaled(x, 2.5, true)), Values(4, -2.5));
  EXPECT_EQ(scaled(x.to(DType::F64), 2.5, true).dtype(), DType::F64);
  EXPECT_EQ(scaled(x[0], 2.5, true).sizes(), Dims{2});
  EXPECT_EQ(traces, 4);
}

TEST(Compile, KeepsTheMostRecentSignatures) {
  int traces = 0;
  const auto count = compile([&](int) { ++traces; });
  for (int i = 0; i <= kMostSignatures; ++i) count(i);
  count(1);
  EXPECT_EQ(traces, kMostSignatures + 1);
  count(0);
  EXPECT_EQ(traces, kMostSignatures + 2);
}

TEST(Compile, CapturedTensorsAreNeverStale) {
  int traces = 0;
  Tensor weight = tensor({1.0});
  auto boxed = std::make_unique<Tensor>(tensor({0.0}));
  const auto read = compile([&] {
    ++traces;
    return weight + *boxed;
  });
  EXPECT_EQ(read().item(), 1);
  weight += 1;
  EXPECT_EQ(read().item(), 2);
  EXPECT_EQ(traces, 1);

  Tensor old = weight;
  weight = weight * 10;
  EXPECT_EQ(read().item(), 20);
  std::swap(weight, old);
  EXPECT_EQ(read().item(), 2);
  boxed = std::make_unique<Tensor>(tensor({5.0}));
  EXPECT_EQ(read().item(), 7);
}

TEST(Compile, ACapturedTensorMayAlsoBeAnArgument) {
  const Tensor total = tensor({1.0});
  const auto add = compile([&](const Tensor& x) {
    total += 1;
    return x + 0;
  });
  EXPECT_EQ(add(total).item(), 2);
  EXPECT_EQ(add(tensor({9.0})).item(), 9);
  EXPECT_EQ(add(total).item(), 4);
}

TEST(Compile, ConstantsStartAfreshAndRandomNumbersDoNot) {
  const auto function = compile([] {
    const Tensor constant = tensor({1.0, 2.0});
    constant += 1;
    return std::pair(constant, rand({4}));
  });
  const auto first = function();
  const auto second = function();
  EXPECT_EQ(values(second.first), (Values{2, 3}));
  EXPECT_NE(values(first.second), values(second.second));
}

TEST(Compile, RefusesWhatLaterCallsCouldNotRepeat) {
  Tensor state = zeros({2});
  EXPECT_RAISES(compile([&] { return sum(state).item(); })(), "item", "traced");
  EXPECT_RAISES(compile([&] { return state.to_vector<float>(); })(), "to_vector", "traced");
  EXPECT_RAISES(compile([&] { return state + ones({3}); })(), "add", "[2]", "[3]");
  EXPECT_RAISES(compile([&] { return state = state + 1; })(), "kept", "copy_()");
  EXPECT_RAISES(state + 1, "no values");
  EXPECT_EQ((ones({1}) + 1).item(), 2);
}

TEST(Compile, RefusesToWriteMemoryThatIsSeenAsTwoDtypes) {
  const Tensor x = ones({4});
  const auto function = compile([](const Tensor& a, const Tensor& b) { return (a += 1) + b; });
  EXPECT_RAISES(function(x, wrap(x.data(), DType::I32, {4})), "overlaps", "int32", "float32");
  EXPECT_EQ(values(x), Values(4, 1));
}

TEST(Compile, WritesAndDifferentiatesOnEveryDevice) {
  const auto function = compile([](const Tensor& a, const Tensor& b, const Number& factor) {
    a *= factor;
    return b * b;
  });
  for (const Device& device : Device::offered()) {
    const Tensor x = tensor({1.0F, 2.0F, 3.0F}, {3}, device);
    const auto [squares, pullback] = vjp(function, x, x.slice(0, 0, 2), x.slice(0, 1, 3), 2);
    EXPECT_EQ(values(x), (Values{2, 4, 3}));
    EXPECT_EQ(values(squares), (Values{16, 9}));
    EXPECT_EQ(values(pullback(ones({}, x.options()).expand({2}))), (Values{0, 16, 6}));
    if (device == Device()) continue;
    EXPECT_RAISES(x + ones({3}), "add", "one device");
    EXPECT_RAISES(x.data(), "CPU");
  }
}

TEST(Compile, IsSafeUnderThreads) {
  set_thread_count(2);
  const Tensor shared = tensor({3.0});
  const auto function = compile([&](const Tensor& x) { return sum(x * x * shared); });
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads;
  for (int t = 1; t <= 4; ++t) {
    threads.emplace_back([&, t] {
      for (int i = 0; i < 30; ++i) {
        const Tensor x = full({1 + i % 3}, t, kDoubles);
        const auto [value, gradient] = grad(function, x);
        wrong += value.item() != 3.0 * t * t * x.numel() || function(x).item() != value.item() ||
                 gradient[0].item() != 6 * t;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  set_thread_count(1);
  EXPECT_EQ(wrong, 0);
}

TEST(Grad, GivesSecondDerivativesAndTensorsLeftBehind) {
  const Tensor x = tensor({2.0});
  Tensor square;
  const auto cube = [&](const Tensor& y) { return (square = y * y) * y; };
  const auto [slope, curvature] = grad([&](const Tensor& y) { return grad(cube, y).second; }, x);
  EXPECT_EQ(std::tuple(square.item(), slope.item(), curvature.item()), std::tuple(4, 12, 12));
  EXPECT_EQ(grad([&] { return x * x.detach(); }, x).second.item(), 2);
  EXPECT_RAISES(grad([](const Tensor& y) { return y; }, ones({2})), "grad", "[2]", "one element");
}

TEST(Grad, KeepsEachInputsStructureAndLayout) {
  using Inputs = std::map<std::string, std::array<Tensor, 2>>;
  const Inputs inputs{{"used", {ones({2, 3}).clone({1, 0}), arange(3)}}, {"unused", {ones({2}), Tensor()}}};
  const auto function = [](const Inputs& given) { return sum(given.at("used")[0] * given.at("used")[1]); };
  for (const Inputs& gradient : {grad(function, inputs).second, grad(compile(function), inputs).second}) {
    EXPECT_EQ(values(gradient.at("used")[0]), (Values{0, 1, 2, 0, 1, 2}));
    EXPECT_EQ(gradient.at("used")[0].strides(), (Dims{1, 2}));
    EXPECT_EQ(values(gradient.at("unused")[0]), (Values{0, 0}));
    EXPECT_FALSE(gradient.at("used")[1].defined() || gradient.at("unused")[1].defined());
  }
}

TEST(Pullback, AnUnusedOutputAddsNothingEvenIfItsSlopeIsInfinite) {
  const auto function = compile([](const Tensor& x) { return std::pair(x * 3, sqrt(x)); });
  const auto pullback = vjp(function, zeros({1})).second;
  EXPECT_EQ(pullback({ones({1}), Tensor()}).item(), 3);
  EXPECT_EQ(pullback({}).item(), 0);
}

TEST(Pullback, RaisesIfWhatItNeedsHasBeenWritten) {
  const Tensor x = tensor({2.0, 3.0});
  const auto pullback = vjp([](const Tensor& y) { return y * y; }, x).second;
  EXPECT_EQ(values(pullback(x)), (Values{8, 18}));
  x[0].fill_(0);
  EXPECT_RAISES(pullback(x), "float64[2]", "written");
}

TEST(Pullback, KeepsWhatItNeedsFromWritesThroughPointers) {
  const auto square = [](const Tensor& y) { return y * y; };
  Values memory{2, 3};
  const auto of_wrapped = vjp(square, wrap(memory.data(), {2})).second;
  memory[0] = 7;
  wrap(memory.data(), {2})[1] += 1;
  EXPECT_EQ(values(of_wrapped(ones({2}, kDoubles))), (Values{4, 6}));

  const Tensor x = full({2}, 3, kDoubles);
  const auto of_input = vjp(square, x).second;
  const auto [powers, of_output] = vjp([](const Tensor& y) { return exp(y); }, zeros({2}, kDoubles));
  x[1].data<double>()[0] = 7;
  powers.data<double>()[0] = 7;
  EXPECT_EQ(values(of_input(ones({2}, kDoubles))), (Values{6, 6}));
  EXPECT_EQ(values(of_output(ones({2}, kDoubles))), (Values{1, 1}));
}

TEST(Pullback, AWriteThroughDetachLeavesTheOtherElementsTheirGradient) {
  const auto function = [](const Tensor& x) {
    const Tensor y = x * 2;
    y.detach()[0].fill_(5);
    return sum(y);
  };
  EXPECT_EQ(values(grad(function, ones({3}, kDoubles)).second), (Values{0, 2, 2}));
}

TEST(Pullback, OfEntropyIsInfiniteAtZero) {
  const auto pullback = vjp([](const Tensor& p) { return call("special_entr", {p}); }, tensor({0.0, 1.0}, {2})).second;
  EXPECT_EQ(values(pullback(ones({2}, kDoubles))), (Values{HUGE_VAL, -1}));
}

TEST(Pullback, IsPlannedForEachOutputsOwnLayout) {
  const auto function = compile([](const Tensor& x) { return Two<Tensor>{exp(x), (x * x).clone({0, 2, 3, 1})}; });
  const auto [outputs, pullback] = vjp(function, randn({2, 3, 4, 5}));
  EXPECT_EQ(outputs.left.strides(), (Dims{60, 20, 5, 1}));
  EXPECT_EQ(outputs.right.strides(), (Dims{60, 1, 15, 3}));
  const Two<Tensor> tangents{outputs.left.clone(), outputs.right.clone({0, 2, 3, 1})};
  reset_stats();
  pullback(tangents);
  EXPECT_EQ(std::tuple(counted("plans_built"), counted("plan_hits"), counted("layout_copies")), std::tuple(0, 1, 0));
}

TEST(Pullback, ReadsOtherLayoutsInPlaceUpToItsLimit) {
  const Tensor x = randn({2, 3, 4, 6}, kDoubles);
  const auto function = compile([](const Tensor& y) { return y * y; });
  const auto pullback = vjp(function, x).second;
  std::vector<Tensor> tangents{randn({}, kDoubles).expand(x.sizes()), x.flip({1})};
  for (Dims order{0, 1, 2, 3}; std::ssize(tangents) <= kMostTangentLayouts;) {
    std::next_permutation(order.begin(), order.end());
    tangents.push_back(x.clone(order));
  }
  for (const bool is_first_time : {true, false}) {
    for (int i = 0; i < std::ssize(tangents); ++i) {
      reset_stats();
      const Tensor gradient = pullback(tangents[i]);
      EXPECT_EQ(counted("layout_copies"), i < kMostTangentLayouts ? 0 : 1) << i;
      if (i < kMostTangentLayouts || !is_first_time) {
        EXPECT_EQ(counted("plans_built"), is_first_time ? 1 : 0) << i;
      }
      EXPECT_TRUE(agree(gradient, 2 * x * tangents[i]));
    }
  }
}

TEST(Composites, NestedLeavesKeepTheirLayoutsWithNoCopies) {
  using Pairs = std::vector<Two<Two<Tensor>>>;
  const auto leaf = [](const Dims& order) { return randn({2, 3, 4}, kDoubles).clone(order); };
  const Pairs inputs(3, {{leaf({0, 1, 2}), leaf({0, 2, 1})}, {leaf({2, 1, 0}), leaf({1, 0, 2})}});
  const auto function = compile([](Pairs pairs) {
    for (auto& [a, b] : pairs) a = {a.left * 2, a.right * 3}, b = {b.left * 4, b.right * 5};
    return pairs;
  });
  const auto [outputs, pullback] = vjp(function, inputs);
  reset_stats();
  const Pairs gradients = pullback(inputs);
  EXPECT_EQ(std::tuple(counted("plans_built"), counted("layout_copies")), std::tuple(0, 0));
  EXPECT_EQ(outputs[2].right.left.strides(), inputs[2].right.left.strides());
  EXPECT_EQ(gradients[1].left.right.strides(), inputs[1].left.right.strides());
  // Each tensor is there three times.
  EXPECT_TRUE(agree(gradients[1].right.right, inputs[1].right.right * 15));
}

TEST(Composites, AWrongTangentIsNamedByItsPath) {
  const auto leaf = [] { return ones({2}); };
  const Tree tree{leaf(), {{leaf()}, {leaf(), {{leaf()}}}}};
  const auto pullback = vjp(compile(squared), tree).second;
  EXPECT_EQ(values(pullback(tree).branches[1].branches[0].leaf), (Values{2, 2}));

  Tree wrong = tree;
  wrong.branches[1].branches[0].leaf = ones({3});
  EXPECT_RAISES(pullback(wrong), "output.branches[1].branches[0].leaf", "float32[3]", "float32[2]");
  wrong.branches[1].branches.clear();
  EXPECT_RAISES(pullback(wrong), "no tangent for output.branches[1].branches[0].leaf", "float32[2]");
  wrong.branches[0].branches.push_back(tree);
  EXPECT_RAISES(pullback(wrong), "output.branches[0].branches[0].leaf", "no such output");
}

}  // namespace
}  // namespace weft::test
