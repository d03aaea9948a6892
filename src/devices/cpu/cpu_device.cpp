// The CPU device: a schedule, its fused regions, and a task for each region and each other step.
#include <map>
#include <utility>

#include "core/error.h"
#include "devices/cpu/lone_step.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/regions/executor.h"
#include "devices/cpu/regions/legality.h"
#include "devices/devices.h"
#include "passes/block_products.h"
#include "passes/optimisations.h"
#include "passes/quantized.h"
#include "runtime/device.h"

namespace weft::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::string target) : target_(std::move(target)) {}

  std::string name() const override { return "cpu"; }
  std::string description() const override { return text("the CPU engine, with ", target_, " kernels"); }

  bool prefers_routines() const override { return true; }

  Lowering lower(Problem& problem, int threads) const override {
    PassControl& control = problem.control;
    if (control.allows(Optimisation::Quantized)) find_quantized_products(problem);
    if (control.allows(Optimisation::Blocks)) block_products(problem, 32 * cache_sizes().l2);
    const FusionHint hint = [&](const std::vector<Step>& steps, const Buffers& buffers) {
      return buffers_for_regions(steps, buffers, threads);
    };
    Schedule schedule = order_steps(problem, control.allows(Optimisation::Regions) ? hint : nullptr);
    const std::vector<Region> regions = form_regions(schedule, threads, control);
    if (control.dumps()) {
      std::string lines;
      for (const Region& region : regions) lines += text(region, "\n");
      control.dump("regions.txt", text(lines, schedule));
    }
    finish_schedule(problem, schedule);
    settle_regions(schedule, regions);

    Lowering lowering{schedule.buffers};
    StepCompiler compiler(target_, control, lowering);
    auto region = regions.begin();
    LoneStep* last = nullptr;
    for (size_t i = 0; i < schedule.steps.size(); ++i) {
      const Step& step = schedule.steps[i];
      Task task{.donation = step.donation, .constant = step.constant, .origin = step.origin};
      if (region != regions.end() && region->steps.front() == i) {
        task = compile_region(schedule, *region, compiler);
        i = region++->steps.back();
      } else {
        const auto own = std::make_shared<LoneStep>(LoneStep{compiler.compile(step, threads, task)});
        task.bytes_held += sizeof(LoneStep);
        task.run = [own](const Frame& frame) { own->run(frame); };
        if (!step.constant) own->follow(std::exchange(last, own.get()));
      }
      lowering.tasks.push_back(std::move(task));
    }
    return lowering;
  }

 private:
  std::string target_;
};

}  // namespace
}  // namespace weft::cpu

namespace weft {

const Device& cpu_device(std::string_view target) {
  static const auto* const devices = [] {
    auto* all = new std::map<std::string, cpu::CpuDevice, std::less<>>;  // never destroyed: plans point at them
    for (const std::string& name : cpu_targets()) all->emplace(name, name);
    return all;
  }();
  cpu::find_target(target);
  return devices->find(target)->second;
}

const Device& cpu_device() {
  static const Device& best = cpu_device(cpu_targets().empty() ? "any" : cpu_targets().front());
  return best;
}

}  // namespace weft
