// Every op in the table, over random shapes, layouts and dtypes: each CPU target must give what the reference device
// gives. PyTorch's own results are the business of tests/python/ops/test_op_database.py.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "gpu/gpu_case.h"
#include "ops/op.h"
#include "ops/op_sample.h"
#include "support/comparison.h"

namespace weft::test::op_table_test {
namespace {

// How often a call that the op refuses, or whose results are empty, is drawn again.
constexpr int kDraws = 6;
// With fewer calls than this in a round, the op's signature is taken to be wrong.
constexpr int kFewestCalls = 3;

// Makes `value` an output, at times in a given order. False if it is a list or None.
bool add_output(Sample& sample, NodeRef value) {
  Graph probe = *sample.graph.graph;
  probe.add_output({value});
  BoundGraph bound;
  if (error_of([&] { bound = sample.bind(probe); })) return false;
  GraphOutput output{value};
  const auto* tensor = std::get_if<ValueId>(&bound.outputs.back());
  if (tensor != nullptr && sample.flag())
    output.order = sample.rng.permutation(bound.program.type(*tensor).sizes.size());
  sample.graph.graph->add_output(output);
  return true;
}

void add_outputs(Sample& sample, NodeRef result) {
  constexpr int kMostOutputs = 6;
  if (add_output(sample, result)) return;
  for (int index = 0; index < kMostOutputs; ++index) {
    Graph probe = *sample.graph.graph;
    probe.add_node("getitem", {{result}, {Scalar(index)}});
    if (error_of([&] { sample.bind(probe); })) break;
    const NodeRef item = sample.item(result, index);
    // What a recurrence saves is float32, but has passed through its own dtype at every step.
    const bool is_saved = sample.name == "weft.recurrence" && index >= 3;
    add_outputs(sample, is_saved ? sample.graph.op("_to_copy", {item, sample.dtype}) : item);
  }
}

// Calls the op once for each dtype, and gives how many of the calls had values to compare.
int compare_calls(const std::string& op, const std::vector<DType>& dtypes, uint64_t& seed, std::string& last_refusal,
                  const std::function<bool(const GraphCase&, uint64_t seed)>& compare) {
  const auto draw = draw_for(op);
  int calls = 0;
  for (const DType dtype : dtypes) {
    for (int tries = 0; tries < kDraws && !testing::Test::HasFailure(); ++tries) {
      Sample sample(op, dtype, ++seed);
      NodeRef result{};
      const auto refusal = error_of([&] {
        result = sample.graph.op(op, draw(sample));
        sample.bind(*sample.graph.graph);
      });
      if (refusal) {
        if (dtype == DType::F32) last_refusal = refusal->what();
        continue;
      }
      add_outputs(sample, result);
      if (!compare(sample.graph, seed)) continue;
      ++calls;
      break;
    }
  }
  return calls;
}

std::vector<DType> round_of_dtypes() {
  std::vector<DType> dtypes{DType::F32, DType::F32, DType::F32};
  for (int index = 0; index < static_cast<int>(kDTypes.size()); ++index) dtypes.push_back(static_cast<DType>(index));
  return dtypes;
}

class EveryOp : public testing::TestWithParam<std::string> {};

TEST_P(EveryOp, MatchesTheReference) {
  static const std::unique_ptr<Threads> pool = make_thread_pool(3);
  const std::string& op = GetParam();
  ASSERT_TRUE(draw_for(op)) << "op_signatures.cpp does not say how to call " << op;
  std::vector<const Device*> devices;
  for (const std::string& target : cpu_targets()) devices.push_back(&cpu_device(target));

  const int rounds = is_full_run() ? 12 : 1;
  uint64_t seed = first_seed(op);
  int calls = 0;
  std::string last_refusal;
  for (int round = 0; round < rounds; ++round) {
    calls += compare_calls(op, round_of_dtypes(), seed, last_refusal, [&](const GraphCase& call, uint64_t call_seed) {
      return expect_like_reference(devices, call,
                                   {.threads = call_seed % 2 == 0 ? pool.get() : nullptr, .seed = call_seed});
    });
  }
  EXPECT_TRUE(HasFailure() || calls >= kFewestCalls * rounds) << "only " << calls << " calls ran; " << last_refusal;
}

// Each new kernel takes a good part of a second to compile, so GPUs get one call of one op in so many, which
// WEFT_TEST_GPU_OPS can set. If it is "all", they get whole rounds of the calls above.
std::string gpu_share() {
  const char* const chosen = std::getenv("WEFT_TEST_GPU_OPS");
  return chosen != nullptr ? chosen : is_full_run() ? "4" : "24";
}

std::vector<std::string> ops_for_gpus() {
  const uint64_t step = gpu_share() == "all" ? 1 : std::strtoull(gpu_share().c_str(), nullptr, 10);
  check(step > 0, "got WEFT_TEST_GPU_OPS=", gpu_share(), ", expected all or a positive number");
  std::vector<std::string> ops = op_names();
  std::erase_if(ops, [&](const std::string& op) {
    return first_seed(op) % step != 0 || !draw_for(op) || has_trait(op, ops::Trait::OnlyOnCpu);
  });
  return ops;
}

void make_gpu_calls(const std::string& op, const std::function<bool(const GraphCase&, uint64_t)>& use) {
  const std::vector<DType> dtypes = round_of_dtypes();
  uint64_t seed = first_seed(op);
  std::string last_refusal;
  int calls = 0;
  if (gpu_share() == "all") {
    for (uint64_t round = 0; round < gpu_rounds(1, 1); ++round)
      calls += compare_calls(op, dtypes, seed, last_refusal, use);
  } else {
    calls = compare_calls(op, {dtypes[(seed >> 32) % dtypes.size()]}, seed, last_refusal, use);
    for (size_t i = 0; i < dtypes.size() && calls == 0; ++i)
      calls = compare_calls(op, {dtypes[i]}, seed, last_refusal, use);
  }
  EXPECT_TRUE(testing::Test::HasFailure() || calls > 0) << "no call of " << op << " ran; " << last_refusal;
}

class EveryOpOnGpu : public OpenCl, public testing::WithParamInterface<std::string> {};

TEST_P(EveryOpOnGpu, MatchesTheReference) {
  make_gpu_calls(GetParam(), [](const GraphCase& call, uint64_t seed) {
    const auto refusal = has_float64() ? std::nullopt : error_of([&] { run_from_host(device(), call); });
    if (refusal && std::string_view(refusal->what()).ends_with("has no float64; use float32")) return true;
    return expect_like_reference({&device()}, call, {.seed = seed});
  });
}

INSTANTIATE_TEST_SUITE_P(Ops, EveryOpOnGpu, testing::ValuesIn(ops_for_gpus()),
                         [](const auto& op) { return test_name(op.param); });

TEST_F(Nvrtc, CompilesTheKernelsOfEveryOp) {
  std::set<std::string> sources;
  for (const std::string& op : ops_for_gpus()) {
    make_gpu_calls(op, [&](const GraphCase& call, uint64_t) {
      const std::vector<std::string> needed = cuda_sources(call);
      sources.insert(needed.begin(), needed.end());
      // Whether the call counts, so that the draws that follow are those that a device gets.
      return expect_like_reference({}, call);
    });
  }
  compile_all(std::vector(sources.begin(), sources.end()));
}

TEST(GpuGenerator, TakesEveryOp) {
  for (const std::string& op : op_names()) {
    uint64_t seed = first_seed(op);
    std::string last_refusal;
    if (!draw_for(op)) continue;
    compare_calls(op, round_of_dtypes(), seed, last_refusal, [&](const GraphCase& call, uint64_t) {
      const auto error = error_of([&] { cuda_sources(call); });
      if (error && has_trait(op, ops::Trait::OnlyOnCpu)) return error->kind() == ErrorKind::Unsupported;
      EXPECT_FALSE(error) << error->what() << "\n" << call.listing();
      return true;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, EveryOp, testing::ValuesIn(op_names()),
                         [](const auto& op) { return test_name(op.param); });

TEST(OpSignatures, NameOnlyOpsOfTheTable) {
  const std::vector<std::string> ops = op_names();
  for (const Signature& signature : signatures()) {
    for (const std::string& name : patterns(signature)) {
      EXPECT_TRUE(std::ranges::any_of(ops, [&](const std::string& op) { return matches(name, op); })) << name;
    }
  }
}

}  // namespace
}  // namespace weft::test::op_table_test
