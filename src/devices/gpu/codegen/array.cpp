#include "devices/gpu/codegen/array.h"

#include "core/error.h"

namespace weft::gpu {

ElementForm ElementForm::of_values(DType dtype) {
  if (is_complex(dtype)) fail(ErrorKind::Unsupported, dtype, " tensors can only be stored, viewed and copied");
  const DTypeInfo& row = dtype_info(dtype);
  ElementForm form{std::string(row.gpu_type), std::string(dtype_info(row.compute).gpu_type)};
  const bool is_packed = !row.gpu_packer.empty();
  const char* const value = row.encoding == Encoding::Bool ? "($0 != 0)" : "$0";
  if (dtype != row.compute) {
    form.widen = is_packed ? text("widen_", row.gpu_packer, "($0)") : text("(", form.working_type, ")", value);
  }
  form.narrow = is_packed ? text("narrow_", row.gpu_packer, "((float)$0)") : text("(", row.gpu_type, ")", value);
  return form;
}

ElementForm ElementForm::of_bits(DType dtype) {
  const std::string word = text("u", dtype_info(dtype).bits);
  return {word, word};
}

Array ElementForm::array(Name elements) const {
  const std::string element = elements + "[$0]";
  return {working_type, fill(widen, {element}), fill("$0 = $1;", {element, fill(narrow, {"($1)"})})};
}

}  // namespace weft::gpu
