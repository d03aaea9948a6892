#include "serialize.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "serialize/model.h"
#include "tensors.h"

namespace weft::python {
namespace {

using Names = std::vector<std::string>;

std::vector<serialize::Variant> to_variants(const nb::list& variants) {
  std::vector<serialize::Variant> result;
  for (const nb::handle parts : variants) {
    result.push_back({{}, nb::cast<Graph>(parts[1]), nb::cast<Names>(parts[2]), nb::cast<std::vector<int>>(parts[3])});
    for (const nb::handle condition : nb::cast<nb::list>(parts[0])) {
      result.back().conditions.push_back({nb::cast<std::string>(condition[0]), nb::cast<Graph>(condition[1])});
    }
  }
  return result;
}

serialize::Input to_input(nb::handle parts) {
  serialize::Input input{nb::cast<std::string>(parts[0]), nb::cast<DType>(parts[1]), {}};
  for (const nb::handle size : nb::cast<nb::list>(parts[2])) {
    input.sizes.push_back(nb::isinstance<nb::str>(size) ? serialize::Size(nb::cast<std::string>(size))
                                                        : serialize::Size(nb::cast<int64_t>(size)));
  }
  return input;
}

void save_model(const nb::bytes& path, Names axes, const nb::list& inputs, const nb::list& weights,
                const nb::list& inference, const nb::list& training) {
  serialize::Definition definition{std::move(axes), {}, to_variants(inference), to_variants(training)};
  for (const nb::handle input : inputs) definition.inputs.push_back(to_input(input));
  serialize::Model model{std::make_shared<serialize::Definition>(std::move(definition)), {}};
  for (const nb::handle parts : weights) {
    Tensor tensor = borrow_tensor(parts[2]);
    tensor.layout = Layout::contiguous(tensor.sizes());  // PyTorch leaves any stride on an axis of one element
    model.weights.push_back({nb::cast<Names>(parts[0]), nb::cast<serialize::Role>(parts[1]), std::move(tensor)});
  }
  const std::filesystem::path file(path.c_str());
  const nb::gil_scoped_release unlocked;
  serialize::save(model, file);
}

}  // namespace

void bind_serialize(nb::module_& module) {
  nb::enum_<serialize::Role>(module, "Role")
      .value("PARAMETER", serialize::Role::Parameter)
      .value("FIXED_PARAMETER", serialize::Role::FixedParameter)
      .value("BUFFER", serialize::Role::Buffer)
      .value("CONSTANT", serialize::Role::Constant);
  module.def("save_model", save_model);
}

}  // namespace weft::python
