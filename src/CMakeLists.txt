if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(default_targets AVX3 AVX2 SSSE3)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(default_targets NEON)
else()
  message(FATAL_ERROR "Weft runs on x86-64 and aarch64, not on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
set(WEFT_TARGETS "${default_targets}" CACHE STRING "Highway targets to build kernels for, best first")

# Builds `name` from sources that use kernels/simd/simd.h, for one vector target.
function(weft_use_target name target)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${name} SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/highway)
  # Highway's own assertions would need its library.
  target_compile_definitions(${name} PRIVATE HWY_COMPILE_ONLY_STATIC HWY_BASELINE_TARGETS=HWY_${target}
                                             HWY_IS_DEBUG_BUILD=0)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp graph/*.cpp ops/*.cpp ops/*/*.cpp passes/*.cpp passes/*/*.cpp
     runtime/*.cpp autodiff/*.cpp serialize/*.cpp devices/*.cpp devices/*/*.cpp devices/*/*/*.cpp)
list(FILTER sources EXCLUDE REGEX /devices/cpu/kernels/)
if(APPLE)
  list(FILTER sources EXCLUDE REGEX _linux.cpp$)
else()
  list(FILTER sources EXCLUDE REGEX _macos.cpp$)
endif()
add_library(weft_objects OBJECT ${sources})
target_include_directories(weft_objects PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(weft_objects SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/eigen ${PROJECT_BINARY_DIR}/json)
target_compile_definitions(weft_objects PRIVATE EIGEN_MPL2_ONLY EIGEN_DONT_PARALLELIZE)
set(weft_engine_parts weft_objects)

# It sets Eigen's assertions, before Eigen is first included.
set_property(SOURCE devices/cpu/linear_algebra/spectra.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(weft_objects PROPERTIES UNITY_BUILD ${WEFT_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH folder ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  cmake_path(GET folder PARENT_PATH folder)
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
endforeach()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS devices/cpu/kernels/*.cpp)
# GCC leaves independent polynomials one after another on x86, where they overflow the processor's scheduler.
set_property(SOURCE devices/cpu/kernels/loops/chains.cpp devices/cpu/kernels/loops/partial_functions.cpp APPEND PROPERTY COMPILE_OPTIONS
             "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
foreach(target IN LISTS WEFT_TARGETS)
  add_library(weft_kernels_${target} OBJECT ${kernel_sources})
  weft_use_target(weft_kernels_${target} ${target})
  set_target_properties(weft_kernels_${target} PROPERTIES UNITY_BUILD ${WEFT_UNITY} UNITY_BUILD_BATCH_SIZE 7)
  target_compile_options(weft_kernels_${target} PRIVATE $<$<CONFIG:Release>:-O3>)
  list(APPEND weft_engine_parts weft_kernels_${target})
  set_property(SOURCE devices/cpu/targets.cpp APPEND PROPERTY COMPILE_DEFINITIONS WEFT_HAS_${target})
endforeach()

set(weft_engine_parts ${weft_engine_parts} PARENT_SCOPE)

# For the tests and benchmarks that reach inside the engine, which neither shared library lets them do.
add_library(weft_internals STATIC EXCLUDE_FROM_ALL)
target_link_libraries(weft_internals PRIVATE ${weft_engine_parts} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(weft_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

add_subdirectory(api)
