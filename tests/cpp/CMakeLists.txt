find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft_tests ${test_sources})
target_compile_options(weft_tests PRIVATE -O1)
target_link_libraries(weft_tests PRIVATE weft GTest::gtest_main)
add_test(NAME weft_tests COMMAND weft_tests)

# Tests of vector code itself are built once for each target, as the kernels are.
file(GLOB per_target_sources CONFIGURE_DEPENDS per_target/*.cpp)
foreach(target IN LISTS WEFT_TARGETS)
  add_library(weft_tests_${target} OBJECT ${per_target_sources})
  weft_use_target(weft_tests_${target} ${target})
  target_compile_definitions(weft_tests_${target} PRIVATE WEFT_TARGET_NAME="${target}")
  target_compile_options(weft_tests_${target} PRIVATE -O1)
  target_link_libraries(weft_tests_${target} PRIVATE GTest::gtest)
  target_link_libraries(weft_tests PRIVATE weft_tests_${target})
endforeach()
