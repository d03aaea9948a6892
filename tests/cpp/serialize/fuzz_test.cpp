// Seeded damage to stored models. Each must load and run, or raise an Error: never crash, hang or stray in memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "ops/op.h"
#include "ops/op_sample.h"
#include "serialize/dispatch.h"
#include "serialize/model_files.h"

namespace weft::test::fuzz_test {
namespace {

// A lower limit than a module's, to keep each case short.
constexpr int64_t kFuzzWork = int64_t{1} << 27;

int rounds(int quick) { return std::getenv("WEFT_TEST_FULL") != nullptr ? 10 * quick : quick; }

template <class Items>
auto& any_of(Rng& rng, Items& items) {
  return items[rng.integer(0, std::ssize(items) - 1)];
}

int64_t awkward_integer(Rng& rng) {
  if (rng.chance(0.5)) return rng.integer(-4, 9);
  if (rng.chance(0.3)) return rng.pick<int64_t>({INT64_MIN, INT64_MIN + 1, INT64_MAX - 1, INT64_MAX});
  const int64_t power = int64_t{1} << rng.pick({4, 6, 8, 10, 15, 16, 24, 30, 31, 32, 33, 61, 62});
  return (power + rng.integer(-1, 1)) * (rng.chance(0.8) ? 1 : -1);
}

std::string any_op(Rng& rng) {
  static const std::vector<std::string> ops = op_names();
  return any_of(rng, ops);
}

// Strings, numbers, words and single marks.
std::vector<std::string> tokens_of(const std::string& json) {
  std::vector<std::string> tokens;
  for (size_t at = 0; at < json.size(); at += tokens.back().size()) {
    const size_t end = json[at] == '"' ? json.find('"', at + 1) + 1 : json.find_first_of("{}[],:", at);
    tokens.push_back(json.substr(at, std::max(end, at + 1) - at));
  }
  return tokens;
}

// Mostly keeps the JSON well formed, so that the damage reaches the graph.
std::string mutated(Rng& rng, std::vector<std::string> tokens) {
  for (int64_t left = rng.integer(1, 2); left > 0;) {
    const int64_t at = rng.integer(0, std::ssize(tokens) - 2);
    std::string& token = tokens[at];
    if (tokens[at + 1] == ":" || token.find_first_of("{}[],:") == 0) {
      if (!rng.chance(0.02)) continue;
      token = rng.chance(0.5) ? std::string() : any_of(rng, tokens);
    } else if (rng.chance(0.15)) {
      token = rng.pick<std::string>({"null", "true", "[]", "{}", "[1,1]", "1e999", "0.5", R"({"float":"nan"})",
                                     R"({"dtype":"complex64"})", R"({"value":1})", R"("int64")", R"("\u0000")"});
    } else if (token.starts_with('"')) {
      token = rng.chance(0.5) ? text("\"", any_op(rng), "\"") : any_of(rng, tokens);
    } else {
      token = text(rng.chance(0.5) ? std::strtol(token.c_str(), nullptr, 10) % 1000 + rng.integer(-3, 3)
                                   : awkward_integer(rng));
    }
    --left;
  }
  std::string json;
  for (const std::string& token : tokens) json += token;
  return json;
}

struct Tally {
  int refused = 0;
  int ran = 0;

  void attempt(const std::function<void()>& work) {
    try {
      work();
      ++ran;
    } catch (const Error&) {
      ++refused;
    }
  }
};

TEST(SerializeFuzz, DamagedBytes) {
  const ScratchFolder folder;
  const std::string bytes = version_1_bytes();
  Rng rng(1);
  Tally loads;
  for (int round = 0; round < rounds(300); ++round) {
    std::string damaged = bytes;
    const int64_t at = rng.integer(0, rng.chance(0.1) ? 8 : std::ssize(bytes) - 1);
    const std::string other = rng.chance(0.5) ? bytes.substr(rng.integer(0, std::ssize(bytes)), rng.integer(0, 20))
                                              : std::string(1, static_cast<char>(rng.integer(0, 255)));
    damaged.replace(at, rng.chance(0.7) ? other.size() : rng.integer(0, 20), other);
    loads.attempt([&] { folder.load(damaged); });
  }
  EXPECT_GT(loads.refused, 5 * loads.ran);
}

TEST(SerializeFuzz, DamagedHeadersWithRightChecksums) {
  const ScratchFolder folder;
  const FileParts good(version_1_bytes());
  const std::vector<std::string> description = tokens_of(good.description);
  const std::vector<std::string> table = tokens_of(good.table);
  Rng rng(2);
  const std::vector<Tensor> inputs{random_tensor(rng, DType::F32, {2, 2, 4, 4}),
                                   random_tensor(rng, DType::I64, {2, 3}, LayoutKind::Any, {0, 4})};
  Tally loads;
  Tally calls;
  for (int round = 0; round < rounds(300); ++round) {
    FileParts parts = good;
    if (rng.chance(0.1)) {
      parts.table = mutated(rng, table);
    } else {
      parts.description = mutated(rng, description);
    }
    loads.attempt([&] {
      const serialize::Model model = folder.load(parts.bytes());
      for (const bool training : {false, true}) {
        calls.attempt([&] { call(cpu_device(), model, inputs, training, kFuzzWork); });
      }
    });
  }
  for (const int count : {loads.refused, calls.refused, calls.ran}) EXPECT_GT(count, rounds(300) / 20);
}

void mutate(Rng& rng, GraphArg& arg, int values) {
  auto* list = std::get_if<GraphArg::List>(&arg.value);
  const auto* scalar = arg.get_if<Scalar>();
  if (list != nullptr && rng.chance(0.85)) {
    if (list->empty() || rng.chance(0.2)) {
      list->resize(rng.integer(0, std::ssize(*list) + 2), list->empty() ? GraphArg{Scalar(1)} : any_of(rng, *list));
    } else if (rng.chance(0.2)) {
      std::ranges::fill(*list, GraphArg{Scalar(awkward_integer(rng))});
    } else {
      mutate(rng, any_of(rng, *list), values);
    }
  } else if (arg.get_if<NodeRef>() != nullptr && rng.chance(0.6)) {
    arg = {NodeRef{static_cast<int>(rng.integer(0, values - 1))}};
  } else if (scalar != nullptr && scalar->dtype() == DType::F64 && rng.chance(0.8)) {
    arg = {Scalar(rng.pick<double>({NAN, INFINITY, -INFINITY, 0, -1, 1e-300, 1e300, 1e10, 0x1p63}))};
  } else if (scalar != nullptr && rng.chance(0.9)) {
    arg = {Scalar(awkward_integer(rng))};
  } else {
    arg = rng.pick<Argument>({{},
                              Dims{},
                              "none",
                              static_cast<DType>(rng.integer(0, static_cast<int>(kDTypes.size()) - 1)),
                              awkward_integer(rng),
                              0.5})
              .arg;
  }
}

// A valid call of an op, with an argument or a tensor changed. Every tensor becomes an input, and a Number a literal.
struct HostileCall {
  HostileCall(Sample& sample, NodeRef result) {
    const Graph& source = *sample.graph.graph;
    Rng& rng = sample.rng;
    std::vector<GraphArg> renamed(source.nodes().size());
    for (size_t i = 0; i < source.inputs().size(); ++i) {
      const auto* tensor = std::get_if<Tensor>(&sample.graph.inputs[i]);
      if (tensor != nullptr) inputs.push_back(rng.chance(0.1) ? changed(rng, *tensor) : *tensor);
      renamed[source.inputs()[i].node] = tensor != nullptr ? GraphArg{graph.add_input(InputKind::Tensor)}
                                                           : GraphArg{std::get<Scalar>(sample.graph.inputs[i])};
    }
    for (size_t n = 0; n < source.nodes().size(); ++n) {
      GraphNode node = source.nodes()[n];
      if (node.op.empty()) continue;
      rename(node.args, renamed);
      for (int64_t left = std::cmp_equal(n, result.node) ? rng.integer(0, 2) : 0; left > 0 && !node.args.empty();
           --left) {
        mutate(rng, any_of(rng, node.args), static_cast<int>(graph.nodes().size()));
      }
      renamed[n] = {graph.add_node(node.op, node.args)};
    }
    last = renamed[result.node];
  }

  static void rename(GraphArg::List& args, const std::vector<GraphArg>& renamed) {
    for (GraphArg& arg : args) {
      if (auto* list = std::get_if<GraphArg::List>(&arg.value)) rename(*list, renamed);
      if (const auto* ref = arg.get_if<NodeRef>()) arg = renamed[ref->node];
    }
  }

  static Tensor changed(Rng& rng, const Tensor& tensor) {
    if (tensor.dtype == DType::I64 && rng.chance(0.6)) {
      Tensor wild = Tensor::empty(DType::I64, Layout::contiguous(tensor.sizes()));
      std::generate_n(static_cast<int64_t*>(wild.data), element_count(wild.sizes()),
                      [&] { return rng.chance(0.9) ? 0 : awkward_integer(rng); });
      return wild;
    }
    if (rng.chance(0.3))
      return random_tensor(rng, static_cast<DType>(rng.integer(0, static_cast<int>(kDTypes.size()) - 1)),
                           tensor.sizes());
    Dims sizes = tensor.sizes();
    if (sizes.empty() || rng.chance(0.3)) {
      sizes.resize(rng.integer(0, std::ssize(sizes) + 1), 1);
    } else {
      any_of(rng, sizes) = rng.integer(0, 4);
    }
    return random_tensor(rng, tensor.dtype, sizes);
  }

  // `item` is -1 for an op that gives no list.
  serialize::Model model(int item) const {
    const auto definition = std::make_shared<serialize::Definition>();
    for (const Tensor& input : inputs) {
      definition->inputs.push_back(
          {text(definition->inputs.size()), input.dtype, {input.sizes().begin(), input.sizes().end()}});
    }
    Graph whole = graph;
    whole.add_output({item < 0 ? *last.get_if<NodeRef>() : whole.add_node("getitem", {last, {Scalar(item)}})});
    definition->inference = {{{}, whole, {"output"}, {}}};
    return {definition, {}};
  }

  Graph graph;
  std::vector<Tensor> inputs;
  GraphArg last;
};

class SerializeFuzzOps : public testing::TestWithParam<std::string> {};

TEST_P(SerializeFuzzOps, HostileArguments) {
  const std::string& op = GetParam();
  const auto draw = draw_for(op);
  ASSERT_TRUE(draw);
  uint64_t seed = 0;
  for (const char letter : op) seed = mix_hash(seed, letter);
  Tally calls;
  for (int round = 0; round < rounds(12); ++round) {
    Sample sample(op, std::array{DType::F32, DType::I64, DType::F32, DType::F64, DType::Bool}[round % 5], ++seed);
    std::optional<HostileCall> hostile;
    Tally().attempt([&] { hostile.emplace(sample, sample.graph.op(op, draw(sample))); });
    for (int item = -1; hostile && item < 3; ++item) {
      calls.attempt([&] {
        const serialize::Model model = hostile->model(item);
        serialize::check_model(model);
        call(round % 4 == 3 ? reference_device() : cpu_device(), model, hostile->inputs, false, kFuzzWork);
      });
    }
  }
  EXPECT_GT(calls.ran + calls.refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Ops, SerializeFuzzOps, testing::ValuesIn(op_names()));

}  // namespace
}  // namespace weft::test::fuzz_test
