cmake_minimum_required(VERSION 3.25)
project(weft VERSION 0.1.0 LANGUAGES NONE)

option(WEFT_TESTS "Build the C++ tests" OFF)
option(WEFT_PYTHON "Build the Python extension" OFF)
set(is_built_once ON)
if(WEFT_TESTS)
  set(is_built_once OFF)
endif()
# For this, and for scripts/tidy.py, file-local names must differ between the files of a folder.
option(WEFT_UNITY "Compile several files of a folder as one: quicker from cold, slower after an edit" ${is_built_once})

# Older ones have no to_chars for floats.
if(APPLE AND NOT CMAKE_OSX_DEPLOYMENT_TARGET)
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0)
endif()
include(cmake/dependencies.cmake)
include(cmake/libraries.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

# Only an explicit multiply-add is fused, so that a result does not depend on what the compiler inlined.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
                    $<IF:$<CXX_COMPILER_ID:GNU>,-Wno-maybe-uninitialized,-Wno-unknown-pragmas>
                    -ffp-contract=off -fno-math-errno)
if(APPLE)
  message(WARNING "Weft has been cross-compiled for macOS, but has never run on a Mac. `make check-macos` checks it.")
  add_compile_definitions(_REENTRANT)  # declares lgamma_r
else()
  add_compile_options(-fno-semantic-interposition)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options(-Wno-dangling-reference)  # it suspects any call that takes a temporary and gives a reference
endif()

include_directories(include)
add_subdirectory(src)
if(WEFT_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(WEFT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(bench)
  add_subdirectory(examples)
  set(WEFT_HOT_SOURCES "" CACHE STRING "Sources to compile with -O1 in a build that is otherwise not optimised")
  set(WEFT_HOT_FOLDERS "" CACHE STRING "The same for whole folders of a unity build, by their groups' names")
  list(TRANSFORM WEFT_HOT_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE hot_sources)
  foreach(group IN LISTS WEFT_HOT_FOLDERS)
    list(APPEND hot_sources ${PROJECT_BINARY_DIR}/src/CMakeFiles/weft_objects.dir/Unity/unity_${group}_cxx.cxx)
  endforeach()
  set_property(SOURCE ${hot_sources} DIRECTORY src APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
