// An exported file, run on PyTorch's tensors.
#include "stored_model.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "devices/devices.h"
#include "openmp.h"
#include "runtime/engine.h"
#include "serialize/dispatch.h"
#include "tensors.h"

namespace weft::python {
namespace {

class StoredModel {
 public:
  explicit StoredModel(const nb::bytes& path) : model_(serialize::load(path.c_str())), dispatch_(model_) {}

  std::vector<std::string> input_names() const {
    std::vector<std::string> names;
    for (const serialize::Input& input : model_.definition->inputs) names.push_back(input.name);
    return names;
  }

  // The weights that inference writes to.
  nb::list state() const {
    nb::list tensors;
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      if (!dispatch_.is_frozen(i)) tensors.append(to_python(model_.weights[i].tensor, {}));
    }
    return tensors;
  }

  nb::dict run(const std::vector<nb::object>& given, const nb::callable& draw_seed) const {
    std::vector<RunValue> inputs;
    std::vector<TensorType> types;
    for (const nb::object& object : given) {
      const Tensor tensor = borrow_tensor(object);
      types.push_back({tensor.dtype, tensor.sizes()});
      inputs.emplace_back(tensor);
    }
    const serialize::Choice choice = dispatch_.choose(types, false);
    const std::shared_ptr<const Threads> threads = pytorch_threads(nb::cast<int>(Torch::get().get_num_threads()));
    const auto run = [&](const serialize::Choice& stage, std::vector<RunValue> values) {
      for (const serialize::Weight& weight : model_.weights) values.emplace_back(weight.tensor);
      const RunOptions options{threads.get(), stage.is_random ? nb::cast<uint64_t>(draw_seed()) : 0, constants_.get()};
      const nb::gil_scoped_release no_gil;
      return weft::run(cpu_device(), stage.graph, std::move(values), options);
    };
    const auto describe = [](const RunValue& value) {
      const auto* tensor = std::get_if<Tensor>(&value);
      return tensor != nullptr ? InputBinding(TensorType{tensor->dtype, tensor->sizes()}) : std::get<Scalar>(value);
    };
    const auto item = [](const RunValue& value) { return Scalar::load(std::get<Tensor>(value).data, DType::I64); };
    const std::vector<RunValue> results = dispatch_.run_stages(choice, std::move(inputs), false, run, describe, item);
    nb::dict outputs;
    for (const std::string& name : choice.variant->outputs)
      outputs[nb::cast(name)] = to_python(std::get<Tensor>(results[outputs.size()]), {});
    return outputs;
  }

 private:
  serialize::Model model_;
  serialize::Dispatch dispatch_;
  std::shared_ptr<FrozenConstants> constants_ = make_frozen_constants();
};

}  // namespace

void bind_stored_model(nb::module_& module) {
  nb::class_<StoredModel>(module, "StoredModel")
      .def(nb::init<const nb::bytes&>())
      .def("input_names", &StoredModel::input_names)
      .def("state", &StoredModel::state)
      .def("run", &StoredModel::run);
}

}  // namespace weft::python
