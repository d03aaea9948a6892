// Every test runs with the verifier after each pass, and fails if a rewrite would be dropped.
// WEFT_TEST_CACHES="48 2048 32768" runs the tests with the blocking for those L1, L2 and L3 sizes, in KB.
#include <gtest/gtest.h>

#include <cstdlib>
#include <sstream>

#include "devices/cpu/machine.h"

namespace weft::test::test_environment {
namespace {

class Settings : public testing::Environment {
  void SetUp() override {
    setenv("WEFT_VERIFY", "strict", 0);
    const char* const setting = std::getenv("WEFT_TEST_CACHES");
    if (setting == nullptr) return;
    cpu::CacheSizes kb{};
    std::istringstream(setting) >> kb.l1 >> kb.l2 >> kb.l3;
    ASSERT_TRUE(kb.l1 > 0 && kb.l2 > 0 && kb.l3 > 0)
        << "WEFT_TEST_CACHES is '" << setting << "', not three sizes in KB";
    cpu::assume_cache_sizes({kb.l1 << 10, kb.l2 << 10, kb.l3 << 10});
  }
};

[[maybe_unused]] const testing::Environment* const kRegistered = testing::AddGlobalTestEnvironment(new Settings);

}  // namespace
}  // namespace weft::test::test_environment
