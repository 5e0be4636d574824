// Launch shapes and workspace for the norms, from shapes, dtypes and the device's properties.
#pragma once

#include "gpu/tile/team_layout.h"
#include "ops/norm/arguments.h"

namespace jax_ops::norm {

// Going forward, a thread keeps two parameters for each of its elements; going backward, the
// weight and two gradients.
inline constexpr gpu::PackLimits kForwardPacks{4, 4};
inline constexpr gpu::PackLimits kBackwardPacks{2, 3};
// With `x_bias`, a third gradient.
inline constexpr gpu::PackLimits kXBiasBackwardPacks{1, 2};

// Two rows share each load of the parameters, unless a residual needs the second one's registers.
JAX_OPS_SHARED constexpr int sweep_rows(bool adds) { return adds ? 1 : 2; }

struct ForwardPlan {
  enum Kernel { kSweep, kQuantized, kStaged, kWalk } kernel;
  gpu::TeamPlan teams;
};

// Each is made once for a device and a problem, and then remembered.
ForwardPlan plan(const Forward& norm, const gpu::Device& device);
gpu::TeamPlan plan(const Backward& norm, const gpu::Device& device);

// Down the columns, a block takes a strip of them, and a task of the CPU kCpuColumns.
constexpr int kThreadColumns = 4;  // Unless it holds them; then 16 bytes.
constexpr int kMostStripThreads = 256, kMostColumnsToAPart = 128, kCpuColumns = 64;

struct Strips {
  Divisor lanes, per_group;  // The threads across a strip, and the strips across a row.
  int threads;
  int held_offset, parameters_offset;  // In shared memory, if the inputs are held there.
};

struct StripPlan {
  enum Kernel { kHeld, kTyped, kGeneral } kernel;
  Strips strips;
  gpu::LaunchShape launch;
};

// `inputs` of the arrays are read in every pass.
StripPlan plan_strips(const RowSpace& space, DType dtype, bool is_backward, int inputs,
                      std::initializer_list<RowView> arrays, const gpu::Device& device);

// How many columns make one part of a parameter's gradient.
int columns_per_part(bool gpu, int64_t rows, int64_t columns);

// The GPU's workspace starts with the partial results of rows that take two passes.
int64_t split_bytes(int64_t groups, int64_t rows, int64_t width, int64_t accumulator_bytes);

// How many parts the CPU cuts each group's rows into, each with its own partial gradients. It does
// not depend on the number of threads, and so neither do the gradients' bits.
int64_t cpu_slots(int64_t groups, int64_t rows, int64_t width);

// Points the parameters' gradients at `workspace`, where each slot has a row of its own.
SlotSums redirect_gradients(Backward& norm, char* workspace, int64_t slots);

// Enough for any device's plan, since lowering does not know the device.
int64_t workspace_bytes(bool gpu, int64_t groups, int64_t rows, int64_t width,
                        int64_t accumulator_bytes, int64_t parameter_gradients);

}  // namespace jax_ops::norm
