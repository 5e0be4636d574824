// A sum of floats that does not depend on their order, so that threads can add to it at any time.
//
// It is 64-bit integers, one for each four exponents. A float adds its significand, of less than
// 2^27 once it is shifted, to one of them. jax_ops/_src/pairs/exact_sums.py reads the result.
#pragma once

#include "core/portable.h"

namespace jax_ops::pairs {

struct Addend {
  // Its halves count the positive and the negative infinities. NaN counts as both.
  static constexpr int kNotFinite = 64;

  int word;
  int64_t amount;

  JAX_OPS_SHARED static Addend of(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), exponent = bits >> 23 & 255;
    const int32_t fraction = bits & 0x7fffff;
    const bool is_negative = bits >> 31;
    if (exponent == 255)
      return {kNotFinite, int64_t{fraction || is_negative} << 32 | (fraction || !is_negative)};
    const int32_t size = exponent ? (fraction | 1 << 23) << exponent % 4 : 0;
    return {int(exponent / 4), is_negative ? -size : size};
  }
};

}  // namespace jax_ops::pairs
