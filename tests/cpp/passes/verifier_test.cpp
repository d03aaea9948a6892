// Each test breaks a sound program or schedule as a faulty pass might, and expects the verifier to say how.
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "devices/cpu/regions/legality.h"
#include "passes/coverage.h"
#include "passes/verify/footprint.h"
#include "passes/verify/verify.h"
#include "runtime/device.h"
#include "runtime/verify_tasks.h"
#include "support/graph_case.h"
#include "support/scoped_settings.h"

namespace weft::test::verifier_test {
namespace {

template <class Work>
void expect_rejected(const Work& work, const std::string& words) {
  try {
    work();
    ADD_FAILURE() << "nothing was raised, expected '" << words << "'";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

Problem problem_of(const GraphCase& g) {
  BoundGraph bound = decompose(*g.graph, g.bindings());
  Problem problem{std::move(bound.program)};
  for (const RunValue& input : g.inputs) {
    problem.inputs.push_back({std::get<Tensor>(input).dtype, std::get<Tensor>(input).layout});
  }
  for (const auto& output : bound.outputs) problem.outputs.push_back({std::get<ValueId>(output)});
  return problem;
}

struct Scheduled {
  explicit Scheduled(const GraphCase& g) : problem(problem_of(g)), schedule(order_steps(problem)) {
    finish_schedule(problem, schedule);
  }

  void expect_fault(const std::string& words) const {
    expect_rejected([&] { verify_schedule(problem, schedule); }, words);
  }

  Problem problem;
  Schedule schedule;
};

NodeRef floats(GraphCase& g, const Dims& sizes) {
  Rng rng(g.inputs.size());
  return g.input(random_tensor(rng, DType::F32, sizes, LayoutKind::Contiguous));
}

// Steps: the fill, the write of a slice over it, and the convolution.
GraphCase canvas() {
  GraphCase g;
  const NodeRef zeros = g.op("zeros", {Dims{8, 2, 16, 16}, DType::F32});
  const NodeRef drawn = g.op("slice_scatter", {zeros, floats(g, {8, 2, 10, 16}), 2, 0, 10, 1});
  g.graph->add_output({g.conv2d(drawn, floats(g, {2, 2, 1, 1}), {}, 0)});
  return g;
}

GraphCase softmax_of_product() {
  GraphCase g;
  const NodeRef y = g.op("_softmax", {g.op("mm", {floats(g, {64, 8}), floats(g, {8, 64})}), 1, false});
  g.graph->add_output({g.op("mm", {y, floats(g, {64, 2})})});
  return g;
}

TEST(Verifier, CoverAgreesWithCountingEachElement) {
  Rng rng(0);
  int whole = 0;
  for (int round = 0; round < 2000; ++round) {
    const int64_t count = rng.pick<int64_t>({4, 6});
    WriteCover cover(Footprint(0, {count}, {1}));
    Dims times(count);
    for (int64_t written = 0; written < count;) {
      const Layout part{{rng.integer(1, 2), rng.integer(1, 2)}, {rng.integer(-3, 3), rng.integer(-3, 3)}};
      const Footprint write(rng.integer(0, count - 1), part.sizes, part.strides);
      if (!write.lies_within(0, count - 1) || element_count(part.sizes) == count) continue;
      const int64_t offset = write.lowest() - extent(part).begin;
      for (const int64_t at : element_offsets(part)) ++times.at(offset + at);
      written += element_count(part.sizes);
      cover.add(write);
    }
    ASSERT_EQ(cover.is_whole(), times == Dims(count, 1)) << testing::PrintToString(times);
    whole += cover.is_whole() ? 1 : 0;
  }
  EXPECT_GT(whole, 10);
}

TEST(Verifier, RejectsAProgramThatBreaksAPrimitivesContract) {
  const auto expect_fault = [](const Primitive& primitive, size_t inputs, const Dims& sizes, const char* words) {
    Problem problem{.inputs = {{DType::F32, Layout::contiguous({4})}}};
    const ValueId x = problem.program.add(prim::Input{0}, {}, {{DType::F32, {4}}})[0];
    problem.program.add(primitive, std::vector(inputs, x), {{DType::F32, sizes}});
    expect_rejected([&] { verify_program(problem); }, words);
  };
  expect_fault(prim::View{{{2}, {{1}}}}, 1, {3}, "reaches positions 2 to 4");
  expect_fault(prim::Reshape{}, 1, {5}, "changes the number of elements");
  expect_fault(prim::Cast{}, 2, {4}, "has 2 inputs");
  expect_fault(prim::Assemble{{{{0}, {{1}}}, {{3}, {{1}}}}}, 2, {8}, "do not cover it");
}

TEST(Verifier, RejectsAReadOfWhatIsNotAllWritten) {
  Scheduled plan(canvas());
  plan.schedule.steps.erase(plan.schedule.steps.begin());
  plan.expect_fault("before all of it is written");
}

TEST(Verifier, RejectsWritesInTheWrongOrder) {
  Scheduled early(canvas());
  std::swap(early.schedule.steps[0], early.schedule.steps[1]);
  early.expect_fault("over an earlier write");
  Scheduled late(canvas());
  std::swap(late.schedule.steps[1], late.schedule.steps[2]);
  late.expect_fault("after it has been read");
}

TEST(Verifier, RejectsAnAccessOutsideItsBuffer) {
  Scheduled moved(canvas());
  moved.schedule.steps[1].loop.value().body[0].place.offset = 1;
  moved.expect_fault("reaches elements 1 to 2560 of buffer 0");
  Scheduled shrunk(canvas());
  shrunk.schedule.buffers.resize(shrunk.schedule.steps[0].use().writes[0], 64);
  shrunk.expect_fault("which has 0 to 15");
}

TEST(Verifier, RejectsAnOutputThatIsNotWrittenAndAWriteToAnInput) {
  Scheduled plan(canvas());
  plan.schedule.steps.push_back(copy_step(input_operand(plan.problem, 1), input_operand(plan.problem, 1), "copy_"));
  plan.expect_fault("which is only an input");
  plan.schedule.steps.resize(2);
  plan.expect_fault("output 0 is not all written");
}

TEST(Verifier, RejectsARegionThatLeavesOutAWriter) {
  const Scheduled plan(canvas());
  const BufferId drawn = plan.schedule.steps[0].use().writes[0];
  const cpu::Legality legality(plan.schedule);
  legality.verify({{0, 1, 2}, {8}, {drawn}});
  expect_rejected([&] { legality.verify({{1, 2}, {8}, {drawn}}); }, "needed outside");
  expect_rejected([&] { legality.verify({{0, 2}, {8}, {}}); }, "cannot run together");
  expect_rejected([&] { legality.verify({{0, 1, 2}, {8, 4}, {drawn}}); }, "tiles that its kernels cannot take");
}

TEST(Verifier, RejectsADonationOfWhatIsReadLater) {
  Scheduled plan(softmax_of_product());
  std::vector<Step>& steps = plan.schedule.steps;
  const auto donor = std::ranges::find_if(steps, [](const Step& step) { return step.donation.has_value(); });
  ASSERT_NE(donor, steps.end());
  steps.back().call.value().inputs[0].buffer = donor->donation.value().from;
  plan.expect_fault("has taken its memory");
}

TEST(Verifier, RejectsARegionThatCutsAcrossRows) {
  const ScopedCaches caches({4096, 4096, 65536});
  Scheduled plan(softmax_of_product());
  std::vector<cpu::Region> regions = cpu::form_regions(plan.schedule, 1, {});
  ASSERT_EQ(regions.size(), 1);
  cpu::settle_regions(plan.schedule, regions);
  regions[0].tiling.slices *= 2;
  expect_rejected([&] { cpu::settle_regions(plan.schedule, regions); }, "its stages keep to only 64");
}

TEST(Verifier, RejectsATaskThatReadsWhatIsFreed) {
  Problem problem = problem_of(canvas());
  const Lowering lowering = cpu_device().lower(problem, 1);
  std::vector<BufferUse> uses;
  uses.reserve(lowering.tasks.size());
  for (const Task& task : lowering.tasks) uses.push_back(task.use);
  std::vector<Lifetimes> lifetimes = plan_lifetimes(uses, lowering.buffers);
  verify_tasks(lowering, lifetimes);
  lifetimes[1].end.push_back(uses[0].writes[0]);
  expect_rejected([&] { verify_tasks(lowering, lifetimes); }, "after it is freed");
}

// The CPU device, but for one optimisation that loses the fill.
class FaultyDevice final : public Device {
 public:
  std::string name() const override { return "faulty"; }
  std::string description() const override { return name(); }
  Lowering lower(Problem& problem, int threads) const override {
    Lowering lowering = cpu_device().lower(problem, threads);
    if (problem.control.allows(Optimisation::Fuse))
      lowering.tasks.erase(lowering.tasks.begin(), lowering.tasks.begin() + 2);
    return lowering;
  }
};

TEST(Verifier, ARewriteThatFailsIsDroppedOrUnderStrictIsAnError) {
  static const FaultyDevice device;
  const GraphCase g = canvas();
  {
    const ScopedVariable level("WEFT_VERIFY", " Strict ");
    expect_rejected([&] { g.run(device); }, "which no task has written");
  }
  const ScopedVariable level("WEFT_VERIFY", "");
  reset_stats();
  expect_close(g.run(device), g.run(reference_device()), 1e-6);
  EXPECT_EQ(stats().at("rewrites_dropped"), 1);
}

TEST(Disable, IsPartOfThePlansKeyAndIsTakenAsTyped) {
  const GraphCase g = softmax_of_product();
  const size_t fused = g.steps(cpu_device()).size();
  {
    const ScopedVariable without("WEFT_DISABLE", " Fuse , INLINE,");
    EXPECT_GT(g.steps(cpu_device()).size(), fused);
  }
  EXPECT_EQ(g.steps(cpu_device()).size(), fused);
  const ScopedVariable without("WEFT_DISABLE", "fusion");
  expect_rejected([&] { g.run(cpu_device()); }, "WEFT_DISABLE: got 'fusion', expected some of routines, quantized");
}

TEST(Disable, WinogradHasASettingOfItsOwnToo) {
  GraphCase g;
  g.graph->add_output({g.conv2d(floats(g, {2, 32, 16, 16}), floats(g, {32, 32, 3, 3}), {}, 1)});
  const auto uses_winograd = [&](const char* variable, const char* value) {
    const ScopedVariable setting(variable, value);
    return g.steps(cpu_device()).back().find("winograd") != std::string::npos;
  };
  EXPECT_TRUE(uses_winograd("WEFT_WINOGRAD", "1"));
  EXPECT_FALSE(uses_winograd("WEFT_WINOGRAD", " 0"));
  EXPECT_FALSE(uses_winograd("WEFT_DISABLE", "winograd"));
  expect_rejected([&] { uses_winograd("WEFT_WINOGRAD", "off"); }, "WEFT_WINOGRAD: got 'off', expected 0 or 1");
}

TEST(Dump, HoldsTheProgramAfterEachPass) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::path(testing::TempDir()) / text("weft-dump-", getpid());
  PlanCache::shared().clear();
  {
    const ScopedVariable dump("WEFT_DUMP", folder.string());
    canvas().run(cpu_device());
  }
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    std::ifstream file(entry.path());
    files[entry.path().filename().string()] = {std::istreambuf_iterator<char>(file), {}};
  }
  fs::remove_all(folder);
  EXPECT_EQ(files.size(), 10);
  EXPECT_NE(files["0000-graph.txt"].find("slice_scatter"), std::string::npos);
  EXPECT_NE(files["0002-fold.txt"].find("assemble"), std::string::npos);
  EXPECT_NE(files["0005-fuse.txt"].find("step 2: conv"), std::string::npos);

  PlanCache::shared().clear();
  const ScopedVariable dump("WEFT_DUMP", "/dev/null/plans");
  expect_rejected([] { canvas().run(cpu_device()); }, "WEFT_DUMP: cannot write /dev/null/plans/");
}

}  // namespace
}  // namespace weft::test::verifier_test
