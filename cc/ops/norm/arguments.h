// What the norms' kernels are given, on any back end. Views that a call lacks are null.
#pragma once

#include "core/rows.h"
#include "gpu/tile/team_layout.h"
#include "ops/norm/dropout.h"
#include "ops/norm/quantized.h"

namespace jax_ops::norm {

struct Common {
  RowSpace space;
  DType total_dtype;
  bool center;  // Layer norm rather than RMS norm.
  Scalar epsilon;
  Scalar weight_base;  // `weight_offset`, or 1 where there is no weight to add it to.
  Scalar inverse_width;
  char* workspace;
  int64_t workspace_bytes;
  RowView weight;
  RowView mean, inv_std;  // The forward pass writes them, and the backward pass reads them.
  Dropout dropout;
  bool goes_down;  // The norm is down the columns, as down_columns.h describes.
};

struct Forward : Common {
  RowView x, residual, x_bias, bias;
  RowView y, total;  // `total` has its dtype even when null, for the rounding.
  Quantized quantized;
  gpu::Split magnitudes;  // A quantized row that takes two passes takes a third for its scale.

  bool has_stages() const { return dropout || quantized; }
  DType parameter_dtype() const { return weight ? weight.dtype : bias ? bias.dtype : x.dtype; }
  int parameter_gradients() const { return 0; }
};

// The saved mean is rounded, so a normalized row does not quite sum to 0. Nor would d_x, and a
// layer with uncentered inputs magnifies that drift. A d_x of 16 bits is too coarse to show it.
JAX_OPS_SHARED constexpr bool shows_drift(int element_bytes) { return element_bytes > 2; }

struct Backward : Common {
  RowView total, d_y, d_total, d_mean, d_inv_std;
  RowView d_x, d_residual;             // The same values in two dtypes, but for dropout.
  RowView d_weight, d_bias, d_x_bias;  // Summed over each group's rows.

  bool has_stages() const { return dropout || d_x_bias; }
  bool drifts() const { return center && shows_drift(size_of(total_dtype)); }
  int parameter_gradients() const { return bool(d_weight) + bool(d_bias) + bool(d_x_bias); }
};

// With g = d_y * weight * inv_std, and z = (total - mean) * inv_std:
//   d_x = g - constant - z * slope + d_total
// `sum_gc` is the sum of g * (total - mean).
template <class Acc>
struct Projection {
  Acc constant, slope;

  JAX_OPS_SHARED static Projection of(const Common& norm, Acc sum_g, Acc sum_gc, Acc inv_std,
                                      Acc d_mean, Acc d_inv_std) {
    const Acc inverse_width = norm.inverse_width.as<Acc>();
    return {((norm.center ? sum_g : 0) - d_mean) * inverse_width,
            (sum_gc + d_inv_std * inv_std) * inv_std * inverse_width};
  }

  JAX_OPS_SHARED void remove_drift(const Common& norm, Acc sum_g, Acc sum_z) {
    if (!norm.center) return;
    const Acc inverse_width = norm.inverse_width.as<Acc>(), drift = sum_z * inverse_width;
    slope -= sum_g * inverse_width * drift;
    constant -= drift * slope;
  }
};

}  // namespace jax_ops::norm
