find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft_tests ${test_sources})
target_compile_options(weft_tests PRIVATE -O1)
target_link_libraries(weft_tests PRIVATE weft GTest::gtest_main)
add_test(NAME weft_tests COMMAND weft_tests)
