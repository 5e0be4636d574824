// Loops that unroll, and arrays that stay in registers.
#pragma once

#include "gpu/device/vendor.h"

namespace jax_ops::gpu {

template <int kCount, class Use>
JAX_OPS_DEVICE void unrolled(Use use) {
  JAX_OPS_UNROLL
  for (int i = 0; i < kCount; ++i) use(i);
}

// An array in registers, with elementwise arithmetic.
template <class T, int kCount>
struct Fragment {
  T values[kCount];

  template <class Make>
  JAX_OPS_DEVICE static Fragment generate(Make make) {
    Fragment result;
    unrolled<kCount>([&](int i) { result.values[i] = make(i); });
    return result;
  }

  JAX_OPS_DEVICE T& operator[](int i) { return values[i]; }
  JAX_OPS_DEVICE const T& operator[](int i) const { return values[i]; }

#define JAX_OPS_ELEMENTWISE(op)                                  \
  JAX_OPS_DEVICE Fragment operator op(const Fragment& b) const { \
    return generate([&](int i) { return values[i] op b[i]; });   \
  }                                                              \
  JAX_OPS_DEVICE Fragment operator op(T b) const {               \
    return generate([&](int i) { return values[i] op b; });      \
  }                                                              \
  JAX_OPS_DEVICE void operator op## = (const Fragment& b) { *this = *this op b; }

  JAX_OPS_ELEMENTWISE(+)
  JAX_OPS_ELEMENTWISE(-)
  JAX_OPS_ELEMENTWISE(*)
#undef JAX_OPS_ELEMENTWISE

  JAX_OPS_DEVICE T sum() const {
    T total = values[0];
    unrolled<kCount - 1>([&](int i) { total += values[i + 1]; });
    return total;
  }

  // So that a fragment can stand in for a pack whose type is not known.
  JAX_OPS_DEVICE const Fragment& widen() const { return *this; }
  JAX_OPS_DEVICE void keep_packed() {}
};

}  // namespace jax_ops::gpu
