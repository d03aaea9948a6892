// How an ATen op is one of the table's functional ops: itself, or its in-place, `out=` or generator form.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "ops/op.h"
#include "result_strides.h"

namespace weft::shim {

inline constexpr int kAbsent = -1;

enum class Role : uint8_t {
  Plain,       // tensors, and constants of the plan
  Indices,     // tensors that may be on the CPU
  Number,      // read at run time
  Exponent,    // a Number, unless it is a small one that has a quicker formula
  Contiguity,  // whether that tensor is contiguous
  DType,
  ResultType,  // a DType that a tensor to be written supplies, if it is None
};

using ops::Choice;
using ops::Trait;

struct FormArgument {
  int source;  // its place among the called op's arguments, or kAbsent for None
  Role role;
  // A Number's default if that is 0 or 1, which a plan can fold away.
  std::optional<double> neutral{};
};

struct Form {
  std::string name;  // as Python prints the called op
  const ops::Op* op = nullptr;
  size_t argument_count = 0;
  std::vector<FormArgument> arguments;  // the table op's
  // For each of the table op's results, the place of the argument that it is written to, or kAbsent.
  std::vector<int> targets;
  // Which of those results the called op returns.
  std::vector<int> returned;
  // Targets from this place on are `out=`, and may be resized.
  int first_out = 0;

  int device_at = kAbsent;
  int generator_at = kAbsent;
  int pin_memory_at = kAbsent;
  // Whether a target may have a wider dtype than the result.
  bool casts_to_target = false;
  // Writing an element twice is the same as once, so the target's elements may share memory.
  bool is_idempotent = false;
  Choice choice = Choice::None;
  // The arguments from this place on may not overlap the target, even by being it.
  int first_apart = kAbsent;
  // It updates lists of tensors, as a fused optimizer does, and is run for one place in those lists at a time.
  bool writes_lists = false;

  StrideRule stride_rule = StrideRule::Contiguous;
  int main_argument = 0;  // among `arguments`, the tensor whose layout results follow
};

// Nothing if the table has no op for it, or if PyTorch's own composite of other ops serves better.
std::optional<Form> find_form(const c10::OperatorHandle& op);

// Nothing if this PyTorch has no op of that name.
std::optional<c10::OperatorHandle> aten_op(const ops::Op& op);

// For calling a table op itself, with tensors and constants.
Form plain_form(const ops::Op& op, size_t result_count, StrideRule rule = StrideRule::Contiguous);

}  // namespace weft::shim
