file(GLOB api_sources CONFIGURE_DEPENDS *.cpp)
add_library(weft_api OBJECT ${api_sources})
set_target_properties(weft_api PROPERTIES UNITY_BUILD ${WEFT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(weft_api PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(weft_api PRIVATE WEFT_INSIDE)

weft_add_shared_engine(weft)
target_include_directories(weft INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# Before 1.0, a minor version may change the ABI.
set_target_properties(weft PROPERTIES VERSION ${PROJECT_VERSION} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src
                                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_library(weft::weft ALIAS weft)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/weft)
target_compile_features(weft INTERFACE cxx_std_20)
write_basic_package_version_file(weft-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS weft EXPORT weft LIBRARY COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/weft TYPE INCLUDE COMPONENT cpp)
install(EXPORT weft NAMESPACE weft:: FILE weft-config.cmake DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/weft-config-version.cmake DESTINATION ${package_folder} COMPONENT cpp)
