#include "ops.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/gradients/rematerialisation.h"
#include "ops/op.h"

namespace weft::python {

void bind_ops(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace ops;
  nb::enum_<Trait>(module, "Trait")
      .value("TAKES_COMPLEX", Trait::TakesComplex)
      .value("RANDOM", Trait::Random)
      .value("SIZED_BY_DATA", Trait::SizedByData)
      .value("READS_ONLY_TYPE", Trait::ReadsOnlyType)
      .value("UNINITIALISED", Trait::Uninitialised)
      .value("REVERSIBLE_VIEW", Trait::ReversibleView)
      .value("ASSEMBLES", Trait::Assembles)
      .value("WRITES_BY_INDEX", Trait::WritesByIndex)
      .value("MULTILINEAR", Trait::Multilinear)
      .value("RANKS", Trait::Ranks)
      .value("GIVES_STATISTICS", Trait::GivesStatistics)
      .value("RUN_TIME_OPERAND", Trait::RunTimeOperand)
      .value("LEFT_TO_PYTORCH", Trait::LeftToPyTorch)
      .value("MISTRACED_STRIDES", Trait::MistracedStrides);
  nb::enum_<Cost>(module, "Cost")
      .value("FEW_TERMS", Cost::FewTerms)
      .value("SUMMING", Cost::Summing)
      .value("MULTIPLYING", Cost::Multiplying);
  nb::class_<Op>(module, "Op")
      .def_ro("name", &Op::name)
      .def_ro("arguments", &Op::arguments)
      .def_prop_ro("cost", [](const Op& op) { return op.traits.cost; })
      .def_prop_ro("is_row_major", [](const Op& op) { return op.traits.strides == StrideRule::Contiguous; })
      .def(
          "related", [](const Op& op, const std::string& attribute) { return op.related(attribute); },
          nb::rv_policy::reference)
      .def("has_attribute", [](const Op& op, const std::string& name) { return op.attributes.contains(name); })
      .def("has", [](const Op& op, Trait trait) { return op.traits.has(trait); });
  const auto all = [] {
    std::vector<const Op*> found;
    for (const auto& [name, op] : definitions()) found.push_back(&op);
    return found;
  };
  module.def("definitions", all, nb::rv_policy::reference);
  module.def("has_op", [](const std::string& op) { return has_op(op); });
  module.def("op_names", op_names);

  nb::enum_<Holder>(module, "Holder")
      .value("NOBODY", Holder::Nobody)
      .value("INPUT", Holder::Input)
      .value("OUTPUT", Holder::Output);
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<std::vector<int>, std::optional<int>, int64_t, int64_t, Holder, bool>(), nb::arg("reads"),
           nb::arg("cost").none(), nb::arg("elements"), nb::arg("bytes"), nb::arg("holder"), nb::arg("is_never_saved"));
  module.def("choose_saved", choose_saved);
}

}  // namespace weft::python
