// Turns the portable text of ops/element_ops.cpp into plain C functions, one for each compute type that a kernel uses.
#pragma once

#include <map>
#include <string>

#include "graph/primitives.h"

namespace weft::gpu {

class ElementSource {
 public:
  struct Function {
    std::string name;
    bool may_fail = false;  // its first parameter is then an i64*, which a fault sets (see Fault::Element)
  };

  const Function& define(const ElementOp& op, DType compute);
  // Of all that define() has given, and of their helpers.
  const std::string& definitions() const { return definitions_; }

 private:
  const Function& define(std::string_view name, std::string_view definition, DType compute);

  std::map<std::string, Function> functions_;
  std::string definitions_;
};

}  // namespace weft::gpu
