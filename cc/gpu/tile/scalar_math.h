// The arithmetic that the reducers ask for, on one number.
#pragma once

#include <cfloat>
#include <cmath>

#include "gpu/tile/tile.h"

namespace jax_ops::gpu {

template <class Acc>
struct ScalarMath {
  using Element = Acc;
  using Value = Acc;
  using Index = int;
  static constexpr Acc kLargest = sizeof(Acc) == 8 ? DBL_MAX : FLT_MAX;
  static constexpr Acc kInfinity = __builtin_huge_valf();

  JAX_OPS_DEVICE static Acc splat(Acc value) { return value; }
  JAX_OPS_DEVICE static bool any(bool holds) { return holds; }

  template <class Function>
  JAX_OPS_DEVICE static Acc by_lane(Acc x, Function function) {
    return function(x);
  }

  // The larger, or `bound` if x is NaN.
  JAX_OPS_DEVICE static Acc max_number(Acc bound, Acc x) { return std::fmax(bound, x); }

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

  JAX_OPS_DEVICE static Acc log(Acc x) { return std::log(x); }
  JAX_OPS_DEVICE static Acc full_exp(Acc x) { return std::exp(x); }

  // Its error grows with x, to a few parts in a million where the result still counts in a sum.
  JAX_OPS_DEVICE static Acc exp(Acc x) {
    if constexpr (sizeof(Acc) == 8) {
      return std::exp(x);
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
