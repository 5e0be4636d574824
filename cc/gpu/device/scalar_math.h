// The arithmetic that the reducers ask for, on one number.
#pragma once

#include "gpu/device/fragment.h"

namespace jax_ops::gpu {

template <class Acc>
struct ScalarMath {
  using Element = Acc;
  using Value = Acc;
  using Index = int;
  static constexpr Acc kLargest = sizeof(Acc) == 8 ? 0x1.fffffffffffffp1023 : 0x1.fffffep127;
  static constexpr Acc kInfinity = __builtin_huge_valf();

  JAX_OPS_DEVICE static Acc splat(Acc value) { return value; }
  JAX_OPS_DEVICE static bool any(bool holds) { return holds; }

  template <class Function>
  JAX_OPS_DEVICE static Acc by_lane(Acc x, Function function) {
    return function(x);
  }

  template <class Function>
  JAX_OPS_DEVICE static Acc by_lanes(Acc x, Acc y, Function function) {
    return function(x, y);
  }

  // The larger, or `bound` if x is NaN.
  JAX_OPS_DEVICE static Acc max_number(Acc bound, Acc x) { return ::fmax(bound, x); }

  JAX_OPS_DEVICE static Acc max_or_nan(Acc a, Acc b) {
    if constexpr (sizeof(Acc) == 8) {
      return a > b || a != a ? a : b;
    } else {
      return vendor::max_or_nan(a, b);
    }
  }

  // For a divisor of ordinary size.
  JAX_OPS_DEVICE static Acc divide(Acc a, Acc b) {
    if constexpr (sizeof(Acc) == 8) {
      return a / b;
    } else {
      return a * vendor::fast_reciprocal(b);
    }
  }

  JAX_OPS_DEVICE static Acc log(Acc x) { return ::log(x); }
  JAX_OPS_DEVICE static Acc full_exp(Acc x) { return ::exp(x); }

  JAX_OPS_DEVICE static Acc multiply_add(Acc a, Acc b, Acc c) { return ::fma(a, b, c); }
  JAX_OPS_DEVICE static Acc abs(Acc x) { return ::fabs(x); }
  JAX_OPS_DEVICE static Acc sqrt(Acc x) { return ::sqrt(x); }
  JAX_OPS_DEVICE static Acc inverse_sqrt(Acc x) { return vendor::inverse_sqrt(x); }
  JAX_OPS_DEVICE static Acc log1p(Acc x) { return ::log1p(x); }
  JAX_OPS_DEVICE static Acc expm1(Acc x) { return ::expm1(x); }
  JAX_OPS_DEVICE static Acc sin(Acc x) { return ::sin(x); }
  JAX_OPS_DEVICE static Acc cos(Acc x) { return ::cos(x); }
  JAX_OPS_DEVICE static Acc erf(Acc x) { return ::erf(x); }
  JAX_OPS_DEVICE static Acc erfc(Acc x) { return ::erfc(x); }

  // For what a product has already rounded to 11 bits, and so never in double precision.
  JAX_OPS_DEVICE static Acc rough_tanh(Acc x) { return vendor::fast_tanh(x); }

  JAX_OPS_DEVICE static Acc exp2(Acc x) {
    if constexpr (sizeof(Acc) == 8) {
      return ::exp2(x);
    } else {
      return vendor::fast_exp2(x);
    }
  }

  // Its error grows with x, to a few parts in a million where the result still counts in a sum.
  JAX_OPS_DEVICE static Acc exp(Acc x) {
    if constexpr (sizeof(Acc) == 8) {
      return ::exp(x);
    } else {
      return vendor::fast_exp2(x * 1.44269504f);
    }
  }
};

// A reducer that keeps NaN.
struct Largest {
  float value;

  JAX_OPS_DEVICE static Largest identity() { return {-ScalarMath<float>::kInfinity}; }

  JAX_OPS_DEVICE void merge(const Largest& other) {
    value = vendor::max_or_nan(value, other.value);
  }

  template <int kCount>
  JAX_OPS_DEVICE static Largest of(const float (&values)[kCount]) {
    Largest chains[4] = {{values[0]}, {values[1]}, {values[2]}, {values[3]}};
    unrolled<kCount - 4>([&](int i) { chains[i % 4].merge({values[i + 4]}); });
    chains[0].merge(chains[1]), chains[2].merge(chains[3]), chains[0].merge(chains[2]);
    return chains[0];
  }
};

}  // namespace jax_ops::gpu
