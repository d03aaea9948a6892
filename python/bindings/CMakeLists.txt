find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# Resolved, so that checkouts that share an environment also share compiled objects.
file(REAL_PATH ${nanobind_ROOT} nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS fingerprint.cpp module.cpp openmp.cpp ops.cpp
                    overlaps.cpp patterns.cpp profiler.cpp pytorch_cuda.cpp room.cpp segment.cpp serialize.cpp
                    stored_model.cpp tensors.cpp twister.cpp watch.cpp)
target_link_libraries(_native PRIVATE weft)
target_compile_definitions(_native PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
# RPATH comes before LD_LIBRARY_PATH, which may name another release's libweft.so. RUNPATH would come after it.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)

install(TARGETS _native weft LIBRARY DESTINATION torch_weft COMPONENT python)

# What torch_weft/_device/build.py makes the device from, on the user's machine, laid out as it is here.
install(DIRECTORY ../shim DESTINATION torch_weft/_sources/python COMPONENT python
        FILES_MATCHING PATTERN *.cpp PATTERN *.h)
install(FILES openmp.cpp openmp.h DESTINATION torch_weft/_sources/python/bindings COMPONENT python)
install(FILES ../../include/weft/basics.h DESTINATION torch_weft/_sources/include/weft COMPONENT python)
install(DIRECTORY ../../src DESTINATION torch_weft/_sources COMPONENT python
        FILES_MATCHING PATTERN *.h REGEX "/src/devices/[a-z]+$" EXCLUDE)
