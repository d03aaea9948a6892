// Small stored models, and their files as bytes that a test can damage.
#pragma once

#include <functional>
#include <string>

#include "core/error.h"
#include "serialize/model.h"
#include "support/graph_case.h"

namespace weft::test {

// Removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path file() const { return path_ / "model.safetensors"; }
  serialize::Model load(const std::string& bytes) const;

 private:
  std::filesystem::path path_;
};

std::string read_bytes(const std::filesystem::path& path);
std::string version_1_bytes();

// A file in parts. Putting it together gives the header its right length, and the description its right checksum.
struct FileParts {
  explicit FileParts(const std::string& bytes);
  std::string bytes() const;

  std::string version;
  std::string description;
  std::string table;  // the header's entries but for the metadata
  std::string data;
};

// The graph takes the input "x", float32[batch, 4], and the weight "w", float32[4].
serialize::Model model_of(const std::function<NodeRef(const GraphCase& graph, NodeRef x, NodeRef w)>& build);

// Chooses a graph as weft::load's modules do, and runs it.
std::vector<RunValue> call(const Device& device, const serialize::Model& model, const std::vector<Tensor>& inputs,
                           bool training, int64_t most_work);

}  // namespace weft::test
