// Changes of the process's settings that last for one scope.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include "devices/cpu/machine.h"
#include "runtime/plan_cache.h"

namespace weft::test {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* const old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// With small caches, small tensors reach fused regions.
class ScopedCaches {
 public:
  explicit ScopedCaches(const cpu::CacheSizes& sizes) { assume(sizes); }
  ScopedCaches(const ScopedCaches&) = delete;
  ~ScopedCaches() { assume(old_); }

 private:
  static void assume(const cpu::CacheSizes& sizes) {
    PlanCache::shared().clear();
    cpu::assume_cache_sizes(sizes);
  }

  cpu::CacheSizes old_ = cpu::cache_sizes();
};

}  // namespace weft::test
