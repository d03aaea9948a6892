#include "passes/random_program.h"

#include <algorithm>
#include <cmath>

#include "autodiff/gradients.h"
#include "core/error.h"
#include "support/comparison.h"

namespace weft::test {
namespace {

constexpr int kChainsInProgram = 2;
constexpr size_t kMostDisturbedRuns = 24;
constexpr double kNoiseMargin = 6;

struct Distance {
  double largest = 0;
  double typical = 0;  // the root mean square
};

Distance distance_between(const std::vector<double>& a, const std::vector<double>& b) {
  Distance distance;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    const double apart = std::isfinite(a[i] - b[i]) ? std::abs(a[i] - b[i]) : HUGE_VAL;
    distance = {std::max(distance.largest, apart), distance.typical + apart * apart};
  }
  return {distance.largest, std::sqrt(distance.typical / static_cast<double>(std::max<size_t>(a.size(), 1)))};
}

// In units of the last place. Short floats are summed in float32, and rounded once.
double usual_error(double epsilon) { return epsilon * (epsilon > 1e-4 ? 1 : 16); }

// A result below `least_size` has come from cancellation, and is no more accurate than its terms.
Distance fixed_bound(std::vector<double> wanted, double epsilon, double least_size) {
  for (double& value : wanted) value = std::isfinite(value) ? value : 0;
  const Distance size = distance_between(wanted, std::vector<double>(wanted.size()));
  const double share = usual_error(epsilon) * (epsilon > 1e-4 ? 2 : 16);
  return {share * std::max(size.largest, least_size), share * std::max(size.typical, least_size)};
}

ProgramValue add_layers(ProgramBuilder& builder, ProgramFamily family, std::vector<ProgramValue>& ends) {
  Rng& rng = builder.rng;
  const DType dtype = rng.chance(0.8) ? DType::F32 : rng.pick({DType::F64, DType::F16, DType::BF16});
  ProgramValue x = builder.input(dtype, first_sizes(rng, family));
  builder.values.push_back(x);
  int64_t layers = rng.integer(1, family == ProgramFamily::Blocks || family == ProgramFamily::Residual ? 3 : 6);
  for (int tries = 0; layers > 0 && tries < 50; ++tries) {
    const bool branches = rng.chance(0.15);
    const ProgramValue from = branches ? builder.values[rng.integer(0, std::ssize(builder.values) - 1)] : x;
    try {
      const ProgramValue made = add_random_layer(builder, from, family);
      if (branches || rng.chance(0.05)) ends.push_back(x);
      builder.values.push_back(x = made);
      --layers;
    } catch (const Error&) {
      continue;
    }
  }
  return x;
}

}  // namespace

RandomProgram::RandomProgram(uint64_t seed)
    : seed_(seed), mode_(Rng(~seed).pick({Mode::Inference, Mode::Frozen, Mode::Joint, Mode::Joint, Mode::Split})) {
  ProgramBuilder builder(seed, mode_ == Mode::Frozen);
  std::vector<ProgramValue> ends;
  using enum ProgramFamily;
  const ProgramFamily family =
      builder.rng.pick({Images, Images, Blocks, Blocks, Blocks, Residual, Sequences, Sequences, Views});
  // Winograd keeps its transformed weights whole only in a cache of a real size.
  const int64_t l2 =
      family == Residual ? builder.rng.pick({8, 32, 256, 512, 1024}) : builder.rng.pick({2, 2, 4, 4, 8, 16, 32, 512});
  caches_ = {builder.rng.pick<int64_t>({4, 16, 32, 48}) << 10, l2 << 10, l2 << 14};
  const ProgramValue last = add_layers(builder, family, ends);
  ends.push_back(last);
  epsilon_ = builder.epsilon;
  for (const ProgramValue& end : ends) {
    GraphOutput output{end.node};
    if (builder.rng.chance(0.5)) output.order = builder.rng.permutation(end.rank());
    builder.graph.add_output(output);
  }
  // Consecutive seeds go through the whole table.
  for (size_t i = 0; i < kChainsInProgram && epsilon_ >= 0x1p-23; ++i) {
    const std::string_view chain = all_chains()[(seed * kChainsInProgram + i) % all_chains().size()];
    builder.graph.add_output({add_chain(builder, chain, std::nullopt).node});
  }
  if (mode_ == Mode::Joint || mode_ == Mode::Split) add_gradients(builder, ends);
  if (mode_ != Mode::Split && builder.rng.chance(0.3)) add_overwrites(builder);
  case_ = {std::make_shared<Graph>(builder.graph.graph()), builder.inputs};
  roles_ = builder.roles;
}

void RandomProgram::add_gradients(ProgramBuilder& builder, const std::vector<ProgramValue>& ends) {
  first_gradient_ = mode_ == Mode::Joint ? builder.graph.graph().outputs().size() : 0;
  for (const ProgramValue& value : builder.values)
    largest_count_ = std::max(largest_count_, static_cast<double>(value.count()));
  std::vector<NodeRef> targets;
  for (int i = 0; i < std::ssize(builder.roles); ++i) {
    if (!is_continuous(builder.roles[i]) || builder.rng.chance(0.15)) continue;
    split_.targets.push_back(i);
    targets.push_back({builder.graph.graph().inputs()[i].node});
  }
  std::vector<Seed> seeds;
  for (int i = 0; i < std::ssize(ends); ++i) {
    split_.outputs.push_back(i);
    split_.tangents.push_back(random_tensor(builder.rng, ends[i].dtype, ends[i].sizes));
    if (mode_ == Mode::Joint) seeds.push_back({ends[i].node, builder.input(split_.tangents[i], InputRole::Data).node});
  }
  if (mode_ != Mode::Joint) return;
  for (const std::optional<NodeRef>& gradient : append_gradients(builder.graph, seeds, targets)) {
    if (gradient) builder.graph.add_output({*gradient});
  }
}

// As an in-place op does, or with a new input as `out=` does.
void RandomProgram::add_overwrites(ProgramBuilder& builder) {
  Rng& rng = builder.rng;
  std::vector<int> taken;
  for (int64_t count = rng.integer(1, 2); count > 0; --count) {
    const ProgramValue value = builder.values[rng.integer(0, std::ssize(builder.values) - 1)];
    int target = static_cast<int>(builder.inputs.size());
    for (int i = 0; i < std::ssize(builder.inputs); ++i) {
      const auto* tensor = std::get_if<Tensor>(&builder.inputs[i]);
      if (builder.roles[i] == InputRole::Data && tensor->dtype == value.dtype && tensor->sizes() == value.sizes &&
          !may_overlap_itself(tensor->layout) && std::ranges::count(taken, i) == 0 && rng.chance(0.7)) {
        target = i;
      }
    }
    if (target == std::ssize(builder.inputs))
      builder.input(blank_tensor(rng, value.dtype, value.sizes), InputRole::Fixed);
    builder.graph.add_output({.value = value.node, .overwrites_input = target, .writes_directly = rng.chance(0.8)});
    taken.push_back(target);
  }
}

std::vector<Tensor> RandomProgram::run(const Device& device, const Threads* threads) const {
  return run_on(case_.inputs, device, threads);
}

std::vector<Tensor> RandomProgram::run_on(const std::vector<RunValue>& inputs, const Device& device,
                                          const Threads* threads) const {
  const RunOptions options{.threads = threads, .seed = seed_};
  GraphCase call{case_.graph, inputs};
  if (mode_ == Mode::Split) {
    GradientCase gradients = split_;
    gradients.forward = call;
    return gradients.backward(gradients.split(), device, seed_).run(device, options);
  }
  const std::vector<GraphOutput>& outputs = call.graph->outputs();
  for (const GraphOutput& output : outputs) {
    if (!output.overwrites_input) continue;
    auto& target = std::get<Tensor>(call.inputs[*output.overwrites_input]);
    target = copy_to(reference_device(), target);
  }
  std::vector<Tensor> results = call.run(device, options);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].overwrites_input) continue;
    results[i] = std::get<Tensor>(call.inputs[*outputs[i].overwrites_input]);
    EXPECT_TRUE(gaps_are_untouched(results[i])) << "output " << i;
  }
  return results;
}

std::vector<RunValue> RandomProgram::disturbed_inputs(Rng& rng) const {
  std::vector<RunValue> inputs = case_.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_continuous(roles_[i])) continue;
    auto& tensor = std::get<Tensor>(inputs[i]);
    std::vector<double> values = values_of(tensor);
    for (double& value : values) value *= 1 + rng.real(-1, 1) * usual_error(epsilon_);
    tensor = blank_like(tensor);
    set_values(tensor, values);
  }
  return inputs;
}

testing::AssertionResult RandomProgram::agrees(const std::vector<Tensor>& results) {
  if (references_.empty()) references_.push_back(run(reference_device(), nullptr));
  if (results.size() != references_[0].size()) return testing::AssertionFailure() << results.size() << " results";
  for (size_t t = 0; t < results.size(); ++t) {
    const Tensor wanted = references_[0][t];
    if (results[t].dtype != wanted.dtype || results[t].sizes() != wanted.sizes()) {
      return testing::AssertionFailure() << "result " << t << " is " << describe(results[t]);
    }
    const std::vector<double> exact = values_of(wanted);
    const Distance error = distance_between(values_of(results[t]), exact);
    // Values start near 1. A weight's gradient sums over the batch, to exactly zero for a bias before a norm.
    const double terms = t >= first_gradient_ ? largest_count_ / static_cast<double>(exact.size()) : 1;
    Distance allowed = fixed_bound(exact, epsilon_, std::max(1.0, std::sqrt(terms) / 4));
    for (size_t trial = 1; error.largest > allowed.largest || error.typical > allowed.typical; ++trial) {
      if (trial > kMostDisturbedRuns) {
        return testing::AssertionFailure()
               << "result " << t << ", " << describe(results[t]) << ", is off by " << error.largest << " (rms "
               << error.typical << "), allowed " << allowed.largest << " (rms " << allowed.typical << ")";
      }
      if (trial == references_.size()) {
        Rng rng(seed_ * kMostDisturbedRuns + trial);
        references_.push_back(run_on(disturbed_inputs(rng), reference_device(), nullptr));
      }
      const Distance noise = distance_between(values_of(references_[trial][t]), exact);
      allowed = {std::max(allowed.largest, kNoiseMargin * noise.largest),
                 std::max(allowed.typical, kNoiseMargin * noise.typical)};
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace weft::test
