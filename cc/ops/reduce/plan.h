// Parts, teams and workspace for the reductions and the softmax.
#pragma once

#include "gpu/tile/team_layout.h"
#include "ops/reduce/arguments.h"

namespace jax_ops::reduce {

// From the shapes alone, since lowering does not know the device and must size the outputs.
int64_t parts(bool gpu, int64_t groups, int64_t length, int64_t inner);

// How many lanes share a stretch of a row, and whether each takes several packs at once.
struct RowsPlan {
  int lanes;
  bool takes_many_packs;
  int short_rows;  // In a block, if they are better taken a thread to a row.
};

constexpr int kRowThreads = 128;

RowsPlan plan_rows(const Reduction& reduction, const gpu::Device& device);

inline constexpr gpu::PackLimits kSoftmaxPacks{4, 4};

struct SoftmaxPlan {
  bool holds;
  gpu::TeamPlan teams;
};

SoftmaxPlan plan(const Softmax& softmax, const gpu::Device& device);

// For the partial results of rows that take two passes on a GPU.
int64_t softmax_workspace_bytes(int64_t rows, int64_t width, int64_t accumulator_bytes);

}  // namespace jax_ops::reduce
