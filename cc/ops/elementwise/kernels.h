// The elementwise kernels, as the handler calls them.
#pragma once

#include "cpu/instruction_sets.h"
#include "ops/elementwise/cpu_plan.h"
#include "ops/elementwise/gpu_plan.h"

namespace jax_ops::elementwise {

void launch(const Formula& formula, const GpuPlan& plan, gpu::Stream stream);

// cpu.simd.cc defines it for the instruction set that it is compiled for.
template <cpu::Isa>
struct CpuTile {
  static void run(const Formula& formula, const CpuPlan& plan, uint32_t tile);
};

}  // namespace jax_ops::elementwise
