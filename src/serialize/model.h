// An exported model, as a file holds it. docs/export.md defines the format.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"
#include "graph/graph.h"

namespace weft::serialize {

inline constexpr int kVersion = 1;

// A later release may raise these limits, but never lower them.
inline constexpr int64_t kMostHeaderBytes = int64_t{32} << 20;
inline constexpr int64_t kMostJsonValues = int64_t{1} << 21;
inline constexpr int64_t kDeepestJson = 12;
inline constexpr int64_t kLongestName = 1024;
inline constexpr int64_t kHighestRank = 16;
inline constexpr int64_t kMostInputs = 1024;
inline constexpr int64_t kMostAxes = 16;
inline constexpr int64_t kMostWeights = int64_t{1} << 14;
inline constexpr int64_t kMostVariants = 16;
inline constexpr int64_t kMostConditions = 256;
inline constexpr int64_t kMostNodes = int64_t{1} << 15;
inline constexpr int64_t kMostItems = 256;
inline constexpr int64_t kLongestList = 1024;

// A fixed size, or the name of an axis that may vary.
using Size = std::variant<int64_t, std::string>;

struct Input {
  std::string name;
  DType dtype;
  std::vector<Size> sizes;

  bool operator==(const Input&) const = default;
};

enum class Role : uint8_t {
  Parameter,
  FixedParameter,  // one that is not trained
  Buffer,
  Constant,  // a tensor that the model's code holds or makes, under a name that the exporter chose
};

struct Weight {
  std::vector<std::string> names;  // several if it is tied
  Role role;
  Tensor tensor;  // contiguous, in the host's memory
};

// Its graph takes the size of each of the model's axes, and gives a bool.
struct Condition {
  std::string text;
  Graph graph;

  bool operator==(const Condition&) const = default;
};

// What the model computes when all the conditions hold. Its graph takes the model's inputs and then its weights. It
// gives the named outputs, and then the new values of the updated weights.
struct Variant {
  std::vector<Condition> conditions;
  Graph graph;
  std::vector<std::string> outputs;
  std::vector<int> updates;

  bool operator==(const Variant&) const = default;
};

// All but the weights. The first variant whose conditions hold is the one to run.
struct Definition {
  std::vector<std::string> axes;
  std::vector<Input> inputs;
  std::vector<Variant> inference;
  std::vector<Variant> training;  // empty if the model cannot be trained

  bool operator==(const Definition&) const = default;
};

struct Model {
  std::shared_ptr<const Definition> definition;
  std::vector<Weight> weights;
};

// Raises unless the model is well formed and within the limits. It reads no tensor's data.
void check_model(const Model& model);

// Errors name the path and the cause.
Model load(const std::filesystem::path& path);
// After an error or a crash, the path holds what it held before or the whole new file.
void save(const Model& model, const std::filesystem::path& path);

}  // namespace weft::serialize
