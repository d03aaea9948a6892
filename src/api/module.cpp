#include "weft/module.h"

#include <algorithm>
#include <list>
#include <utility>

#include "api/graph_call.h"
#include "serialize/dispatch.h"
#include "weft/compile.h"

namespace weft::v1 {
namespace {

// What inference folded and packed, for the few sets of weights that a module's copies last ran with.
class PackedWeights {
 public:
  // Null if a weight may change unseen.
  std::shared_ptr<FrozenConstants> for_present(const std::vector<Tensor>& weights,
                                               const serialize::Dispatch& dispatch) {
    const std::scoped_lock lock(mutex_);
    entries_.remove_if([](const Entry& entry) { return std::ranges::any_of(entry.stamps, &Stamp::is_stale); });
    Entry wanted;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!dispatch.is_frozen(i)) continue;
      const auto& tensor = detail::Internals::impl(weights[i]);
      if (tensor->data.writes->may_miss()) return nullptr;
      wanted.stamps.push_back({tensor.get(), tensor, tensor->data.writes->load()});
    }
    const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return std::ranges::equal(entry.stamps, wanted.stamps, [](const Stamp& a, const Stamp& b) {
        return a.identity == b.identity && a.writes == b.writes;
      });
    });
    if (known != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, known);
    } else {
      wanted.constants = make_frozen_constants();
      entries_.push_front(std::move(wanted));
      if (entries_.size() > kMostEntries) entries_.pop_back();
    }
    return entries_.front().constants;
  }

 private:
  static constexpr size_t kMostEntries = 8;

  struct Stamp {
    const void* identity;
    std::weak_ptr<detail::Internals::Impl> tensor;
    uint64_t writes;

    bool is_stale() const {
      const auto alive = tensor.lock();
      return alive == nullptr || alive->data.writes->load() != writes || alive->data.writes->may_miss();
    }
  };
  struct Entry {
    std::vector<Stamp> stamps;
    std::shared_ptr<FrozenConstants> constants;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // the most recently used first
};

std::string quoted_names(const std::vector<std::string>& names) {
  std::string joined;
  for (const std::string& name : names) joined += text(joined.empty() ? "'" : ", '", name, "'");
  return joined;
}

uint64_t next_module_number() {
  static std::atomic<uint64_t> loaded{0};
  return loaded++;
}

}  // namespace

class Module::Shared {
 public:
  Shared(const std::filesystem::path& path, serialize::Model file)
      : name(path.filename().string()), dispatch(file), model(std::move(file)) {}

  // Raises unless the weights are what the graphs were made for, as they may not be after a visit of the fields.
  void check_weights(const std::vector<Tensor>& weights) const {
    for (size_t i = 0; i < weights.size(); ++i) {
      const serialize::Weight& wanted = model.weights[i];
      check(weights[i].defined(), name, ": the weight '", wanted.names[0], "' is undefined, as it is in a gradient");
      const detail::TensorData& given = detail::data_of(weights[i], name);
      if (given.base.dtype != wanted.tensor.dtype || given.sizes() != wanted.tensor.sizes()) {
        fail(ErrorKind::Value, name, ": got ", given.type(), " as the weight '", wanted.names[0], "', expected ",
             TensorType{wanted.tensor.dtype, wanted.tensor.sizes()});
      }
    }
  }

  serialize::Choice choose(std::span<const TensorType> inputs, bool training) const {
    try {
      return dispatch.choose(inputs, training);
    } catch (const Error& error) {
      fail(error.kind(), name, ": ", error.what());
    }
  }

  const std::string name;
  const uint64_t number = next_module_number();
  const serialize::Dispatch dispatch;
  serialize::Model model;  // its tensors hold no data
  PackedWeights packed;
};

Module load(const std::filesystem::path& path, const Device& device) {
  Module module(std::make_shared<Module::Shared>(path, serialize::load(path)));
  for (serialize::Weight& weight : module.shared_->model.weights) {
    weft::Tensor memory = std::exchange(weight.tensor, {weight.tensor.dtype, weight.tensor.layout});
    module.weights_.push_back(detail::adopt(detail::Internals::engine(Device()), std::move(memory)).to(device));
  }
  return module;
}

NamedTensors Module::run(const NamedTensors& inputs, bool training) const {
  const std::string& name = shared_->name;
  const std::vector<std::string> names = input_names();
  for (const auto& given : inputs) {
    if (std::ranges::count(names, given.first) == 0) {
      fail(ErrorKind::Value, name, ": got the input '", given.first, "', expected ", quoted_names(names));
    }
  }
  shared_->check_weights(weights_);
  const bool packs = !training && !detail::is_tracing();
  std::optional<Device> device;
  if (!weights_.empty()) device = weights_[0].device();
  std::vector<TensorType> types;
  std::vector<detail::GraphValue> values;
  for (const serialize::Input& input : shared_->model.definition->inputs) {
    const auto given = inputs.find(input.name);
    if (given == inputs.end() || !given->second.defined()) {
      fail(ErrorKind::Value, name, ": got no input '", input.name, "', expected ", serialize::type_text(input));
    }
    const Tensor& tensor = given->second;
    if (!device) device = tensor.device();
    if (tensor.device() != *device) {
      fail(ErrorKind::Value, name, ": got the input '", input.name, "' on the device ", tensor.device().name(),
           ", expected it on ", device->name());
    }
    types.push_back({tensor.dtype(), tensor.sizes()});
    // A view without strides would be traced, and lose the packed weights.
    values.emplace_back(packs && !tensor.has_strides() ? tensor.clone() : tensor);
  }
  const serialize::Choice choice = shared_->choose(types, training);
  check(choice.stage->item < 0 || !detail::is_tracing(), name,
        ": got a call inside compile() or grad(), expected a plain one, since its sizes depend on its data");

  if (packs) {
    for (const Tensor& weight : weights_) detail::memory_of(weight, name);
  }
  const auto constants = packs ? shared_->packed.for_present(weights_, shared_->dispatch) : nullptr;
  const auto run = [&](const serialize::Choice& stage, std::vector<detail::GraphValue> given) {
    given.insert(given.end(), weights_.begin(), weights_.end());
    return detail::call_graph(name, device.value_or(Device()), stage.graph, given,
                              {.is_random = stage.is_random, .frozen = constants.get()});
  };
  const auto describe = [](const detail::GraphValue& value) {
    const auto* tensor = std::get_if<Tensor>(&value);
    return tensor != nullptr ? InputBinding(TensorType{tensor->dtype(), tensor->sizes()}) : std::get<Scalar>(value);
  };
  const auto item = [](const detail::GraphValue& value) { return Scalar(std::get<Tensor>(value).item<int64_t>()); };
  const std::vector<detail::GraphValue> results =
      shared_->dispatch.run_stages(choice, std::move(values), training, run, describe, item);
  NamedTensors outputs;
  for (const std::string& output : choice.variant->outputs) {
    outputs.emplace(output, std::get<Tensor>(results[outputs.size()]));
  }
  return outputs;
}

Tensor Module::operator()(const Tensor& input, bool training) const {
  const serialize::Definition& definition = *shared_->model.definition;
  if (definition.inputs.size() != 1) {
    fail(ErrorKind::Value, shared_->name, ": got one input, expected run() with ", quoted_names(input_names()));
  }
  for (const serialize::Variant& variant : training ? definition.training : definition.inference) {
    if (variant.outputs.size() != 1) {
      fail(ErrorKind::Value, shared_->name, ": it has the outputs ", quoted_names(variant.outputs),
           ", expected a call of run() for more than one");
    }
  }
  return run({{definition.inputs[0].name, input}}, training).begin()->second;
}

std::vector<std::string> Module::input_names() const {
  std::vector<std::string> names;
  for (const serialize::Input& input : shared_->model.definition->inputs) names.push_back(input.name);
  return names;
}

NamedTensors Module::weights() const {
  NamedTensors named;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const serialize::Weight& weight = shared_->model.weights[i];
    if (weight.role == serialize::Role::Constant) continue;
    for (const std::string& name : weight.names) named.emplace(name, weights_[i]);
  }
  return named;
}

void Module::save(const std::filesystem::path& path) const {
  check(!detail::is_tracing(), shared_->name, ": cannot be saved while a function is traced");
  shared_->check_weights(weights_);
  serialize::Model model = shared_->model;
  for (size_t i = 0; i < weights_.size(); ++i) {
    weft::Tensor& wanted = model.weights[i].tensor;
    const Tensor on_host = weights_[i].to(Device());
    const bool is_row_major = on_host.has_strides() && on_host.strides() == wanted.strides();
    const Tensor row_major = is_row_major ? on_host : on_host.clone();
    const weft::Tensor& memory = detail::memory_of(row_major, shared_->name).base;
    wanted.data = memory.data;
    wanted.storage = memory.storage;
  }
  serialize::save(model, path);
}

void Module::fields(Fields& visit) {
  // A compiled function that takes a module must tell apart two whose weights have the same names and sizes.
  uint64_t number = shared_->number;
  visit("graphs", number);
  for (size_t i = 0; i < weights_.size(); ++i) {
    const serialize::Weight& weight = shared_->model.weights[i];
    if (weight.role == serialize::Role::Parameter) {
      visit(weight.names[0], weights_[i]);
    } else {
      visit.state(weight.names[0], weights_[i]);
    }
  }
}

}  // namespace weft::v1
