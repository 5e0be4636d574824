// The reduced product's kernels, as the handler calls them.
#pragma once

#include "cpu/instruction_sets.h"
#include "ops/matmul/plan.h"

namespace jax_ops::matmul {

// Each main loop, with the common epilogues and with the general one.
void launch_tiled(const Product& product, Epilogue epilogue, gpu::Stream stream);
void launch_tiled_general(const Product& product, gpu::Stream stream);
void launch_tiled_best(const Product& product, gpu::Stream stream);
void launch_warpgroups_softmax(const Product& product, gpu::Stream stream);
void launch_warpgroups(const Product& product, Epilogue epilogue, gpu::Stream stream);
void launch_warpgroups_general(const Product& product, gpu::Stream stream);

// cpu.simd.cc defines it for the instruction set that it is compiled for.
template <cpu::Isa>
struct CpuTask {
  static void run(const Product& product, uint32_t group, int split, int64_t first_row);
};

}  // namespace jax_ops::matmul
