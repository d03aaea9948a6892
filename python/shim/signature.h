// One call of a table op, split into what decides its graph and what is read at run time.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>

#include "forms.h"
#include "runtime/engine.h"

namespace weft::shim {

// A signature is a list of words: the form, the default dtype, each of the form's targets, each of its arguments, and
// whether a target shares memory with another tensor. A target or an argument is one of these, followed by what it
// names.
enum class Token : uint8_t {
  None,
  Constant,   // its dtype and bits
  String,     // its length and characters
  DType,      // the dtype
  List,       // its length and items
  Target,     // the input that it is the same tensor as
  Complex,    // its two parts
  Conjugate,  // a tensor
  Negation,   // a tensor
  // Each of these is the next input of the graph.
  Tensor,   // its dtype, rank, sizes and strides
  Number,   // its dtype, and a class of values that an op's checks treat alike
  Wrapped,  // the dtype of a number that stands for a tensor
};

// Whether numbers are read at run time, or are constants because the op needs their values to make its plan.
enum class Numbers : uint8_t { AtRunTime, AsConstants };

class Signature {
 public:
  // Raises if the tensors are on several devices, or overlap in a way that PyTorch refuses.
  Signature(const Form& form, std::span<const c10::IValue> arguments, Numbers numbers);

  const Form& form() const { return form_; }
  int device() const { return device_; }
  std::span<const int64_t> words() const { return {words_.data(), words_.size()}; }
  // They are valid as long as this and the arguments live.
  std::vector<RunValue>& inputs() { return inputs_; }
  bool has_uploads() const { return !uploaded_.empty(); }
  // Why the engine cannot take these arguments, or null.
  const char* obstacle() const { return obstacle_; }

 private:
  void put(Token token) { words_.push_back(static_cast<int64_t>(token)); }
  void put(DType dtype) { words_.push_back(static_cast<int64_t>(dtype)); }
  DType dtype_for(c10::ScalarType dtype);
  Scalar scalar_for(const c10::Scalar& scalar);

  void add_argument(const c10::IValue& value, const FormArgument& argument);
  void add_number(const c10::Scalar& given, const FormArgument& argument);
  void add_constant(Scalar value);
  void add_target(const at::Tensor& tensor);
  void add_operand(const at::Tensor& tensor, bool is_index);
  void add_input(const at::Tensor& tensor, Tensor input);
  [[noreturn]] void refuse_device(const at::Tensor& tensor) const;

  const Form& form_;
  Numbers numbers_;
  int device_;
  c10::SmallVector<int64_t, 96> words_;
  std::vector<RunValue> inputs_;
  c10::SmallVector<const at::Tensor*, 4> targets_;  // the first inputs
  std::vector<at::Tensor> uploaded_;
  std::optional<double> last_number_;
  bool shares_memory_ = false;
  const char* obstacle_ = nullptr;
};

}  // namespace weft::shim
