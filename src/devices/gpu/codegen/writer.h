// Writes one kernel. Sizes, strides and numbers go into its arguments and not into its text, so that other shapes find
// the same text, already compiled.
#pragma once

#include <map>
#include <set>

#include "devices/gpu/codegen/arguments.h"
#include "devices/gpu/codegen/array.h"
#include "devices/gpu/codegen/element_source.h"
#include "devices/gpu/codegen/target.h"

namespace weft::gpu {

// The launches that make up one step.
struct StepCode {
  const Target& target;
  const HostValues& host;
  Buffers& buffers;
  std::vector<Launch> launches;
  Names kernel_names;
  std::vector<BufferId> scratch_buffers;

  // The step's last loop, if it has a reduction and is not yet written: later loops may still join it.
  struct Reduction {
    Loop loop;
    std::optional<Operand> result;
  };
  std::optional<Reduction> last_reduction;

  // Contiguous, and alive for this step only.
  Operand scratch(DType dtype, const Dims& sizes);
};

// Values are held in their compute type, already rounded to their dtype. Indices have the type I.
class Writer {
 public:
  explicit Writer(StepCode& step) : step_(step) {}

  const Target& target() const { return step_.target; }
  const HostValues& host() const { return step_.host; }

  void add(std::string_view pattern, Pieces pieces = {});
  // Declares a constant under a new name.
  std::string let(std::string_view type, std::string_view pattern, Pieces pieces = {});
  // Opens a loop of a fixed count, which a GPU unrolls. The caller closes it.
  void repeat(std::string_view variable, int64_t count);
  // Adds text before the kernel, once.
  void define(const std::string& source);
  // Declares an array that the group shares, or makes it longer.
  void share(const std::string& name, const std::string& type, int64_t element_bytes, int64_t count);

  // Each kernel calls one of these. They give the group's number, or the thread's among all. Spare threads return.
  std::string groups(int64_t count);
  std::string threads(int64_t count);
  // A thread for each position, with neighbours close in this layout.
  Names thread_for_each(const Layout& layout);

  std::string size(int64_t value);
  // Declares size(value) under a name.
  void name(std::string_view variable, int64_t value);
  // These say that an index may get as large as a * b, or as an offset in the operand.
  void reach(int64_t a, int64_t b = 1);
  void reach(const Operand& operand);
  // `index` is not negative.
  std::string quotient(const std::string& index, int64_t divisor);
  // The coordinates of a row-major index. That on an axis of size 1 is "0".
  Names split(const std::string& index, const Dims& sizes);
  // As split(), but it declares them under these names, and an axis of size 1 changes no text.
  void declare_split(std::string index, const std::vector<std::pair<const char*, int64_t>>& axes);
  std::string offset(const Names& at, const Dims& strides);
  std::string offset(const std::string& index, const Axis& axis);

  std::string pointer(const Operand& operand, std::string_view element_type);
  Array array(const Operand& operand);
  Array array(const Operand& operand, const ElementForm& form) {
    return form.array(pointer(operand, form.memory_type));
  }
  // The two ends of a copy, which moves bits whatever they mean.
  std::pair<Array, Array> arrays_to_copy(const Operand& to, const Operand& from);
  // These need one stride to an axis. A store to no buffer is left out.
  std::string load(const Operand& operand, const Names& at);
  void store(const Operand& operand, const Names& at, const std::string& value);

  DType stored(DType dtype) const { return target().stored(dtype); }
  DType compute(DType dtype) const { return compute_type(stored(dtype)); }
  std::string type(DType dtype) const { return std::string(dtype_info(compute(dtype)).gpu_type); }
  std::string value(const HostValue& value);
  std::string random(int64_t stream, const std::string& index);
  std::string convert(const std::string& value, DType from, DType to);
  // An element-wise function of values in the compute type of `dtype`.
  std::string apply(const ElementOp& op, DType dtype, const Names& operands);
  std::string apply(std::string_view op, DType dtype, const Names& operands);
  // A statement.
  std::string report(Fault fault, const std::string& index, const std::string& bound);

  // Adds the launch to the step.
  void finish(std::string kernel_name);

 private:
  struct Shared {
    std::string type;
    int64_t element_bytes = 0;
    int64_t count = 0;
  };

  // Gives the remainder, and leaves the quotient in `index`.
  std::string divide(std::string& index, int64_t divisor);

  StepCode& step_;
  int64_t groups_ = 0;
  Arguments arguments_;
  ElementSource elements_;
  std::map<std::string, Shared> shared_;
  std::set<std::string> definitions_;
  std::string pointers_;
  std::string body_;
  int names_ = 0;
  double largest_index_ = 0;
};

}  // namespace weft::gpu
