set(WEFT_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, to build in place of an installed library")
if(WEFT_GTEST_SOURCE)
  add_library(gtest STATIC ${WEFT_GTEST_SOURCE}/src/gtest-all.cc ${WEFT_GTEST_SOURCE}/src/gtest_main.cc)
  target_include_directories(gtest SYSTEM PUBLIC ${WEFT_GTEST_SOURCE}/include PRIVATE ${WEFT_GTEST_SOURCE})
  target_compile_options(gtest PRIVATE -O0)
  target_link_libraries(gtest PUBLIC Threads::Threads)
  add_library(GTest::gtest ALIAS gtest)
  add_library(GTest::gtest_main ALIAS gtest)
else()
  find_package(GTest REQUIRED)
endif()

# The tests link the CUDA emulator's objects. As a library it serves any program, through WEFT_CUDA_LIBRARY.
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(weft_emulator OBJECT ${emulator_sources} support/random_tensor.cpp)
set_target_properties(weft_emulator PROPERTIES UNITY_BUILD ${WEFT_UNITY})
set_property(SOURCE emulator/multiprocessor.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(weft_emulator PUBLIC .)
target_link_libraries(weft_emulator PUBLIC weft_internals)
add_library(weft_cuda_emulator MODULE emulator/exports/exports.cpp)
target_link_libraries(weft_cuda_emulator PRIVATE weft_emulator)

file(GLOB test_sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER test_sources EXCLUDE REGEX "/(api|emulator|tools)/[^/]+$|/random_tensor.cpp$")
add_executable(weft_tests ${test_sources})
set_target_properties(weft_tests PROPERTIES UNITY_BUILD ${WEFT_UNITY} UNITY_BUILD_BATCH_SIZE 10)
target_compile_options(weft_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(weft_tests PRIVATE weft_emulator GTest::gtest_main)
if(CMAKE_CROSSCOMPILING)
  set_property(SOURCE gpu/gpu_case.cpp PROPERTY COMPILE_DEFINITIONS WEFT_IS_CROSS_COMPILED)
endif()
# These only make and compare tensors, which would take most of the time of an unoptimised or sanitized run.
set_property(SOURCE support/comparison.cpp support/graph_case.cpp support/random_tensor.cpp cpu/kernel_harness.cpp
             PROPERTY COMPILE_OPTIONS $<$<CONFIG:None>:-O1 -fno-sanitize=all>)
# The drivers' hand-written declarations are checked against these headers, where they are installed.
find_path(WEFT_CUDA_INCLUDE_DIR nvrtc.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(WEFT_CUDA_INCLUDE_DIR AND NOT CMAKE_CROSSCOMPILING)
  set_property(SOURCE gpu/gpu_api_test.cpp PROPERTY COMPILE_OPTIONS -idirafter${WEFT_CUDA_INCLUDE_DIR})
endif()
# In a folder of its own, so that only the tests that ask for it find it.
add_library(weft_idle_driver SHARED tools/idle_driver.cpp)
set_target_properties(weft_idle_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY idle_driver)
add_dependencies(weft_tests weft_idle_driver)
set_property(SOURCE gpu/cuda_installed_test.cpp
             PROPERTY COMPILE_DEFINITIONS WEFT_IDLE_DRIVER="$<TARGET_FILE:weft_idle_driver>")
add_test(NAME weft_tests COMMAND weft_tests)

set_property(SOURCE serialize/model_files.cpp api/module_test.cpp
             PROPERTY COMPILE_DEFINITIONS WEFT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")

# A program of its own, since a file cannot see both the public weft::Tensor and the engine's.
file(GLOB api_sources CONFIGURE_DEPENDS api/*.cpp)
add_executable(weft_api_tests ${api_sources})
set_target_properties(weft_api_tests PROPERTIES UNITY_BUILD ${WEFT_UNITY})
target_compile_options(weft_api_tests PRIVATE $<$<CONFIG:Release>:-O0>)
target_link_libraries(weft_api_tests PRIVATE weft::weft GTest::gtest)
add_test(NAME weft_api_tests COMMAND weft_api_tests)

add_executable(weft_run_exported tools/run_exported.cpp)
target_compile_options(weft_run_exported PRIVATE $<$<CONFIG:Release>:-O0>)
target_link_libraries(weft_run_exported PRIVATE weft::weft)

# Tests of vector code itself are built once for each target, as the kernels are.
file(GLOB per_target_sources CONFIGURE_DEPENDS cpu/per_target/*.cpp)
foreach(target IN LISTS WEFT_TARGETS)
  add_library(weft_tests_${target} OBJECT ${per_target_sources})
  weft_use_target(weft_tests_${target} ${target})
  target_compile_definitions(weft_tests_${target} PRIVATE WEFT_TARGET_NAME="${target}")
  target_compile_options(weft_tests_${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(weft_tests_${target} PRIVATE GTest::gtest)
  target_link_libraries(weft_tests PRIVATE weft_tests_${target})
endforeach()
