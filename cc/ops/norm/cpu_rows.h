// The norms' work on a run of rows, for each instruction set.
#pragma once

#include "cpu/instruction_sets.h"
#include "ops/norm/plan.h"

namespace jax_ops::norm {

struct RowRange {
  uint32_t group;
  int64_t begin, end;
};

// The .simd.cc files define the members for the instruction set that they are compiled for.
template <cpu::Isa>
struct CpuRows {
  static void forward(const Forward& norm, const RowRange& rows);

  // Overwrites row `slot` of the parameters' gradients, which are in the accumulator's dtype.
  static void backward(const Backward& norm, const RowRange& rows, int64_t slot);

  // For kCpuColumns columns.
  static void forward_columns(const Forward& norm, uint32_t group, int64_t part);
  static void backward_columns(const Backward& norm, uint32_t group, int64_t part);

  // Adds up a group's first `slots` rows of `partials`, in the strip that starts at `column`.
  static void sum_slots(const RowSpace& space, const RowView& partials, const RowView& result,
                        uint32_t group, int64_t slots, int64_t column, int64_t end);
};

}  // namespace jax_ops::norm
