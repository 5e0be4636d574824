# The CPU kernels' test as a program of its own, which can be cross-compiled.
cmake_minimum_required(VERSION 3.28)
project(jax_ops_native_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(cc ${CMAKE_CURRENT_LIST_DIR}/../../cc)
include_directories(${cc})
include(${cc}/toolchain/simd.cmake)

add_executable(norm_cpu_test norm_cpu_test.cc ${cc}/cpu/instruction_sets.cc ${cc}/cpu/parallel.cc
  ${cc}/gpu/tile/team_layout.cc ${cc}/ops/norm/cpu.cc ${cc}/ops/norm/plan.cc)
add_simd_sources(norm_cpu_test ${cc}/ops/norm/cpu_rows.simd.cc ${cc}/ops/norm/cpu_columns.simd.cc)
