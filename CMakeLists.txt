cmake_minimum_required(VERSION 3.26)
project(shardwise VERSION 1.0.0 LANGUAGES CXX)

set(SHARDWISE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for wherever nvcc is found")
option(SHARDWISE_LIBRARY "Build the C++ library" ON)
option(SHARDWISE_PYTHON "Build the Python extension" OFF)
option(SHARDWISE_TESTS "Build the C++ tests" OFF)
option(SHARDWISE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
option(SHARDWISE_UNITY "Compile files in groups, since most of a file's time goes to standard headers" ON)

# Contraction is off because the order and rounding of every sum is part of the design.
add_library(shardwise_flags INTERFACE)
target_include_directories(shardwise_flags INTERFACE src)
target_compile_options(shardwise_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wswitch-enum;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SHARDWISE_WERROR}>>:-Werror>")

find_package(Threads REQUIRED)
include(cmake/json.cmake)

# Sets NAME_sources to the C++ files of some folders, which compile as one.
function(shardwise_group name)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
  set(${name}_sources ${sources} PARENT_SCOPE)
endfunction()
function(shardwise_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDWISE_UNITY} UNITY_BUILD_MODE GROUP)
endfunction()

shardwise_group(base src/core src/quant src/backend src/dist src/model src/model/blocks src/model/drafters src/cpu
                src/cpu/comm)
shardwise_group(load src/load)
shardwise_group(runtime src/cache src/runtime src/runtime/decoding)
add_library(shardwise_engine STATIC ${base_sources} ${load_sources} ${runtime_sources})
shardwise_unity(shardwise_engine)
target_link_libraries(shardwise_engine PUBLIC shardwise_flags Threads::Threads nlohmann_json::nlohmann_json
                      ${CMAKE_DL_LIBS})

# The CPU kernels are one source file, compiled once for each instruction set.
function(shardwise_cpu_kernels name)
  add_library(shardwise_${name} OBJECT src/cpu/kernels/table.cpp)
  target_link_libraries(shardwise_${name} PRIVATE shardwise_flags)
  target_compile_definitions(shardwise_${name} PRIVATE SHARDWISE_ISA=${name} SHARDWISE_ISA_NAME="${name}")
  target_compile_options(shardwise_${name} PRIVATE ${ARGN})
  target_sources(shardwise_engine PRIVATE $<TARGET_OBJECTS:shardwise_${name}>)
endfunction()
shardwise_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  shardwise_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -mprfchw)
  shardwise_cpu_kernels(avx512 ${avx512})
  shardwise_cpu_kernels(avx512_vnni ${avx512} -mavx512vnni -DSHARDWISE_BASE_ISA=avx512)
  shardwise_cpu_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16 -DSHARDWISE_BASE_ISA=avx512_vnni)
  shardwise_cpu_kernels(amx ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

include(cmake/cuda.cmake)

if(SHARDWISE_LIBRARY)
  include(cmake/library.cmake)
endif()

if(SHARDWISE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  shardwise_group(bindings src/bindings)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${bindings_sources})
  shardwise_unity(_core)
  target_link_libraries(_core PRIVATE shardwise_engine)
  # Keeps our copy of the CUDA runtime apart from PyTorch's.
  target_link_options(_core PRIVATE "LINKER:--exclude-libs,ALL")
  nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
  install(TARGETS _core LIBRARY DESTINATION shardwise COMPONENT python)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION shardwise COMPONENT python)
endif()

if(SHARDWISE_TESTS)
  include(cmake/tests.cmake)
endif()
