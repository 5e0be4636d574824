// The reductions' and the softmax's kernels, as the handlers call them.
#pragma once

#include "cpu/instruction_sets.h"
#include "ops/reduce/plan.h"

namespace jax_ops::reduce {

void launch_along(const Reduction& reduction, gpu::Stream stream);
void launch_down(const Reduction& reduction, gpu::Stream stream);
void launch_held(const Softmax& softmax, const gpu::TeamPlan& plan, gpu::Stream stream);
void launch_walk(const Softmax& softmax, const gpu::TeamPlan& plan, gpu::Stream stream);

// A task of the CPU has this many neighbouring columns, or short rows.
constexpr int kCpuLanes = 2048;
// Below this length the CPU gives each lane a row of its own.
constexpr int kCpuLongRow = 48;

// cpu.simd.cc defines the members for the instruction set that it is compiled for.
template <cpu::Isa>
struct CpuKernels {
  // For outputs `begin` to `end`, which with inner > 1 are in one group.
  static void reduce(const Reduction& reduction, int64_t begin, int64_t end);
  static void softmax(const Softmax& softmax, uint32_t group, int64_t begin, int64_t end);
};

}  // namespace jax_ops::reduce
