#include "core/threads.h"

#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/error.h"
#include "core/platform.h"
#include "support/graph_case.h"

namespace weft::test::threads_test {
namespace {

// Starts a thread for each of the first few helpers only, and counts its parallel regions.
class CountingPool final : public ThreadPool {
 public:
  CountingPool(int count, int helpers) : count_(count), helpers_(helpers) {}

  int count() const override { return count_; }
  int regions() const { return regions_; }

  bool fork(Helper helper, void* team) const override {
    ++regions_;
    for (int index = 1; index <= helpers_; ++index) threads_.emplace_back(helper, team, index);
    return true;
  }
  void join() const override { threads_.clear(); }

 private:
  int count_;
  int helpers_;
  mutable int regions_ = 0;
  mutable std::vector<std::jthread> threads_;
};

void expect_each_part_once(const Threads& threads, Rng& rng) {
  std::vector<int> calls(rng.integer(0, 40));
  threads.run(static_cast<int>(calls.size()), [&](int part) { ++calls[part]; });
  ASSERT_EQ(calls, std::vector(calls.size(), 1));
}

TEST(Threads, RunEachPartOnceAndPassOnErrors) {
  Rng rng(1);
  for (const int count : {1, 3, 12}) {
    const std::unique_ptr<Threads> pool = make_thread_pool(count);
    EXPECT_THROW(pool->run(3, [](int part) { check(part != 2, "part ", part); }), Error);
    expect_each_part_once(*pool, rng);
    pool->as_team([&](const Threads& team) {
      for (int step = 0; step < 500; ++step) {
        expect_each_part_once(team, rng);
        if (rng.chance(0.05)) team.disband();
      }
    });
  }
}

TEST(Threads, NeedNoHelperThatDoesNotCome) {
  Rng rng(2);
  CountingPool(64, 2).as_team([&](const Threads& team) {
    for (int step = 0; step < 200; ++step) expect_each_part_once(team, rng);
  });
}

TEST(Threads, TakeOverThePartsOfOneThatIsHeldUp) {
  constexpr int kParts = 16;
  std::atomic<int> done = 0;
  make_thread_pool(2)->run(kParts, [&](int part) {
    while (part == 0 && done < kParts - 1) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, kParts);
}

TEST(Threads, ServeSeveralCallersAtOnce) {
  const std::unique_ptr<Threads> pool = make_thread_pool(3);
  std::vector<std::jthread> callers;
  callers.reserve(3);
  for (int seed = 0; seed < 3; ++seed) {
    callers.emplace_back([&, seed] {
      Rng rng(seed);
      for (int step = 0; step < 200; ++step) expect_each_part_once(*pool, rng);
    });
  }
}

TEST(Threads, APlanIsOneParallelRegionOrNone) {
  for (const auto& [side, regions] : {std::pair{4, 0}, {300, 1}}) {
    Rng rng(3);
    GraphCase g;
    const NodeRef x = g.input(random_tensor(rng, DType::F32, {side, side}));
    g.graph->add_output({g.op("mm", {g.op("_softmax", {g.op("mm", {x, x}), 0, false}), x})});
    const CountingPool pool(3, 2);
    expect_close(g.run(cpu_device(), {.threads = &pool}), g.run(reference_device()), 1e-4);
    EXPECT_EQ(pool.regions(), regions);
  }
}

TEST(Threads, TheQuotaIsTheLeastOfTheGroupAndItsAncestors) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / text("weft-cgroups-", platform::process_id());
  const auto write = [&](const fs::path& path, const char* contents) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << contents;
  };
  EXPECT_EQ(platform::cpu_quota(root), std::nullopt);
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(platform::cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(platform::cpu_quota(root), 3);
  write("sys/fs/cgroup/pod/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(platform::cpu_quota(root), 1);

  // Version 1, in a container that sees its own group at the top.
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(platform::cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(platform::cpu_quota(root), 4);
  fs::remove_all(root);
}

}  // namespace
}  // namespace weft::test::threads_test
