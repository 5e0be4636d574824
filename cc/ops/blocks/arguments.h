// What the block pointers' kernels are given, on any back end. A batch is one more axis.
#pragma once

#include "core/rows.h"

namespace jax_ops::blocks {

constexpr int kMaxRank = 16;

// Strides count elements.
struct Axis {
  int64_t extent, stride, block, block_stride;
};

struct Windows {
  int rank;
  Axis axes[kMaxRank];
  int64_t count, block_elements;
  RowView array, blocks;  // A window is a row of the blocks.
  const char* offsets;
  bool has_wide_offsets;

  // Limited to just outside the view, so that no sum with it can overflow.
  JAX_OPS_SHARED int64_t offset(int64_t window, int axis) const {
    const int64_t place = window * rank + axis;
    const int64_t given = has_wide_offsets ? reinterpret_cast<const int64_t*>(offsets)[place]
                                           : reinterpret_cast<const int*>(offsets)[place];
    return clamp(given, -axes[axis].block, axes[axis].extent);
  }
};

struct Load : Windows {
  const char* fill;  // One element, or null for zeros.
};

struct Update : Windows {
  bool adds;
  bool starts_at_zero;  // The view is then the whole array, and all of it is written.

  // On a GPU, the windows by the cell that each starts in. With one cell there are no tables.
  int64_t cells[kMaxRank];  // A cell's extents.
  const int *order, *cell_starts;
};

// The type that sums of T are kept in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>, float, T>;

// Integers of either sign add alike.
template <bool kHasFloat64, class Visitor>
auto visit_addend(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kComplex64) return visit(Complex<float>{});
  if constexpr (kHasFloat64) {
    if (dtype == DType::kFloat64) return visit(double{});
    if (dtype == DType::kComplex128) return visit(Complex<double>{});
  }
  const int bytes = size_of(dtype);
  return bytes == 1   ? visit(uint8_t{})
         : bytes == 2 ? visit(uint16_t{})
         : bytes == 4 ? visit(uint32_t{})
                      : visit(uint64_t{});
}

}  // namespace jax_ops::blocks
