// What a GPU device promises beyond right values: few launches and waits, faults, memory, and its caches.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>

#include "devices/gpu/codegen/prelude.h"
#include "devices/offered.h"
#include "devices/transfer.h"
#include "gpu/gpu_case.h"
#include "ops/op_sample.h"
#include "support/comparison.h"

namespace weft::test::gpu_device_test {
namespace {

namespace fs = std::filesystem;

template <class Work>
void expect_error(ErrorKind kind, std::string_view words, const Work& work) {
  const std::optional<Error> error = error_of(work);
  ASSERT_TRUE(error) << "expected " << words;
  EXPECT_EQ(error->kind(), kind) << error->what();
  EXPECT_NE(std::string_view(error->what()).find(words), std::string_view::npos) << error->what();
}

// Ten ops, three of them with numbers that are read at run time.
GraphCase chain(const Dims& sizes) {
  Rng rng(0);
  GraphCase call;
  const NodeRef x = call.input(random_tensor(rng, DType::F32, sizes, LayoutKind::Contiguous));
  NodeRef y = x;
  for (const double number : {0.1, -1.7, 2.3}) {
    y = call.op("mul.Tensor", {y, call.input(Scalar(number), InputKind::Number)});
    y = call.op("tanh", {call.op("add.Tensor", {y, x, 1})});
  }
  call.graph->add_output({call.op("relu", {y})});
  return call;
}

GraphCase lookup(int64_t index) {
  GraphCase call;
  const NodeRef table = call.input(tensor_of(DType::F32, {3}, {5, 6, 7}));
  const NodeRef indices = call.input(tensor_of(DType::I64, {2}, {1, static_cast<double>(index)}));
  call.graph->add_output({call.op("index_select", {table, 0, indices})});
  return call;
}

TEST_F(OpenCl, RunsAChainInOneLaunchAndWithoutWaiting) {
  GraphCase call = chain({30, 41});
  expect_like_reference({&device(), &lesser_device()}, call);
  const gpu::GpuDevice::Counts before = device().counts();
  call.inputs[0] = copy_to(device(), std::get<Tensor>(call.inputs[0]));
  run(device(), call.graph, call.inputs);
  EXPECT_EQ(device().counts().launches, before.launches + 1);
  EXPECT_EQ(device().counts().waits, before.waits);
}

TEST_F(OpenCl, NeedsNoNewKernelForANewSize) {
  const auto run_with = [](int64_t n) {
    expect_like_reference({&device()}, chain({n, 3}));
    Rng rng(0);
    GraphCase call;
    const NodeRef a = call.input(random_tensor(rng, DType::F32, {n, n + 1}, LayoutKind::Contiguous));
    const NodeRef b = call.input(random_tensor(rng, DType::F32, {n + 1, n + 2}, LayoutKind::Contiguous));
    call.graph->add_output({call.op("_softmax", {call.op("mm", {a, b}), 1, false})});
    expect_like_reference({&device()}, call);
    return device().counts().kernels_compiled + device().counts().kernels_loaded;
  };
  const int64_t kernels = run_with(20);
  for (const int64_t n : {21, 64, 131}) EXPECT_EQ(run_with(n), kernels) << n;
}

TEST_F(OpenCl, DrawsTheSameRandomNumbersAsTheCpu) {
  Rng rng(0);
  GraphCase call;
  const NodeRef x = call.input(random_tensor(rng, DType::F32, {9, 50}));
  call.graph->add_output({.value = call.op("rand_like", {x, {}, {}, {}, {}, {}}), .order = Dims{1, 0}});
  const RunOptions options{.seed = 0xfedcba9876543210};
  expect_close(call.run(device(), options), call.run(cpu_device(), options), 0);
}

TEST_F(OpenCl, SaturatesTanhExactly) {
  GraphCase call;
  const NodeRef x = call.input(tensor_of(DType::F32, {3}, {25, -1e6, 1e38}));
  call.graph->add_output({call.op("tanh", {x})});
  EXPECT_EQ(values_of(call.run(device())[0]), (std::vector<double>{1, -1, 1}));
}

TEST_F(OpenCl, GivesLgammaOfInfinitiesAndPolesAsInfinity) {
  GraphCase call;
  const NodeRef x = call.input(tensor_of(DType::F32, {6}, {-INFINITY, INFINITY, -0.0, 0, -3, -1e30}));
  call.graph->add_output({call.op("lgamma", {x})});
  EXPECT_EQ(values_of(call.run(device())[0]), std::vector<double>(6, INFINITY));
}

TEST_F(OpenCl, RaisesABadIndexAtTheNextWaitAndGoesOn) {
  GraphCase bad = lookup(3);
  for (RunValue& input : bad.inputs) input = copy_to(device(), std::get<Tensor>(input));
  run(device(), bad.graph, bad.inputs);
  expect_error(ErrorKind::Index, "index_select: index 3 is out of range for an axis of size 3",
               [] { device().synchronize(); });
  device().synchronize();
  EXPECT_EQ(values_of(lookup(2).run(device())[0]), (std::vector<double>{6, 7}));
  expect_error(ErrorKind::Index, "index -1099511627776 ", [] { lookup(-(int64_t{1} << 40)).run(device()); });
}

TEST_F(OpenCl, RaisesADivisorOfZero) {
  GraphCase call;
  const NodeRef x = call.input(tensor_of(DType::I64, {3}, {4, 0, 2}));
  call.graph->add_output({call.op("floor_divide", {x, x})});
  expect_error(ErrorKind::Value, "floor_divide: ZeroDivisionError", [&] { call.run(device()); });
}

TEST_F(OpenCl, RefusesOnlyRealFloat64WhereThereIsNone) {
  const auto cast_twice = [](DType from, DType through) {
    GraphCase call;
    const NodeRef x = call.input(tensor_of(from, {2}, {1, 2}));
    call.graph->add_output({call.op("_to_copy", {call.op("exp", {call.op("_to_copy", {x, through})}), DType::F32})});
    call.run(device_without_float64());
  };
  expect_error(ErrorKind::Unsupported, "this device has no float64", [&] { cast_twice(DType::F64, DType::F32); });
  expect_error(ErrorKind::Unsupported, "_to_copy: got a float64 tensor", [&] { cast_twice(DType::F32, DType::F64); });

  GraphCase call;
  call.graph->add_output({call.op("linspace", {call.input(Scalar(-0.3), InputKind::Number), 7.0, 50, DType::F32})});
  EXPECT_TRUE(expect_like_reference({&device_without_float64()}, call));
}

TEST_F(OpenCl, PutsSizesInTheTextWhenArgumentsAreScarce) {
  const auto with_bytes = [](int64_t bytes) {
    return &make_device(
        std::make_unique<EditedDriver>([&](gpu::DriverInfo& info) { info.target.argument_bytes = bytes; }));
  };
  EXPECT_TRUE(expect_like_reference({with_bytes(64)}, lookup(0)));
  expect_error(ErrorKind::Unsupported, "bytes of arguments", [&] { lookup(0).run(*with_bytes(32)); });
}

class CrampedDriver final : public EditedDriver {
 public:
  CrampedDriver() : EditedDriver([](gpu::DriverInfo&) {}) {}

  int64_t most_threads(const gpu::Kernel&) const override { return 32; }
  void launch(const gpu::Kernel& kernel, int64_t groups, int64_t group_size, std::span<const gpu::Block> blocks,
              std::span<const int64_t> arguments) override {
    EXPECT_LE(group_size, 32);
    EditedDriver::launch(kernel, groups, group_size, blocks, arguments);
  }
};

TEST_F(OpenCl, TakesSmallerGroupsIfAKernelNeedsThem) {
  EXPECT_TRUE(expect_like_reference({&make_device(std::make_unique<CrampedDriver>())}, chain({100})));
}

TEST_F(OpenCl, RaisesInAForkedChild) {
  device().synchronize();
  const pid_t child = fork();
  if (child == 0) _exit(error_of([] { device().synchronize(); }) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(OpenCl, RefusesMemoryThatIsNotItsOwn) {
  GraphCase call = chain({8});
  expect_error(ErrorKind::Value, "whose memory is not on", [&] { run(device(), call.graph, call.inputs); });
  Tensor short_one = device().empty(DType::F32, Layout::contiguous({7}));
  short_one.layout.sizes = {8};
  call.inputs[0] = short_one;
  expect_error(ErrorKind::Value, "spans bytes 0 to 32", [&] { run(device(), call.graph, call.inputs); });
}

TEST_F(OpenCl, CopiesThroughOffsetsAndStrides) {
  const Tensor whole = copy_to(device(), tensor_of(DType::I16, {6}, {0, 1, 2, 3, 4, 5}));
  const Tensor odd{DType::I16, {{3}, {-2}}, static_cast<int16_t*>(whole.data) + 5};
  transfer(device(), odd, cpu_device(), tensor_of(DType::F32, {3}, {7, 8, 9}));
  EXPECT_EQ(values_of(copy_from(device(), whole)), (std::vector<double>{0, 9, 2, 8, 4, 7}));
}

TEST_F(OpenCl, IsSafeUnderThreads) {
  std::vector<std::thread> threads;
  for (int64_t t = 0; t < 4; ++t) {
    threads.emplace_back([t] {
      for (int64_t n = 2; n < 22; ++n) expect_like_reference({&device()}, chain({n + 20 * t, 5}));
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// Counts blocks, and has none to give beyond `room`.
class TightDriver final : public EditedDriver {
 public:
  TightDriver() : EditedDriver([](gpu::DriverInfo& info) { info.largest_block = info.memory_bytes = 1 << 20; }) {}

  gpu::Block allocate(int64_t bytes) override {
    if (blocks == room) fail(ErrorKind::Memory, "no room");
    ++blocks;
    return EditedDriver::allocate(bytes);
  }

  void release(gpu::Block block) override {
    --blocks;
    EditedDriver::release(block);
  }

  int blocks = 0;
  int room = 2;
};

TEST_F(OpenCl, PoolsMemoryAndFreesItBeforeGivingUp) {
  TightDriver driver;
  gpu::MemoryPool pool(driver);
  const void* const first = pool.allocate(1000).get();
  Storage held = pool.allocate(990);
  EXPECT_EQ(held.get(), first);
  EXPECT_EQ(pool.locate(static_cast<const char*>(first) + 24).offset, 24);

  pool.allocate(50000);
  EXPECT_GT(pool.use().reserved, 50000);
  Storage second = pool.allocate(300);
  EXPECT_EQ(pool.use().reserved, pool.use().in_use);
  expect_error(ErrorKind::Memory, "out of memory", [&] { pool.allocate(1); });
  driver.room = 100;
  expect_error(ErrorKind::Memory, "out of memory", [&] { pool.allocate(1 << 20); });
  expect_error(ErrorKind::Memory, "the largest buffer", [&] { pool.allocate(int64_t{1} << 62); });

  held = second = nullptr;
  pool.release_idle();
  EXPECT_EQ(driver.blocks, 0);
  EXPECT_EQ(pool.use().reserved, 0);
}

struct Folder {
  Folder() { fs::create_directories(path); }
  ~Folder() { fs::remove_all(path); }

  std::vector<fs::path> files() const { return {fs::directory_iterator(path), {}}; }

  fs::path path = fs::path(testing::TempDir()) / text("weft-kernels-", getpid());
};

TEST_F(OpenCl, KeepsKernelsOnDiskForTheSameDriver) {
  const Folder folder;
  const auto compiled_by = [&](const std::string& version) {
    const gpu::GpuDevice& fresh =
        make_device(std::make_unique<EditedDriver>([&](gpu::DriverInfo& info) { info.identity += version; }),
                    {folder.path, 1 << 26});
    expect_like_reference({&fresh}, lookup(0));
    return fresh.counts().kernels_compiled;
  };
  EXPECT_EQ(compiled_by("1"), 1);
  EXPECT_EQ(compiled_by("1"), 0);
  fs::resize_file(folder.files()[0], fs::file_size(folder.files()[0]) - 1);
  EXPECT_EQ(compiled_by("1"), 1);
  EXPECT_EQ(compiled_by("1"), 0);
  EXPECT_EQ(compiled_by("2"), 1);
}

TEST(DiskCache, TakesAnyDamageForAMiss) {
  const Folder folder;
  gpu::DiskCache cache(folder.path, 1 << 20);
  const std::string value("a\0value", 7);
  cache.store("key", value);
  ASSERT_EQ(cache.find("key"), value);
  EXPECT_FALSE(cache.find("other"));
  const fs::path file = folder.files()[0];
  for (uintmax_t i = 0, size = fs::file_size(file); i < size; ++i) {
    std::fstream(file, std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(i)).put('!');
    EXPECT_FALSE(cache.find("key")) << i;
    cache.store("key", value);
    fs::resize_file(file, i);
    EXPECT_FALSE(cache.find("key")) << i;
    cache.store("key", value);
  }
  gpu::DiskCache unwritable(file / "below a file", 1 << 20);
  unwritable.store("key", value);
  EXPECT_FALSE(unwritable.find("key"));
}

TEST(DiskCache, DropsItsLeastRecentlyUsedEntriesAndNothingElse) {
  const Folder folder;
  std::ofstream(folder.path / "notes.kernel") << "mine";
  constexpr int64_t kCapacity = 20000;
  gpu::DiskCache cache(folder.path, kCapacity);
  for (int i = 0; i < 100; ++i) {
    for (const fs::path& file : folder.files())
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    cache.store(text(i), std::string(1000, 'x'));
    ASSERT_TRUE(cache.find("0"));
    uintmax_t bytes = 0;
    for (const fs::path& file : folder.files()) bytes += fs::file_size(file);
    ASSERT_LE(bytes, kCapacity + 4);
  }
  EXPECT_TRUE(cache.find("99"));
  EXPECT_FALSE(cache.find("1"));
  EXPECT_TRUE(fs::exists(folder.path / "notes.kernel"));
}

// Caches share nothing but the folder, as processes would.
TEST(DiskCache, ShowsReadersOnlyWholeValues) {
  const Folder folder;
  const auto race = [&](char letter) {
    gpu::DiskCache cache(folder.path, 1 << 20);
    for (int i = 0; i < 100; ++i) {
      cache.store("key", std::string(20000, letter));
      const std::optional<std::string> found = cache.find("key");
      ASSERT_TRUE(found == std::string(20000, 'a') || found == std::string(20000, 'b'));
    }
  };
  std::thread other(race, 'a');
  race('b');
  other.join();
}

TEST(GpuGenerator, DividesExactlyByMultiplying) {
  Rng rng(0);
  constexpr int64_t kMost = (int64_t{1} << 31) - 1;
  for (int round = 0; round < 20000; ++round) {
    const int64_t divisor = rng.integer(1, kMost >> rng.integer(0, 30));
    const gpu::Divisor magic = gpu::divisor_of(divisor, false);
    for (const int64_t n : {kMost, kMost / divisor * divisor, kMost / divisor * divisor - 1, rng.integer(0, kMost)}) {
      const auto high = static_cast<uint32_t>(static_cast<uint64_t>(n) * static_cast<uint32_t>(magic.factor) >> 32);
      ASSERT_EQ((high + static_cast<uint32_t>(n)) >> magic.shift, n / divisor) << n << " / " << divisor;
    }
  }
}

TEST(DeviceChoice, NamesTheKindsWhenOneIsMisspelt) {
  for (const char* names : {"opencll", "cpu,gpu", "cpu,,opencl"}) {
    expect_error(ErrorKind::Value, "expected cpu, cuda or opencl", [&] { choose_devices(names); });
  }
}

TEST(DeviceChoice, OpensNoGpuUnlessItIsNamed) {
  for (const char* names : {"", " "}) {
    const DeviceChoice choice = choose_devices(names);
    EXPECT_EQ(choice.devices, std::vector{&cpu_device()});
    EXPECT_EQ(choice.missing.back(), "opencl: WEFT_DEVICES does not name it");
  }
}

TEST(DeviceChoice, SaysWhyAKindIsMissing) {
  const DeviceChoice choice = choose_devices(" CPU ,cpu");
  EXPECT_EQ(choice.devices, std::vector{&cpu_device()});
  EXPECT_EQ(choice.missing,
            (std::vector<std::string>{"cuda: WEFT_DEVICES does not name it", "opencl: WEFT_DEVICES does not name it"}));
  const DeviceChoice preferred = choose_devices("cuda,cpu");
  if (preferred.devices.size() > 1) GTEST_SKIP() << "CUDA is not missing here";
  expect_error(ErrorKind::Value, preferred.missing[0], [] { choose_devices("cuda"); });
}

TEST_F(OpenCl, HandsMemoryBackWhenTheCachesAreEmptied) {
  const Device& offered = *choose_devices(kind()).devices.front();
  offered.allocate(1000);
  EXPECT_GT(offered.memory_use().reserved, 0);
  empty_all_caches();
  EXPECT_EQ(offered.memory_use().reserved, 0);
}

TEST_F(OpenCl, IsOfferedInTheOrderAskedFor) {
  EXPECT_EQ(choose_devices(kind()).devices.front()->name(), kind());
  EXPECT_EQ(choose_devices(kind()).devices.back(), &cpu_device());
  EXPECT_EQ(choose_devices("cpu," + kind()).devices.front(), &cpu_device());
  if (EditedDriver([](gpu::DriverInfo&) {}).info().target.is_cpu) {
    EXPECT_EQ(choose_devices("").devices, std::vector{&cpu_device()});
  }
}

}  // namespace
}  // namespace weft::test::gpu_device_test
