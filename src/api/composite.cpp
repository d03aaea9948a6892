#include "api/composite.h"

#include <algorithm>
#include <unordered_map>

#include "devices/transfer.h"
#include "weft/compile.h"

namespace weft::v1::detail {
namespace {

class LeafFinder final : public Fields {
 public:
  explicit LeafFinder(std::string* signature) : signature_(signature) {}

  Leaves leaves;

 private:
  void enter(std::string_view name, int64_t /*index*/) override { sign('(', name); }
  void leave() override { sign(')'); }
  void on_plain(std::string_view bytes) override { sign('p', bytes); }

  void on_number(Number& number) override {
    leaves.numbers.push_back(&number);
    sign('n');
    sign(static_cast<char>(Internals::scalar(number).dtype()));
  }

  void on_tensor(Tensor& tensor) override {
    leaves.tensors.push_back(&tensor);
    leaves.is_parameter.push_back(!in_state() && tensor.defined() && is_inexact(tensor.dtype()));
    if (signature_ == nullptr || !tensor.defined()) return sign('u');
    const TensorData& data = memory_of(tensor, "compile");
    sign(in_state() ? 's' : 't');
    sign(static_cast<char>(data.base.dtype));
    sign(data.read_only ? 'r' : 'w');
    sign_bytes(reinterpret_cast<uintptr_t>(data.device));
    sign_dims(data.base.sizes());
    sign_dims(data.base.strides());
    for (const View& view : data.views) {
      sign('v', view.op);
      sign_dims(view.sizes);
      if (!view.map) continue;
      sign_dims(view.map->start);
      for (const Dims& step : view.map->steps) sign_dims(step);
    }
  }

  void sign(char tag) {
    if (signature_ != nullptr) signature_->push_back(tag);
  }
  void sign_bytes(uint64_t word) { signature_->append(reinterpret_cast<const char*>(&word), sizeof(word)); }
  void sign(char tag, std::string_view bytes) {
    if (signature_ == nullptr) return;
    sign(tag);
    sign_bytes(bytes.size());
    signature_->append(bytes);
  }
  void sign_dims(const Dims& dims) {
    sign('d', {reinterpret_cast<const char*>(dims.data()), dims.size() * sizeof(int64_t)});
  }

  std::string* signature_;
};

class StructureFinder final : public Fields {
 public:
  std::vector<Structure> open{1};  // from the root to the current field

 private:
  void enter(std::string_view name, int64_t /*index*/) override { open.push_back({std::string(name)}); }

  void leave() override {
    open.end()[-2].fields.push_back(std::move(open.back()));
    open.pop_back();
  }

  void on_tensor(Tensor& tensor) override {
    open.back().is_tensor = true;
    if (tensor.defined()) open.back().type = data_of(tensor, "vjp").type();
  }
};

std::string path_step(std::string_view name, int64_t index) {
  return name.empty() ? text("[", index, "]") : text(".", name);
}

// Flattens and checks in one walk.
class TangentReader final : public Fields {
 public:
  explicit TangentReader(const Structure& outputs) : open_{{&outputs}} {}

  std::vector<Tensor> finish() {
    expect_no_more();
    return std::move(tangents_);
  }

 private:
  struct Level {
    const Structure* expected;  // null if the outputs have no such field
    size_t fields_seen = 0;
    std::string unexpected_step{};
  };

  std::string path() const {
    std::string steps = "output";
    for (size_t i = 1; i < open_.size(); ++i) {
      const Level& level = open_[i];
      steps += level.expected != nullptr ? path_step(level.expected->name, open_[i - 1].fields_seen - 1)
                                         : level.unexpected_step;
    }
    return steps;
  }

  [[noreturn]] void refuse_extra() const {
    fail(ErrorKind::Value, "pullback: got a tangent for ", path(), ", but the function has no such output");
  }

  // Raises if the current level has a field that has not been seen.
  void expect_no_more() const {
    const Level& level = open_.back();
    if (level.fields_seen == level.expected->fields.size()) return;
    const Structure* missing = &level.expected->fields[level.fields_seen];
    std::string steps = path() + path_step(missing->name, level.fields_seen);
    while (!missing->fields.empty()) {
      missing = missing->fields.data();
      steps += path_step(missing->name, 0);
    }
    fail(ErrorKind::Value, "pullback: got no tangent for ", steps,
         missing->type ? text(", expected a ", *missing->type) : "");
  }

  void enter(std::string_view name, int64_t index) override {
    Level& parent = open_.back();
    const size_t position = parent.fields_seen++;
    if (parent.expected != nullptr && position < parent.expected->fields.size() &&
        parent.expected->fields[position].name == name) {
      open_.push_back({&parent.expected->fields[position]});
    } else {
      open_.push_back({nullptr, 0, path_step(name, index)});
    }
  }

  void leave() override {
    if (open_.back().expected == nullptr) refuse_extra();
    expect_no_more();
    open_.pop_back();
  }

  void on_tensor(Tensor& tangent) override {
    const Structure* const expected = open_.back().expected;
    if (expected == nullptr || !expected->is_tensor || (tangent.defined() && !expected->type)) refuse_extra();
    if (!tangent.defined() || !is_inexact(expected->type->dtype)) {
      tangents_.emplace_back();
      return;
    }
    if (tangent.dtype() != expected->type->dtype || tangent.sizes() != expected->type->sizes) {
      fail(ErrorKind::Value, "pullback: got a ", data_of(tangent, "pullback").type(), " as the tangent of ", path(),
           ", expected a ", *expected->type);
    }
    tangents_.push_back(tangent);
  }

  std::vector<Level> open_;
  std::vector<Tensor> tangents_;
};

// From a tensor to its copy on another device.
using Moved = std::unordered_map<std::shared_ptr<Internals::Impl>, Tensor>;

// Tensors whose bytes overlap, within `extent`.
struct Cluster {
  Extent extent;
  std::vector<std::shared_ptr<Internals::Impl>> members;
};

std::vector<Cluster> clusters_of(std::vector<std::shared_ptr<Internals::Impl>> tensors) {
  std::ranges::sort(tensors, {}, [](const std::shared_ptr<Internals::Impl>& impl) {
    return std::tuple(reinterpret_cast<uintptr_t>(impl->data.device), extent_of(impl->data.base).begin, impl.get());
  });
  tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
  std::vector<Cluster> clusters;
  for (const std::shared_ptr<Internals::Impl>& impl : tensors) {
    const Extent extent = extent_of(impl->data.base);
    if (clusters.empty() || clusters.back().members[0]->data.device != impl->data.device ||
        !clusters.back().extent.overlaps(extent)) {
      clusters.push_back({extent, {}});
    }
    clusters.back().extent.end = std::max(clusters.back().extent.end, extent.end);
    clusters.back().members.push_back(impl);
  }
  return clusters;
}

// Moves their memory as one block, so that they overlap there as they did.
void move_together(const Cluster& cluster, const weft::Device& device, Moved& moved) {
  const auto past_begin = [&](const TensorData& data) {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(data.base.data) - cluster.extent.begin);
  };
  const TensorData& first = cluster.members[0]->data;
  const Layout bytes = Layout::contiguous({static_cast<int64_t>(cluster.extent.end - cluster.extent.begin)});
  const auto padding = static_cast<int64_t>(cluster.extent.begin % kAlignment);  // keeps each one aligned
  const Storage storage = device.allocate(padding + bytes.sizes[0]);
  char* const begin = static_cast<char*>(storage.get()) + padding;
  transfer(device, {DType::U8, bytes, begin, storage}, *first.device,
           {DType::U8, bytes, static_cast<char*>(first.base.data) - past_begin(first), first.base.storage},
           current_threads().get());
  const auto writes = std::make_shared<Writes>();
  for (const std::shared_ptr<Internals::Impl>& member : cluster.members) {
    TensorData data = member->data;
    data.base.data = begin + past_begin(data);
    data.base.storage = storage;
    data.device = &device;
    data.writes = writes;
    moved.emplace(member, make_tensor(std::move(data)));
  }
}

}  // namespace

std::vector<Tensor> Leaves::parameters() const {
  std::vector<Tensor> found;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_parameter[i]) found.push_back(*tensors[i]);
  }
  return found;
}

Leaves leaves_of(const Box& composite, std::string* signature) {
  LeafFinder finder(signature);
  composite.walk(finder);
  return std::move(finder.leaves);
}

Box with_tensors(const Box& composite, std::span<const Tensor> tensors) {
  Box copy = composite.copy();
  const Leaves leaves = leaves_of(copy);
  check(leaves.tensors.size() <= tensors.size(), "got a composite whose fields() visited ", leaves.tensors.size(),
        " tensors, expected the ", tensors.size(), " that it visited before");
  for (size_t i = 0; i < leaves.tensors.size(); ++i) Internals::point(*leaves.tensors[i], Internals::impl(tensors[i]));
  return copy;
}

std::vector<Tensor> take_tensors(const Box& composite) {
  std::vector<Tensor> tensors;
  for (Tensor* tensor : leaves_of(composite).tensors) {
    tensors.push_back(*tensor);
    Internals::point(*tensor, nullptr);
  }
  return tensors;
}

Structure structure_of(const Box& composite) {
  StructureFinder finder;
  composite.walk(finder);
  return std::move(finder.open[0]);
}

std::vector<Tensor> tangents_for(const Structure& outputs, const Box& tangents) {
  TangentReader reader(outputs);
  tangents.walk(reader);
  return reader.finish();
}

std::vector<Tensor> parameters(const Box& composite) { return leaves_of(composite).parameters(); }

void move_to(const Box& composite, const Device& device) {
  const Leaves leaves = leaves_of(composite);
  std::vector<std::shared_ptr<Internals::Impl>> elsewhere;
  for (const Tensor* tensor : leaves.tensors) {
    // Inside a trace nothing can be moved, as to() says below.
    if (!tensor->defined() || tensor->device() == device || is_tracing()) continue;
    if (element_count(memory_of(*tensor, "to").sizes()) > 0) elsewhere.push_back(Internals::impl(*tensor));
  }
  Moved moved;
  for (const Cluster& cluster : clusters_of(std::move(elsewhere))) {
    if (cluster.members.size() > 1) move_together(cluster, Internals::engine(device), moved);
  }
  for (Tensor* tensor : leaves.tensors) {
    if (!tensor->defined()) continue;
    auto found = moved.find(Internals::impl(*tensor));
    if (found == moved.end()) found = moved.emplace(Internals::impl(*tensor), tensor->to(device)).first;
    Internals::point(*tensor, Internals::impl(found->second));
  }
}

}  // namespace weft::v1::detail
