#include <gtest/gtest.h>

#include <cstdlib>

#include "weft/runtime.h"

int main(int count, char** arguments) {
  testing::InitGoogleTest(&count, arguments);
  setenv("WEFT_VERIFY", "strict", 0);
  // The tensors here are tiny. A test of threads sets its own number.
  weft::set_thread_count(1);
  return RUN_ALL_TESTS();
}
