// What a function is made of, seen apart from its caller.
#pragma once

#include <functional>

#include "ops/call.h"

namespace weft::ops {

using Function = std::function<Value(Program& program, const Value::List& args)>;

// The op of this name.
Function op_function(std::string_view name);

// The tensors in a value, depth first. Their places in this list number a function's arguments and results below.
Vals tensors_in(const Value& value);

// The nodes that these values are computed by, in order.
std::vector<const Node*> nodes_behind(const Program& program, std::vector<ValueId> values);

// The builder simplifies across ops, so that an op's primitives need not mention its arguments, and two arguments may
// be one value. A tape runs the function in a program of its own, in which each tensor argument is an Input.
class Tape {
 public:
  Tape(const Function& function, const Value::List& args, bool prefers_routines = false);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  const Program& program() const { return program_; }
  const Vals& results() const { return results_; }

  // The nodes that the results are computed by, in order.
  std::vector<const Node*> nodes() const;
  // How many Random nodes the results are computed from.
  int64_t draw_count() const;

 private:
  Program program_;
  Vals results_;
};

}  // namespace weft::ops
