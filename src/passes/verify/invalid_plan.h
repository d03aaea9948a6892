#pragma once

#include "core/error.h"

namespace weft {

// A fault of Weft's own: a pass has broken a rule that later passes or kernels rely on.
class InvalidPlan : public Error {
 public:
  explicit InvalidPlan(const std::string& message) : Error(ErrorKind::Value, message) {}
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject_plan(const Parts&... parts) {
  throw InvalidPlan(text(parts...));
}

template <class... Parts>
void verify(bool holds, const Parts&... parts) {
  if (!holds) reject_plan(parts...);
}

// Runs `checks`, and starts the message of a failure with where(), which is only called then.
template <class Where, class Checks>
void verify_at(const Where& where, const Checks& checks) {
  try {
    checks();
  } catch (const InvalidPlan& fault) {
    reject_plan(where(), ": ", fault.what());
  }
}

}  // namespace weft
