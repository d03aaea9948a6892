execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# Resolved, so that checkouts that share an environment also share compiled objects.
file(REAL_PATH ${nanobind_ROOT} nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# The package's own engine, under a name that the C++ library cannot be taken for.
file(STRINGS engine_exports.txt engine_exports REGEX "^[^#]")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS engine_exports.txt)
weft_add_shared_engine(weft_private ${engine_exports})
target_include_directories(weft_private INTERFACE ${PROJECT_SOURCE_DIR}/src)

# nanobind takes the stable ABI only from Python 3.12 on.
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_native PRIVATE weft_private)
target_compile_definitions(_native PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
set_target_properties(_native PROPERTIES UNITY_BUILD ${WEFT_UNITY} UNITY_BUILD_BATCH_SIZE 0 BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
  set_property(TARGET _native PROPERTY INSTALL_RPATH @loader_path)
else()
  set_property(TARGET _native PROPERTY INSTALL_RPATH $ORIGIN)
  # RPATH comes before LD_LIBRARY_PATH, which may name another install's folder. RUNPATH would come after it.
  target_link_options(_native PRIVATE LINKER:--disable-new-dtags)
endif()

install(TARGETS _native weft_private LIBRARY DESTINATION torch_weft COMPONENT python)

# What torch_weft/_device/build.py makes the device from, on the user's machine, laid out as it is here.
install(DIRECTORY ../shim DESTINATION torch_weft/_sources/python COMPONENT python
        FILES_MATCHING PATTERN *.cpp PATTERN *.h)
install(FILES openmp.cpp openmp.h DESTINATION torch_weft/_sources/python/bindings COMPONENT python)
install(FILES ../../include/weft/basics.h DESTINATION torch_weft/_sources/include/weft COMPONENT python)
install(DIRECTORY ../../src DESTINATION torch_weft/_sources COMPONENT python
        FILES_MATCHING PATTERN *.h REGEX "/src/devices/[a-z]+$" EXCLUDE)
