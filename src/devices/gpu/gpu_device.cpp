#include "devices/gpu/gpu_device.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/platform.h"
#include "core/random.h"
#include "devices/gpu/codegen/generate.h"
#include "ops/element_ops.h"
#include "ops/rules.h"

namespace weft::gpu {
namespace {

// Tasks are replayed together only while they are small enough for launches to matter. That also bounds the memory
// that is taken early, and lets the device start before the host has gone through a whole plan.
constexpr size_t kFewestTogether = 4;
constexpr size_t kMostTogether = 64;
constexpr int64_t kMostBytesTogether = int64_t{128} << 20;
// As a block of the driver's own would be aligned.
constexpr uintptr_t kLentBlockAlignment = 256;

[[noreturn]] void fail_fault(const FaultRecord& record) {
  const auto fault = static_cast<Fault>(record.code & ((1 << kFaultBits) - 1));
  if (fault == Fault::Element && record.index < 0) fail_zero_divisor();
  if (fault == Fault::Element) fail_rule(record.index - 1);
  fail(ErrorKind::Index, "index ", record.index, " is out of range for ",
       fault == Fault::AxisIndex ? "an axis" : "a plane", " of size ", record.bound);
}

}  // namespace

class GpuDevice::WithTf32 final : public Device {
 public:
  WithTf32(const GpuDevice& gpu, Tf32 tf32) : gpu_(gpu), tf32_(tf32) {}

  std::string name() const override { return gpu_.name(); }
  std::string description() const override { return gpu_.description(); }
  Lowering lower(Problem& problem, int /*threads*/) const override {
    return gpu_.lower_for(problem, gpu_.driver_->info().target, tf32_);
  }
  bool is_host() const override { return false; }
  Storage allocate(int64_t bytes) const override { return gpu_.allocate(bytes); }
  void upload(void* to, const void* from, int64_t bytes) const override { gpu_.upload(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) const override { gpu_.download(to, from, bytes); }
  void synchronize() const override { gpu_.synchronize(); }
  MemoryUse memory_use() const override { return gpu_.memory_use(); }
  void reset_peak_memory() const override { gpu_.reset_peak_memory(); }
  void release_free_memory() const override { gpu_.release_free_memory(); }

 private:
  const GpuDevice& gpu_;
  Tf32 tf32_;
};

struct GpuDevice::Kernels {
  std::vector<Launch> launches;
  std::vector<std::shared_ptr<const Kernel>> compiled;
};

// What one task runs.
struct GpuDevice::Work {
  // Beside a route, these are compiled only if a run needs them.
  mutable Kernels own;
  mutable std::mutex own_mutex;
  std::optional<LibraryRoute> route;
  Kernels after;
  std::string op;
  int64_t origin = 0;

  template <class Predicate>
  bool any_launch(const Predicate& holds) const {
    return std::ranges::any_of(own.launches, holds) || std::ranges::any_of(after.launches, holds);
  }
};

GpuDevice::GpuDevice(std::unique_ptr<Driver> driver, DiskCache disk, Lender lender)
    : driver_(std::move(driver)),
      pool_(*driver_),
      lender_(std::move(lender)),
      kernels_(*driver_, std::move(disk)),
      forks_when_made_(platform::fork_count()),
      shared_fault_(static_cast<FaultRecord*>(driver_->allocate_shared(sizeof(FaultRecord)))),
      fault_record_(shared_fault_ != nullptr ? reinterpret_cast<Block>(shared_fault_)
                                             : driver_->allocate(sizeof(FaultRecord))) {
  clear_fault();
  for (const Tf32 tf32 : {Tf32{true, false}, Tf32{false, true}, Tf32{true, true}}) {
    with_tf32_.push_back(std::make_unique<WithTf32>(*this, tf32));
  }
}

const Device& GpuDevice::with_tf32(Tf32 tf32) const {
  const int choice = (tf32.products ? 1 : 0) + (tf32.convolutions ? 2 : 0);
  if (choice == 0 || driver_->libraries() == nullptr) return *this;
  return *with_tf32_[choice - 1];
}

Lowering GpuDevice::lower(Problem& problem, int /*threads*/) const {
  return lower_for(problem, driver_->info().target, {});
}

// Starts again with smaller groups if a kernel turns out to need them.
Lowering GpuDevice::lower_for(Problem& problem, Target target, Tf32 tf32) const {
  refuse_forked_child();
  Generated generated = generate(problem, target, driver_->libraries(), tf32);
  Works works;
  for (size_t t = 0; t < generated.launches.size(); ++t) {
    Task& task = generated.lowering.tasks[t];
    const auto work = std::make_shared<Work>();
    work->own.launches = std::move(generated.launches[t]);
    std::optional<LibraryRoute>& route = work->route = std::move(generated.routes[t]);
    if (route) work->after.launches = std::move(route->after);
    if (const int64_t most_threads = compile(route ? work->after : work->own); most_threads > 0) {
      target.most_threads = most_threads;
      return lower_for(problem, target, tf32);
    }
    work->op = task.origin;
    if (work->any_launch(&Launch::reports_faults)) work->origin = number_origin(task.origin);
    task.run = [this, work](const Frame& frame) { run(*work, frame); };
    works.push_back(work);
  }
  if (driver_->info().can_record) group_for_replay(problem, works, generated.lowering);
  return std::move(generated.lowering);
}

// Gives 0, or the limit of a kernel that cannot have as many threads as its launch asks for.
int64_t GpuDevice::compile(Kernels& kernels) const {
  for (Launch& launch : std::span(kernels.launches).subspan(kernels.compiled.size())) {
    kernels.compiled.push_back(kernels_.find_or_compile(launch.source));
    std::string().swap(launch.source);
    const int64_t most_threads = driver_->most_threads(*kernels.compiled.back());
    if (most_threads < launch.group_size && launch.group_size > 1) return std::max<int64_t>(most_threads, 1);
  }
  return 0;
}

// A task sees only its frame. So without the seed, the addresses and numbers of its buffers say all that it will queue.
void GpuDevice::group_for_replay(const Problem& problem, const Works& works, Lowering& lowering) const {
  const auto draws = [](const Launch& launch) {
    return std::ranges::any_of(launch.words, [](const Word& w) { return std::holds_alternative<word::RandomKey>(w); });
  };
  for (size_t first = 0, end = 0; first < works.size(); first = std::max(end, first + 1)) {
    std::set<BufferId> tensors;
    std::set<BufferId> numbers;
    int64_t bytes = 0;
    for (end = first; end < std::min(works.size(), first + kMostTogether); ++end) {
      const Task& task = lowering.tasks[end];
      for (const BufferId id : task.use.writes) bytes += tensors.contains(id) ? 0 : lowering.buffers[id].bytes;
      if (task.constant || bytes > kMostBytesTogether || works[end]->any_launch(draws)) break;
      tensors.insert(task.use.writes.begin(), task.use.writes.end());
      for (const BufferId id : task.use.reads) {
        (id < std::ssize(problem.inputs) && problem.inputs[id].is_number ? numbers : tensors).insert(id);
      }
    }
    if (end - first < kFewestTogether) continue;
    lowering.tasks[first].together = end - first;
    lowering.tasks[first].run_together =
        [this, group = Works(works.begin() + first, works.begin() + end),
         tensors = std::vector(tensors.begin(), tensors.end()), numbers,
         replays = std::make_shared<Replays>(*driver_, replay_counts_, end - first)](const Frame& frame) {
          refuse_forked_child();
          std::vector<uint64_t> key;
          key.reserve(tensors.size() + numbers.size());
          for (const BufferId id : tensors) key.push_back(reinterpret_cast<uintptr_t>(frame.buffers[id]));
          for (const BufferId id : numbers) key.push_back(*static_cast<const int64_t*>(frame.buffers[id]));
          const auto record = [&] {
            for (const auto& work : group) check(run_as_planned(*work, frame), "spare buffers are not in the key");
          };
          if (replays->replay(std::move(key), record)) return;
          for (const auto& work : group) {
            try {
              run(*work, frame);
            } catch (const Error& error) {
              fail(error.kind(), work->op, ": ", error.what());
            }
          }
        };
  }
}

void GpuDevice::run(const Work& work, const Frame& frame) const {
  if (!run_as_planned(work, frame)) run_without_library(work, frame);
}

// False, with nothing queued, if the work's library will not take it after all.
bool GpuDevice::run_as_planned(const Work& work, const Frame& frame) const {
  if (work.route) {
    const LibraryRoute& route = *work.route;
    const std::optional<std::vector<uint64_t>> addresses = aligned_addresses(route, frame);
    bool is_taken = false;
    if (addresses) with_retry([&] { is_taken = route.call->run(addresses.value()); });
    if (!is_taken) return false;
  }
  launch(work.route ? work.after : work.own, work.origin, frame);
  return true;
}

void GpuDevice::run_without_library(const Work& work, const Frame& frame) const {
  if (const std::lock_guard lock(work.own_mutex); compile(work.own) > 0) {
    fail(ErrorKind::Unsupported, description(), " cannot give a kernel the threads that it was written for");
  }
  std::vector<void*> buffers(frame.buffers.begin(), frame.buffers.end());
  std::vector<Storage> spare;
  for (const auto& [buffer, bytes] : work.route.value().spare_buffers) {
    buffers[buffer] = spare.emplace_back(allocate(bytes)).get();
  }
  launch(work.own, work.origin, {buffers, frame.threads, frame.seed});
}

std::optional<std::vector<uint64_t>> GpuDevice::aligned_addresses(const LibraryRoute& route, const Frame& frame) const {
  std::vector<uint64_t> addresses(route.operands.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    const auto& [buffer, dtype, access] = route.operands[i];
    if (buffer == kNoBuffer) continue;
    int64_t end = access.offset + 1;
    for (const Axis& axis : access.axes) end += axis_offset(axis, axis_size(axis) - 1);
    const MemoryPool::Location location = locate(frame.buffers[buffer]);
    location.check_bounds(access.offset * size_of(dtype), end * size_of(dtype));
    addresses[i] = location.block + location.offset + access.offset * size_of(dtype);
    if (addresses[i] % promised_alignment(route.operands[i]) != 0) return std::nullopt;
  }
  return addresses;
}

MemoryPool::Location GpuDevice::locate(const void* address) const {
  if (!lender_) return pool_.locate(address);
  const auto whole = reinterpret_cast<uintptr_t>(address);
  return {whole - whole % kLentBlockAlignment, static_cast<int64_t>(whole % kLentBlockAlignment), std::nullopt};
}

// The child has none of the driver's threads, and would wait for them for ever.
void GpuDevice::refuse_forked_child() const {
  if (platform::fork_count() == forks_when_made_) return;
  fail(ErrorKind::Value, description(), " cannot be used in a forked child; start the process with 'spawn'");
}

// A driver may find that it is out of memory only when a block is first used.
template <class Action>
void GpuDevice::with_retry(const Action& action) const {
  refuse_forked_child();
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Memory) throw;
    pool_.release_idle();
    driver_->wait();
    action();
  }
}

void GpuDevice::launch(const Kernels& kernels, int64_t origin, const Frame& frame) const {
  for (size_t i = 0; i < kernels.launches.size(); ++i) launch(kernels.launches[i], *kernels.compiled[i], origin, frame);
}

void GpuDevice::launch(const Launch& launch, const Kernel& kernel, int64_t origin, const Frame& frame) const {
  std::vector<MemoryPool::Location> locations;
  std::vector<Block> blocks;
  locations.reserve(launch.parameters.size());
  blocks.reserve(launch.parameters.size() + 1);
  for (const BufferId buffer : launch.parameters) {
    blocks.push_back(locations.emplace_back(locate(frame.buffers[buffer])).block);
  }
  if (launch.reports_faults) blocks.push_back(fault_record_);

  std::vector<int64_t> arguments = launch.arguments;
  for (size_t i = 0; i < launch.words.size(); ++i) {
    if (const auto* start = std::get_if<word::Start>(&launch.words[i])) {
      locations[start->parameter].check_bounds(start->low, start->high);
      arguments[i] = locations[start->parameter].offset + start->offset;
    } else if (const auto* number = std::get_if<word::Number>(&launch.words[i])) {
      arguments[i] = number->value.evaluate(number->compute, frame.buffers);
    } else if (const auto* key = std::get_if<word::RandomKey>(&launch.words[i])) {
      arguments[i] = static_cast<int64_t>(stream_key(frame.seed, key->stream));
    } else {
      arguments[i] = origin;
    }
  }
  with_retry([&] { driver_->launch(kernel, launch.groups, launch.group_size, blocks, arguments); });
  if (launch.reports_faults) may_have_fault_ = true;
  ++launches_;
}

Storage GpuDevice::allocate(int64_t bytes) const {
  refuse_forked_child();
  return lender_ ? lender_(bytes) : pool_.allocate(bytes);
}

void GpuDevice::upload(void* to, const void* from, int64_t bytes) const {
  if (bytes <= 0) return;
  const MemoryPool::Location location = locate(to);
  location.check_bounds(0, bytes);
  with_retry([&] { driver_->write(location.block, location.offset, from, bytes); });
}

void GpuDevice::download(void* to, const void* from, int64_t bytes) const {
  if (bytes <= 0) return synchronize();
  const MemoryPool::Location location = locate(from);
  location.check_bounds(0, bytes);
  ++waits_;
  with_retry([&] { driver_->read(to, location.block, location.offset, bytes); });
  raise_fault();
}

void GpuDevice::synchronize() const {
  refuse_forked_child();
  ++waits_;
  driver_->wait();
  raise_fault();
}

void GpuDevice::raise_reported_fault() const {
  refuse_forked_child();
  if (has_shared_fault()) synchronize();
}

bool GpuDevice::has_shared_fault() const {
  return shared_fault_ != nullptr && static_cast<volatile int32_t&>(shared_fault_->code) != 0;
}

void GpuDevice::release_free_memory() const {
  if (platform::fork_count() != forks_when_made_) return;
  pool_.release_idle();
  kernels_.release_unused();
}

int64_t GpuDevice::number_origin(const std::string& origin) const {
  const std::lock_guard lock(origins_mutex_);
  const int64_t number = std::ranges::find(origins_, origin) - origins_.begin();
  if (number == std::ssize(origins_)) origins_.push_back(origin);
  return number;
}

void GpuDevice::clear_fault() const {
  const FaultRecord none;
  if (shared_fault_ != nullptr) {
    *shared_fault_ = none;
  } else {
    driver_->write(fault_record_, 0, &none, sizeof none);
  }
}

void GpuDevice::raise_fault() const {
  const std::lock_guard lock(fault_mutex_);
  FaultRecord record;
  if (shared_fault_ != nullptr) {
    if (!has_shared_fault()) return;
    driver_->wait();  // the kernel may be another thread's, and still be writing
    record = *shared_fault_;
  } else if (may_have_fault_.exchange(false)) {
    driver_->read(&record, fault_record_, 0, sizeof record);
  }
  if (record.code == 0) return;
  clear_fault();
  try {
    fail_fault(record);
  } catch (const Error& error) {
    const std::lock_guard origins_lock(origins_mutex_);
    fail(error.kind(), origins_[record.code >> kFaultBits], ": ", error.what());
  }
}

}  // namespace weft::gpu
