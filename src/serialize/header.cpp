// The only file that includes the JSON library, which is slow to compile.
#include "serialize/header.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <span>

#include "core/error.h"
#include "serialize/checksum.h"

namespace weft::serialize {
namespace {

using Json = nlohmann::json;

constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kVersionKey = "weft.version";
constexpr const char* kModelKey = "weft.model";
constexpr const char* kChecksumKey = "weft.crc32";

// In the order of Role.
constexpr std::array<std::string_view, 4> kRoleNames{"parameter", "fixed_parameter", "buffer", "constant"};

Json object_of(const char* key, Json value) {
  Json object = Json::object();
  object[key] = std::move(value);
  return object;
}

template <class Items, class Write>
Json array_of(const Items& items, const Write& write) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(write(item));
  return array;
}

Json write_argument(const GraphArg& arg) {
  if (const auto* ref = arg.get_if<NodeRef>()) return object_of("value", ref->node);
  if (const auto* string = arg.get_if<std::string>()) return *string;
  if (const auto* dtype = arg.get_if<DType>()) return object_of("dtype", to_text(*dtype));
  if (const auto* list = arg.get_if<GraphArg::List>()) return array_of(*list, write_argument);
  const auto* scalar = arg.get_if<Scalar>();
  if (scalar == nullptr) return nullptr;
  if (scalar->dtype() == DType::F64) return object_of("float", to_text(*scalar));
  return scalar->dtype() == DType::Bool ? Json(scalar->bits() != 0) : Json(scalar->bits());
}

Json write_nodes(const Graph& graph) {
  return array_of(std::span(graph.nodes()).subspan(graph.inputs().size()), [](const GraphNode& node) {
    Json items = array_of(node.args, write_argument);
    items.insert(items.begin(), Json(node.op));
    return items;
  });
}

Json write_variant(const Variant& variant) {
  Json json = object_of("nodes", write_nodes(variant.graph));
  json["conditions"] = array_of(variant.conditions, [](const Condition& condition) {
    Json entry = object_of("text", condition.text);
    entry["nodes"] = write_nodes(condition.graph);
    entry["value"] = condition.graph.outputs()[0].value.node;
    return entry;
  });
  auto output = variant.graph.outputs().begin();
  const auto with_next_value = [&](Json entry) {
    entry["value"] = (output++)->value.node;
    return entry;
  };
  json["outputs"] =
      array_of(variant.outputs, [&](const std::string& name) { return with_next_value(object_of("name", name)); });
  json["updates"] = array_of(variant.updates, [&](int weight) { return with_next_value(object_of("weight", weight)); });
  return json;
}

Json write_input(const Input& input) {
  Json json = object_of("name", input.name);
  json["dtype"] = to_text(input.dtype);
  json["sizes"] =
      array_of(input.sizes, [](const Size& size) { return std::visit([](const auto& s) { return Json(s); }, size); });
  return json;
}

Json write_header(const Header& header) {
  const Definition& definition = *header.model.definition;
  Json table = Json::object();
  Json model = object_of("axes", definition.axes);
  model["inputs"] = array_of(definition.inputs, write_input);
  model["inference"] = array_of(definition.inference, write_variant);
  model["training"] = array_of(definition.training, write_variant);
  auto extent = header.extents.begin();
  model["weights"] = array_of(header.model.weights, [&](const Weight& weight) {
    const std::string_view dtype = dtype_info(weight.tensor.dtype).safetensors_name;
    check(!dtype.empty() && weight.names[0] != kMetadataKey, "got the ", weight.tensor.dtype, " weight '",
          weight.names[0], "', which safetensors cannot hold");
    Json& place = table[weight.names[0]] = object_of("dtype", dtype);
    place["shape"] = weight.tensor.sizes();
    place["data_offsets"] = Dims{extent->begin, extent->end};
    Json entry = object_of("names", weight.names);
    entry["role"] = kRoleNames[static_cast<size_t>(weight.role)];
    entry["dtype"] = to_text(weight.tensor.dtype);
    entry["sizes"] = weight.tensor.sizes();
    entry["crc32"] = (extent++)->checksum;
    return entry;
  });

  const std::string described = model.dump();
  Json& metadata = table[kMetadataKey] = object_of("format", "pt");
  metadata[kVersionKey] = text(kVersion);
  metadata[kChecksumKey] = text(checksum(described.data(), std::ssize(described)));
  metadata[kModelKey] = described;
  return table;
}

std::string shortened(std::string_view string) {
  constexpr size_t kShown = 120;
  std::string shown(string.substr(0, kShown));
  std::ranges::replace_if(
      shown, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, '?');
  return string.size() > kShown ? shown + "..." : shown;
}

// The tree takes many times the memory of its text, so its size and depth are bounded before it is built.
Json parse_bounded(std::string_view bytes, std::string_view what) {
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const char letter = bytes[i];
    // The parser would take it for the end, and ignore the rest.
    if (letter == '\0') fail(ErrorKind::Value, "corrupt: ", what, " holds a null byte");
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      i += letter == '\\' ? 1 : 0;
      continue;
    }
    const bool opens = letter == '[' || letter == '{';
    depth += (opens ? 1 : 0) - (letter == ']' || letter == '}' ? 1 : 0);
    values += opens || letter == ',' ? 1 : 0;
    if (depth > kDeepestJson || values > kMostJsonValues) {
      fail(ErrorKind::Memory, "too large: ", what, " is nested more than ", kDeepestJson, " deep or holds more than ",
           kMostJsonValues, " values");
    }
  }
  try {
    return Json::parse(bytes.data(), bytes.data() + bytes.size());
  } catch (const Json::exception& error) {
    fail(ErrorKind::Value, "corrupt: ", what, " is not JSON: ", shortened(error.what()));
  }
}

// A JSON value with checked access, which knows the way to it for the sake of errors.
class Field {
 public:
  Field(const Json& json, std::string_view key, const Field* parent = nullptr, size_t index = 0)
      : json_(&json), parent_(parent), key_(key), index_(index) {}

  const Json& json() const { return *json_; }
  bool has(const char* key) const { return json_->is_object() && json_->contains(key); }

  Field operator[](const char* key) const {
    if (!has(key)) refuse(text("an object with '", shortened(key), "'"));
    return {json_->at(key), key, this};
  }

  template <class Visit>
  void each(const Visit& visit, size_t first = 0) const {
    if (!json_->is_array() || json_->size() < first) refuse(first == 0 ? "a list" : "a list that is not empty");
    for (size_t i = first; i < json_->size(); ++i) visit(Field((*json_)[i], {}, this, i));
  }

  // Refuses a long list before it reads any item.
  template <class Read>
  auto list(int64_t most, const Read& read) const {
    if (json_->is_array() && std::ssize(*json_) > most) {
      fail(ErrorKind::Memory, "too large: ", path(), " has ", json_->size(), " items, expected at most ", most);
    }
    std::vector<decltype(read(*this))> items;
    each([&](const Field& item) { items.push_back(read(item)); });
    return items;
  }

  const std::string& string() const {
    if (!json_->is_string()) refuse("a string");
    return json_->get_ref<const std::string&>();
  }

  int64_t integer(int64_t lowest = 0, int64_t highest = INT64_MAX) const {
    const bool fits = json_->is_number_unsigned() ? json_->get<uint64_t>() <= INT64_MAX : json_->is_number_integer();
    const int64_t value = fits ? json_->get<int64_t>() : 0;
    if (!fits || value < lowest || value > highest) refuse(text("an integer from ", lowest, " to ", highest));
    return value;
  }

  template <class Number>
  Number number_in_string() const {
    const std::string& digits = string();
    Number value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || end != digits.data() + digits.size()) refuse("a number in a string");
    return value;
  }

  DType dtype() const {
    if (const std::optional<DType> named = dtype_named(string())) return *named;
    refuse("a dtype");
  }

  std::vector<std::string> strings(int64_t most) const {
    return list(most, [](const Field& item) { return item.string(); });
  }
  Dims sizes() const {
    return list(kHighestRank, [](const Field& item) { return item.integer(); });
  }
  NodeRef value_in(const Graph& graph) const {
    return {static_cast<int>((*this)["value"].integer(0, std::ssize(graph.nodes()) - 1))};
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail(ErrorKind::Value, "corrupt: ", path(), " is ", shortened(json_->dump()), ", expected ", expected);
  }

 private:
  std::string path() const {
    if (parent_ == nullptr) return std::string(key_);
    return parent_->path() + (key_.empty() ? text("[", index_, "]") : "." + shortened(key_));
  }

  const Json* json_;
  const Field* parent_;
  std::string_view key_;
  size_t index_;
};

GraphArg read_argument(const Field& field, const Graph& graph) {
  const Json& json = field.json();
  if (json.is_null()) return {};
  if (json.is_boolean()) return {Scalar(json.get<bool>())};
  if (json.is_number()) return {Scalar(field.integer(INT64_MIN))};
  if (json.is_string()) return {field.string()};
  if (json.is_array()) return {field.list(kLongestList, [&](const Field& item) { return read_argument(item, graph); })};
  if (field.has("float")) return {Scalar(field["float"].number_in_string<double>())};
  if (field.has("dtype")) return {field["dtype"].dtype()};
  return {field.value_in(graph)};
}

Graph read_nodes(const Field& nodes, size_t inputs, InputKind kind) {
  Graph graph;
  for (size_t i = 0; i < inputs; ++i) graph.add_input(kind);
  nodes.list(kMostNodes, [&](const Field& node) {
    std::vector<GraphArg> args;
    node.each([&](const Field& arg) { args.push_back(read_argument(arg, graph)); }, 1);
    return graph.add_node(Field(node.json()[0], {}, &node).string(), std::move(args));
  });
  return graph;
}

Variant read_variant(const Field& field, const Definition& definition, size_t weights) {
  Variant variant;
  variant.conditions = field["conditions"].list(kMostConditions, [&](const Field& entry) {
    Condition condition{entry["text"].string(), read_nodes(entry["nodes"], definition.axes.size(), InputKind::Size)};
    condition.graph.add_output({entry.value_in(condition.graph)});
    return condition;
  });
  variant.graph = read_nodes(field["nodes"], definition.inputs.size() + weights, InputKind::Tensor);
  variant.outputs = field["outputs"].list(kMostInputs, [&](const Field& entry) {
    variant.graph.add_output({entry.value_in(variant.graph)});
    return entry["name"].string();
  });
  variant.updates = field["updates"].list(kMostWeights, [&](const Field& entry) {
    variant.graph.add_output({entry.value_in(variant.graph)});
    return static_cast<int>(entry["weight"].integer(0, kMostWeights));
  });
  return variant;
}

Input read_input(const Field& field) {
  const auto read_size = [](const Field& size) {
    return size.json().is_string() ? Size(size.string()) : Size(size.integer());
  };
  return {field["name"].string(), field["dtype"].dtype(), field["sizes"].list(kHighestRank, read_size)};
}

Weight read_weight(const Field& field) {
  const auto* role = std::ranges::find(kRoleNames, field["role"].string());
  if (role == kRoleNames.end()) field["role"].refuse("a role");
  return {field["names"].strings(kLongestList),
          static_cast<Role>(role - kRoleNames.begin()),
          {field["dtype"].dtype(), Layout::contiguous(field["sizes"].sizes())}};
}

// The table has no checksum of its own. It must agree with the description, which has.
Extent read_extent(const Field& place, const Tensor& tensor, uint32_t sum) {
  const std::string_view dtype = dtype_info(tensor.dtype).safetensors_name;
  const Dims offsets = place["data_offsets"].sizes();
  if (dtype.empty() || place["dtype"].string() != dtype || place["shape"].sizes() != tensor.sizes() ||
      offsets.size() != 2 || offsets[1] - offsets[0] != byte_count(tensor.sizes(), tensor.dtype)) {
    place.refuse(text("the place of a ", tensor.dtype, " tensor of sizes ", tensor.sizes()));
  }
  return {offsets[0], offsets[1], sum};
}

// The version comes first, since a newer file may differ in all else.
Json read_description(const Field& table) {
  check(table.has(kMetadataKey) && table[kMetadataKey].has(kVersionKey), "not a Weft model: its header has no '",
        kVersionKey, "'. A safetensors file of weights alone has no graph; torch_weft.export writes one that has");
  const Field metadata = table[kMetadataKey];
  const auto version = metadata[kVersionKey].number_in_string<int64_t>();
  if (version > kVersion) {
    fail(ErrorKind::Unsupported, "too new: it has format version ", version, ", and this release of Weft reads up to ",
         kVersion);
  }
  if (version < 1) metadata[kVersionKey].refuse("1 or more");
  const std::string& described = metadata[kModelKey].string();
  check(metadata[kChecksumKey].number_in_string<uint32_t>() == checksum(described.data(), std::ssize(described)),
        "corrupt: the model's description does not match its checksum");
  return parse_bounded(described, "the model's description");
}

}  // namespace

std::string encode_header(const Header& header) {
  try {
    return write_header(header).dump();
  } catch (const Json::type_error& error) {
    fail(ErrorKind::Value, "got a name or a string that is not UTF-8: ", error.what());
  }
}

Header decode_header(std::string_view bytes) {
  const Json table_json = parse_bounded(bytes, "the header");
  const Field table(table_json, "header");
  const Json model_json = read_description(table);
  const Field model(model_json, "model");

  const auto definition = std::make_shared<Definition>();
  Header header{{definition, model["weights"].list(kMostWeights, read_weight)}, {}};
  const std::vector<Weight>& weights = header.model.weights;
  definition->axes = model["axes"].strings(kMostAxes);
  definition->inputs = model["inputs"].list(kMostInputs, read_input);
  const auto variant = [&](const Field& field) { return read_variant(field, *definition, weights.size()); };
  definition->inference = model["inference"].list(kMostVariants, variant);
  definition->training = model["training"].list(kMostVariants, variant);
  check_model(header.model);

  model["weights"].each([&](const Field& entry) {
    const Weight& weight = weights[header.extents.size()];
    const auto sum = static_cast<uint32_t>(entry["crc32"].integer(0, UINT32_MAX));
    header.extents.push_back(read_extent(table[weight.names[0].c_str()], weight.tensor, sum));
  });
  check(table_json.size() == weights.size() + 1, "corrupt: the header lists ", table_json.size() - 1,
        " tensors, expected the model's ", weights.size());
  return header;
}

}  // namespace weft::serialize
