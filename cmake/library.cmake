# The public C++ API: libshardwise, its header and its CMake package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(shardwise SHARED src/api/model.cpp)
target_link_libraries(shardwise PRIVATE shardwise_engine)
target_link_options(shardwise PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_features(shardwise PUBLIC cxx_std_20)
target_include_directories(shardwise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(shardwise PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)
write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS shardwise EXPORT shardwise COMPONENT library)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)
install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwise-config.cmake DESTINATION ${package_folder} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION ${package_folder} COMPONENT library)
