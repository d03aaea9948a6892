// The stored form: what survives a file, and what a bad file or a failed write gives.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <cstring>
#include <limits>

#include "serialize/checksum.h"
#include "serialize/dispatch.h"
#include "serialize/model_files.h"

namespace weft::test::serialize_test {
namespace {

namespace fs = std::filesystem;

testing::AssertionResult raises(std::string_view part, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "got '" << error.what() << "', expected '" << part << "' in it";
  }
  return testing::AssertionFailure() << "got no error, expected '" << part << "'";
}

std::string replaced(std::string string, std::string_view from, std::string_view to) {
  return string.replace(string.find(from), from.size(), to);
}

serialize::Model scaling() {
  return model_of([](const GraphCase& g, NodeRef x, NodeRef w) { return g.op("mul.Tensor", {x, w}); });
}

TEST(Stored, ChecksumsAreZlibs) {
  const std::string fox = "The quick brown fox jumps over the lazy dog";
  for (int64_t cut = 0; cut <= std::ssize(fox); ++cut) {
    EXPECT_EQ(serialize::checksum(fox.data() + cut, std::ssize(fox) - cut, serialize::checksum(fox.data(), cut)),
              0x414fa339U);
  }
}

TEST(Stored, ArgumentsComeBackExactly) {
  using Real = std::numeric_limits<double>;
  const serialize::Model model = model_of([](const GraphCase& g, NodeRef x, NodeRef) {
    const std::vector<double> reals{-0.0, 1.0, 0.1, Real::max(), Real::denorm_min(), INFINITY, -INFINITY, NAN};
    const Dims integers{INT64_MIN, INT64_MAX, (int64_t{1} << 53) + 1, 0, 1};
    return g.op("relu", {x, reals, integers, true, false, {}, "a \"word\"\\\n\xc3\xa9", DType::BF16, Dims{}});
  });
  const ScratchFolder folder;
  serialize::save(model, folder.file());
  EXPECT_TRUE(*serialize::load(folder.file()).definition == *model.definition);
}

TEST(Stored, WeightsComeBackExactly) {
  Rng rng(1);
  std::vector<serialize::Weight> weights;
  Graph graph;
  for (int index = 0; index < static_cast<int>(kDTypes.size()) - 1; ++index) {
    for (const Dims& sizes : {Dims{}, Dims{3, 0}, Dims{3, 7}}) {
      const auto dtype = static_cast<DType>(index);
      Tensor tensor = random_tensor(rng, dtype, sizes, LayoutKind::Contiguous);
      tensor.layout = Layout::contiguous(sizes);
      weights.push_back({{text(dtype, sizes), text("tied.", dtype, sizes)}, serialize::Role::Buffer, tensor});
      graph.add_input(InputKind::Tensor);
    }
  }
  graph.add_output({{0}});
  const auto definition = std::make_shared<serialize::Definition>();
  definition->inference = {{{}, graph, {"output"}, {}}};
  const ScratchFolder folder;
  serialize::save({definition, weights}, folder.file());
  const serialize::Model loaded = serialize::load(folder.file());
  ASSERT_EQ(loaded.weights.size(), weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto& [names, role, tensor] = loaded.weights[i];
    EXPECT_TRUE(names == weights[i].names && role == weights[i].role);
    ASSERT_TRUE(tensor.dtype == weights[i].tensor.dtype && tensor.layout == weights[i].tensor.layout);
    EXPECT_EQ(std::memcmp(tensor.data, weights[i].tensor.data, byte_count(tensor.sizes(), tensor.dtype)), 0);
  }
}

TEST(Stored, AFileCutAnywhereIsTruncated) {
  const ScratchFolder folder;
  serialize::save(scaling(), folder.file());
  const std::string bytes = read_bytes(folder.file());
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(raises("truncated", [&] { folder.load(bytes.substr(0, size)); })) << size;
  }
  EXPECT_TRUE(raises("corrupt: it has 17 bytes of weights, expected 16", [&] { folder.load(bytes + "x"); }));
}

TEST(Stored, AnyFlippedBitIsNoticedOrMeansNothing) {
  const ScratchFolder folder;
  const serialize::Model model = scaling();
  serialize::save(model, folder.file());
  const std::string bytes = read_bytes(folder.file());
  const size_t format = bytes.find(R"("format":"pt")");  // for other readers alone
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string damaged = bytes;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << (at % 8)));
    const char* cause = at >= bytes.size() - 16 ? "corrupt: the weight 'w' does not match its checksum" : "cannot load";
    EXPECT_TRUE(raises(cause, [&] { folder.load(damaged); }) || at - format < 13) << at;
  }
}

TEST(Stored, ABadFileIsToldWhy) {
  const ScratchFolder folder;
  serialize::save(scaling(), folder.file());
  const FileParts good(read_bytes(folder.file()));
  const auto with = [&](std::string FileParts::*part, std::string_view from, std::string_view to) {
    FileParts parts = good;
    parts.*part = replaced(parts.*part, from, to);
    return parts.bytes();
  };
  const auto described = [&](std::string_view from, std::string_view to) {
    return with(&FileParts::description, from, to);
  };
  std::string long_list = "[0";
  for (int64_t i = 0; i < serialize::kLongestList; ++i) long_list += ",0";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"not a Weft model", "PK\3\4 and the rest of a checkpoint"},
      {"too new: it has format version 2", with(&FileParts::version, "1", "2")},
      {"too large: its header has", std::string("\0\0\0\0\0\0\0\x80{}", 10)},
      {"description does not match its checksum", replaced(good.bytes(), "mul.Tensor", "div.Tensor")},
      {"expected the place of a float32 tensor", with(&FileParts::table, "F32", "I32")},
      {"begins at 4, expected 0", with(&FileParts::table, "[0,16]", "[4,20]")},
      {"the op 'mul.Future', which this release of Weft lacks", described("mul.Tensor", "mul.Future")},
      {"model.inference[0].nodes[0][2].value is 2, expected an integer from 0 to 1", described(":1}", ":2}")},
      {"9223372036854775808, expected an integer", described(R"({"value":1})", "9223372036854775808")},
      {"is nested more than", described(R"({"value":1})", std::string(100000, '['))},
      {"values", described(R"({"value":1})", std::string(serialize::kMostJsonValues, ','))},
      {"has 1025 items", described(R"({"value":1})", long_list + "]")},
      {"a list inside a list", described(R"({"value":1})", "[[1]]")},
      {"not those that the inputs name", described(R"(["batch"])", "[]")},
      {"overflow", described(R"("sizes":[4])", R"("sizes":[4294967296,4294967296])")},
  };
  folder.load(good.bytes());
  for (const auto& entry : cases) EXPECT_TRUE(raises(entry.first, [&] { folder.load(entry.second); }));
  EXPECT_TRUE(raises("No such file", [&] { serialize::load(folder.path() / "absent"); }));
  EXPECT_TRUE(raises("not a regular file", [&] { serialize::load(folder.path()); }));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(raises("not a regular file", [&] { serialize::load(folder.path() / "pipe"); }));
  EXPECT_TRUE(raises("not a regular file", [&] { serialize::save(scaling(), folder.path() / "pipe"); }));
}

TEST(Stored, WeightsLargerThanMemoryAreRefusedUnread) {
  constexpr int64_t kBytes = int64_t{1} << 43;
  const ScratchFolder folder;
  serialize::save(scaling(), folder.file());
  FileParts parts(read_bytes(folder.file()));
  parts.description = replaced(parts.description, "[4]}]", text("[", kBytes / 4, "]}]"));
  parts.table = replaced(replaced(parts.table, "[4]", text("[", kBytes / 4, "]")), ",16]", text(",", kBytes, "]"));
  EXPECT_TRUE(raises("truncated", [&] { folder.load(parts.bytes()); }));
  std::error_code error;
  fs::resize_file(folder.file(), parts.bytes().size() - 16 + kBytes, error);
  if (error) GTEST_SKIP() << "this file system holds no sparse file of that size";
  EXPECT_TRUE(raises("too large: its weights take", [&] { serialize::load(folder.file()); }));
}

TEST(Stored, AFailedWriteLeavesTheOldFile) {
  const ScratchFolder folder;
  const serialize::Model large = folder.load(version_1_bytes());
  serialize::save(scaling(), folder.file());
  const std::string before = read_bytes(folder.file());

  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit nearly_enough{version_1_bytes().size() - 10, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &nearly_enough), 0);
  const testing::AssertionResult failed = raises("File too large", [&] { serialize::save(large, folder.file()); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(failed);
  EXPECT_EQ(read_bytes(folder.file()), before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  EXPECT_TRUE(raises("No such file", [&] { serialize::save(large, folder.path() / "absent" / "model"); }));
}

TEST(Stored, AWriteKeepsLinksAndPermissions) {
  const ScratchFolder folder;
  const serialize::Model large = folder.load(version_1_bytes());
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  serialize::save(scaling(), folder.file());
  fs::permissions(folder.file(), mode);
  fs::create_symlink(folder.file(), folder.path() / "link");
  serialize::save(large, folder.path() / "link");
  EXPECT_TRUE(fs::is_symlink(folder.path() / "link"));
  EXPECT_EQ(fs::status(folder.file()).permissions(), mode);
  EXPECT_TRUE(*serialize::load(folder.file()).definition == *large.definition);
}

TEST(Stored, AGraphThatAsksTooMuchIsRefusedBeforeItIsPlanned) {
  using Build = std::function<NodeRef(const GraphCase&, NodeRef, NodeRef)>;
  const auto ones = [](const GraphCase& g, const Dims& sizes) { return g.op("ones", {sizes}); };
  const Dims wide{1 << 16, 1 << 16};
  const std::vector<std::pair<std::string, Build>> cases{
      {"elements",
       [&](auto& g, auto, auto) {
         return g.op("sum", {ones(g, {1 << 20, 1 << 20})});
       }},
      {"multiply-adds",
       [&](auto& g, auto, auto) {
         return g.op("mm", {ones(g, wide), ones(g, wide)});
       }},
      {"multiply-adds",
       [&](auto& g, auto, auto) {
         const NodeRef dot = ones(g, {1, 1, 1, 1});
         return g.op("convolution", {dot, dot, {}, Dims{1 << 30}, Dims{0}, Dims{1}, true, Dims{0}, 1});
       }},
      {"gives 1024 axes", [&](auto& g, auto, auto) { return ones(g, Dims(1024, 1)); }},
      {"gives 2000 results",
       [&](auto& g, auto, auto) {
         return g.op("unbind.int", {ones(g, {2000}), 0});
       }},
      {"all of an op's results",
       [&](auto& g, auto x, auto) {
         return g.op("cat", {g.op("unbind.int", {x, 0}), 0});
       }},
      {"expected a tensor", [&](auto& g, auto x, auto) { return g.op("sym_numel", {x}); }},
      {"other views",
       [&](auto& g, auto x, auto) {
         for (int i = 0; i < 1000; ++i) x = g.op("t", {g.op("view", {x, Dims{3, 4}})});
         return x;
       }},
  };
  const Tensor x = tensor_of(DType::F32, {3, 4}, std::vector<double>(12));
  for (const auto& entry : cases) {
    const serialize::Model model = model_of(entry.second);
    serialize::check_model(model);
    EXPECT_TRUE(raises(entry.first, [&] { call(cpu_device(), model, {x}, false, serialize::kMostWork); }));
  }
}

TEST(Stored, InferenceFreezesWeightsUnlessThatMakesThePlanQuadratic) {
  for (const int links : {10, 1000}) {
    const serialize::Model model = model_of([&](const GraphCase& g, NodeRef x, NodeRef w) {
      for (int i = 0; i < links; ++i) x = g.op("mul.Tensor", {x, w = g.op("sin", {w})});
      return x;
    });
    const std::vector<TensorType> inputs{{DType::F32, {3, 4}}};
    EXPECT_EQ(serialize::Dispatch(model).choose(inputs, false).graph->inputs()[1].kind,
              links == 10 ? InputKind::FrozenTensor : InputKind::Tensor);
  }
}

}  // namespace
}  // namespace weft::test::serialize_test
