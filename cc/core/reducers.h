// A reducer is the state of a reduction: an `identity`, and a `merge` of two parts. Every level
// (a thread, a warp, a block, a cluster, a second pass, a CPU strip) merges the same states.
#pragma once

#include "core/portable.h"

namespace jax_ops {

// Of a vector, lane by lane.
template <class T>
JAX_OPS_SHARED auto is_finite(T value) {
  return value - value == 0;
}

template <class T, int kCount>
struct alignas(kCount == 2 && sizeof(T) <= 16 ? 2 * sizeof(T) : alignof(T)) Sums {
  T of[kCount];

  JAX_OPS_SHARED static Sums identity() { return {}; }

  JAX_OPS_SHARED void merge(const Sums& other) {
    for (int i = 0; i < kCount; ++i) of[i] += other.of[i];
  }
};

// Welford's state: it never forms E[x²] - E[x]², which cancels when the mean is large.
template <class T>
struct Moments {
  T count;
  T mean;
  T squares;  // Of the deviations from `mean`, summed.

  JAX_OPS_SHARED static Moments identity() { return {}; }

  // The corrected two-pass algorithm, from the sums of d and d² for d = x - guess. The sum of d
  // takes the rounding out of the guess, so that a constant row has exactly its own mean.
  JAX_OPS_SHARED static Moments about(T guess, T count, T inverse_count, T deviations, T squares) {
    if (!is_finite(squares)) return {count, guess, squares};
    const T correction = deviations * inverse_count;
    return {count, guess + correction, max(squares - deviations * correction, T{0})};
  }

  // Chan's update.
  JAX_OPS_SHARED void merge(const Moments& other) {
    if (other.count == 0) return;
    const T share = other.count / (count + other.count);
    const T delta = other.mean - mean;
    squares += other.squares + (delta * share) * (delta * count);
    mean = is_finite(delta) ? mean + delta * share : mean + other.mean;
    count += other.count;
  }
};

}  // namespace jax_ops
