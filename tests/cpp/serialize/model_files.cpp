#include "serialize/model_files.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "serialize/checksum.h"
#include "serialize/dispatch.h"

namespace weft::test {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "weft-test-XXXXXX";
  check(mkdtemp(name.data()) != nullptr, "cannot make ", name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

serialize::Model ScratchFolder::load(const std::string& bytes) const {
  // Writing over a file makes some file systems flush it.
  std::filesystem::remove(file());
  std::ofstream(file(), std::ios::binary) << bytes;
  return serialize::load(file());
}

std::string read_bytes(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

std::string version_1_bytes() { return read_bytes(WEFT_TEST_DATA "/version_1.safetensors"); }

FileParts::FileParts(const std::string& bytes) {
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  const std::string header = bytes.substr(sizeof length, length);
  data = bytes.substr(sizeof length + length);
  const auto value_of = [&](const std::string& key) {
    std::string value;
    std::istringstream(header.substr(header.find(key) + key.size())) >> std::quoted(value);
    return value;
  };
  version = value_of(R"("weft.version":)");
  description = value_of(R"("weft.model":)");
  // The keys are sorted, and the tests' weights have lower-case names, which follow the metadata.
  const size_t first = header.find('}', header.find(R"("weft.version":)")) + 1;
  table = header.substr(first, header.rfind('}') - first);
}

std::string FileParts::bytes() const {
  std::ostringstream stream;
  stream << R"({"__metadata__":{"weft.crc32":")" << serialize::checksum(description.data(), std::ssize(description))
         << R"(","weft.model":)" << std::quoted(description) << R"(,"weft.version":)" << std::quoted(version) << "}"
         << table << "}";
  const std::string header = stream.str();
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

serialize::Model model_of(const std::function<NodeRef(const GraphCase&, NodeRef, NodeRef)>& build) {
  const GraphCase graph;
  const NodeRef x = graph.graph->add_input(InputKind::Tensor);
  const NodeRef w = graph.graph->add_input(InputKind::Tensor);
  graph.graph->add_output({build(graph, x, w)});
  const auto definition = std::make_shared<serialize::Definition>();
  definition->axes = {"batch"};
  definition->inputs = {{"x", DType::F32, {"batch", 4}}};
  definition->inference = {{{}, *graph.graph, {"output"}, {}}};
  return {definition, {{{"w"}, serialize::Role::Parameter, tensor_of(DType::F32, {4}, {1, 2, 3, 4})}}};
}

std::vector<RunValue> call(const Device& device, const serialize::Model& model, const std::vector<Tensor>& inputs,
                           bool training, int64_t most_work) {
  std::vector<TensorType> types;
  std::vector<RunValue> values;
  for (const Tensor& input : inputs) {
    types.push_back({input.dtype, input.sizes()});
    values.emplace_back(input);
  }
  for (const serialize::Weight& weight : model.weights) values.emplace_back(weight.tensor);
  return run(device, serialize::Dispatch(model, most_work).choose(types, training).graph, std::move(values));
}

}  // namespace weft::test
