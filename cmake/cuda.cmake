# Adds the CUDA back end to shardwise_engine, or the stand-in that explains its absence.

if(SHARDWISE_CUDA STREQUAL "AUTO")
  find_program(SHARDWISE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(SHARDWISE_NVCC AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${SHARDWISE_NVCC} CACHE FILEPATH "The CUDA compiler")
  endif()
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(SHARDWISE_CUDA ON)
  else()
    set(SHARDWISE_CUDA OFF)
  endif()
endif()
message(STATUS "CUDA back end: ${SHARDWISE_CUDA}")
if(NOT SHARDWISE_CUDA)
  target_sources(shardwise_engine PRIVATE src/cuda/absent.cpp)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(usual_architectures ON)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
# Where two toolkits are installed, the usual search can find the other one's runtime.
find_library(CUDA_cudart_static_LIBRARY cudart_static PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_DEFAULT_PATH)
find_package(CUDAToolkit 12.3 REQUIRED)  # The first with programmatic edges in graphs.

# Machine code for Turing, for Ampere and Ada, and for Hopper, whose PTX also serves newer cards. CUDA 12 adds Pascal
# and Volta.
if(usual_architectures)
  set(usual 75-real 80-real 90)
  if(CUDAToolkit_VERSION VERSION_LESS 13)
    list(PREPEND usual 60-real 70-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${usual} CACHE STRING "GPU architectures" FORCE)
endif()
# The engine's target is older than the CUDA language, so on a first run it did not inherit them.
set_target_properties(shardwise_engine PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

shardwise_group(cuda_host src/cuda src/cuda/comm src/cuda/gemm src/cuda/offload)
file(GLOB cuda_kernels CONFIGURE_DEPENDS src/cuda/*/*.cu)
list(FILTER cuda_kernels EXCLUDE REGEX "_sm(89|90a)\\.cu$")

file(GLOB hopper_sources CONFIGURE_DEPENDS src/cuda/*/*_sm90a.cu src/cuda/hopper/tensor_map.cpp)

# Compiles the kernels of a list that match as one file. CMake's own groups take CUDA only from 3.31 on.
function(shardwise_kernel_group kernels name pattern)
  set(members ${${kernels}})
  list(FILTER members INCLUDE REGEX "/src/cuda/(${pattern})\\.cu$")
  list(REMOVE_ITEM ${kernels} ${members})
  list(TRANSFORM members REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN members "" includes)
  set(group ${PROJECT_BINARY_DIR}/Unity/${name}.cu)
  file(CONFIGURE OUTPUT ${group} CONTENT "@includes@" @ONLY)
  set(${kernels} ${group} ${${kernels}} PARENT_SCOPE)
endfunction()
if(SHARDWISE_UNITY)
  shardwise_kernel_group(cuda_kernels attention "attention/[^/]+")
  shardwise_kernel_group(cuda_kernels gemm "gemm/(blocked_gemm|epilogue|fp8_inputs|many_rows|small_m_gemm)|moe/[^/]+")
  shardwise_kernel_group(cuda_kernels recurrent "recurrent/[^/]+")
  shardwise_kernel_group(cuda_kernels sparse "(sparse|streams)/[^/]+")
  shardwise_kernel_group(cuda_kernels rows "(comm|offload)/[^/]+|kernels/(probe|residual|step|strided_copy)")
endif()
# Where they are optimised these stay alone: they take longest, and a group changes the machine code of sample.cu.
if(SHARDWISE_UNITY AND CMAKE_CUDA_FLAGS MATCHES "-Ofc")
  shardwise_kernel_group(cuda_kernels quantized "gemm/[^/]*quantized[^/]+")
  shardwise_kernel_group(cuda_kernels sampling "kernels/(drafting|sample[^/]*)")
  shardwise_kernel_group(hopper_sources wgmma "gemm/wgmma[^/]+")
endif()

function(shardwise_cuda_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(${name} PRIVATE shardwise_flags CUDA::cudart_static)
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Wno-deprecated-gpu-targets;-Xfatbin=-compress-all>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wswitch-enum>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<NOT:$<BOOL:${SKBUILD}>>>:-lineinfo>"  # For profilers. It would swell a wheel.
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SHARDWISE_WERROR}>>:-Werror=all-warnings;-Xcompiler=-Werror=switch-enum>")
  target_sources(shardwise_engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()
shardwise_cuda_objects(shardwise_cuda "${CMAKE_CUDA_ARCHITECTURES}" ${cuda_host_sources} ${cuda_kernels})
shardwise_unity(shardwise_cuda)
# These hold types of an unnamed namespace in named ones. In a group g++ 12 warns of that, and g++ 13 crashes.
set_source_files_properties(src/cuda/comm/nccl.cpp src/cuda/gemm/cublaslt.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Ada runs the code of sm_80, but for its fp8 products.
file(GLOB ada_sources CONFIGURE_DEPENDS src/cuda/*/*_sm89.cu)
shardwise_cuda_objects(shardwise_ada "89;90-real" ${ada_sources})

# Hopper's own instructions need a target of their own, which serves no other card.
string(REPLACE native "${CMAKE_CUDA_ARCHITECTURES_NATIVE}" wanted "${CMAKE_CUDA_ARCHITECTURES}")
if(wanted MATCHES "(^|;)(90|all)")
  shardwise_cuda_objects(shardwise_hopper 90a-real ${hopper_sources})
else()
  target_sources(shardwise_cuda PRIVATE src/cuda/hopper/absent.cpp)
endif()

list(JOIN wanted ", " architecture_names)
target_compile_definitions(shardwise_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:SHARDWISE_CUDA_ARCHITECTURES=\"${architecture_names}\">")

# The runtime is linked in and cuBLASLt is opened on demand, so the result loads where there is no driver.
target_link_libraries(shardwise_engine PRIVATE $<LINK_ONLY:CUDA::cudart_static> ${CMAKE_DL_LIBS})
