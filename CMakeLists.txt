cmake_minimum_required(VERSION 3.28)
project(jax_ops LANGUAGES CXX)

set(JAX_OPS_VERSION "${SKBUILD_PROJECT_VERSION}")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.15 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)

# A source's suffix says who compiles it: .cu the GPU's compiler, .hopper.cu nvcc for sm_90a alone,
# .simd.cc the host's once for each instruction set, and .cc the host's.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS cc/*.cc)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS cc/*.simd.cc)
file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS cc/*.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS cc/*.hopper.cu)
list(REMOVE_ITEM gpu_sources ${hopper_sources})
list(REMOVE_ITEM host_sources ${simd_sources})

option(JAX_OPS_VENDOR_PROBE "Include the kernel that tests/test_vendor.py calls" OFF)
if(JAX_OPS_VENDOR_PROBE)
  list(APPEND gpu_sources ${CMAKE_SOURCE_DIR}/tests/native/vendor_probe.cu)
endif()

include_directories(cc ${CMAKE_BINARY_DIR})
nanobind_add_module(_jax_ops STABLE_ABI NOMINSIZE ${host_sources})
target_include_directories(_jax_ops SYSTEM PRIVATE ${jaxlib}/include)
target_compile_options(_jax_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wno-return-type>)

include(cc/toolchain/simd.cmake)
add_simd_sources(_jax_ops ${simd_sources})
include(cc/toolchain/gpu.cmake)

# Part of what tells this build's programs from another's in a compilation cache. It is a hash of the
# sources, not of the module, so that hosts which each built the same commit agree.
file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS cc/*.h cc/*.cc cc/*.cu)
foreach(source IN LISTS native_sources)
  file(SHA256 ${source} hash)
  string(SHA256 source_hash "${source_hash}${hash}")
endforeach()
set_source_files_properties(cc/module.cc PROPERTIES
  COMPILE_DEFINITIONS JAX_OPS_SOURCE_HASH="${source_hash}")

configure_file(cc/build_facts.h.in build_facts.h @ONLY)
install(TARGETS _jax_ops LIBRARY DESTINATION .)
# What the kernels that are compiled at run time include.
install(DIRECTORY cc/core DESTINATION _jax_ops_include)
install(DIRECTORY cc/gpu/device DESTINATION _jax_ops_include/gpu)
install(DIRECTORY cc/ops/pairs/device DESTINATION _jax_ops_include/ops/pairs)
