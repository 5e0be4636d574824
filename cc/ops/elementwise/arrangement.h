// How one tile lies in a GPU's shared memory, and which thread takes which of its elements.
#pragma once

#include "ops/elementwise/gpu_plan.h"

namespace jax_ops::elementwise {

// The number of threads, dividing the tile, that wastes the fewest lanes and has about 32 steps.
int workers_for(int elements, const gpu::Device& device);

// At least what the images take, with one pack of padding for each run.
int64_t shared_bytes(const Modes& modes, const Tile& tile);

// The plan, but for how the tiles are dealt out to blocks.
GpuPlan arrange(const Modes& modes, const Tile& tile, const gpu::Device& device);

// How many times as long the plan's accesses to shared memory take as they would without conflicts.
double bank_conflicts(const GpuPlan& plan, const Modes& modes);

}  // namespace jax_ops::elementwise
