// The arithmetic that the reducers ask for, on vectors.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace jax_ops::cpu::JAX_OPS_ISA {

template <class Acc>
struct VectorMath {
  using Element = Acc;
  using Value = Vector<Acc>;
  using Index = decltype(Value{} < Value{});  // Integers as wide as the values.
  static constexpr Acc kLargest = std::numeric_limits<Acc>::max();
  static constexpr Acc kInfinity = std::numeric_limits<Acc>::infinity();

  JAX_OPS_INLINE static Value splat(Acc value) { return value - Value{}; }

  template <class Function>
  JAX_OPS_INLINE static Value by_lane(Value x, Function function) {
    for (int lane = 0; lane < kLanes<Acc>; ++lane) x[lane] = function(x[lane]);
    return x;
  }

  JAX_OPS_INLINE static Value max_number(Value bound, Value x) { return x > bound ? x : bound; }
  JAX_OPS_INLINE static bool any(Index holds) { return any_lane(holds); }
  JAX_OPS_INLINE static Value max_or_nan(Value a, Value b) { return b != b ? b : b > a ? b : a; }
  JAX_OPS_INLINE static Value divide(Value a, Value b) { return a / b; }

  // For x below 88, or infinite, or NaN.
  JAX_OPS_INLINE static Value exp(Value x) {
    if constexpr (sizeof(Acc) == 8) {
      return by_lane(x, [](Acc x) { return __builtin_exp(x); });
    } else {
      const auto [series, exponent] = split_exp(x);
      return x < -87 ? Value{} : x > 88 ? x : series * power_of_two(exponent);
    }
  }

  // For any x. Two factors reach the powers that one float cannot be.
  JAX_OPS_INLINE static Value full_exp(Value x) {
    if constexpr (sizeof(Acc) == 8) {
      return exp(x);
    } else {
      const auto [series, exponent] = split_exp(x < -110 ? splat(-110) : x > 90 ? splat(90) : x);
      return series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
    }
  }

  // Subnormal numbers count as 0, as they do on XLA's threads.
  JAX_OPS_INLINE static Value log(Value x) {
    if constexpr (sizeof(Acc) == 8) {
      return by_lane(x, [](Acc x) { return __builtin_log(x); });
    } else {
      // x = m 2^n with m within a factor of √2 of 1, and log m = 2 atanh((m - 1) / (m + 1)).
      const Index exponent = Index(Vector<uint32_t>(x) - 0x3f3504f3) >> 23;
      const Value m = Value(Vector<uint32_t>(x) - (Vector<uint32_t>(exponent) << 23));
      const Value n = __builtin_convertvector(exponent, Value), s = (m - 1) / (m + 1), z = s * s;
      const Value rest = s * z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
      const Value found = n * kLn2High + (2 * s + (rest + n * kLn2Low));
      const Value below = x < 0 ? splat(__builtin_nanf("")) : splat(-kInfinity);
      return x < std::numeric_limits<float>::min() ? below : x < kInfinity ? found : x;
    }
  }

 private:
  static constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

  struct SplitExp {
    Value series;
    Index exponent;
  };

  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves it in the low bits.
  JAX_OPS_INLINE static SplitExp split_exp(Value x) {
    const Value anchored = x * 1.44269504f + 0x1.8p23f, n = anchored - 0x1.8p23f;
    const Value r = (x - n * kLn2High) - n * kLn2Low;
    return {1 + r * (1 + r * (1.f / 2 +
                              r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)))))),
            Index(Vector<uint32_t>(anchored) - 0x4b400000)};
  }

  JAX_OPS_INLINE static Value power_of_two(Index n) {
    return Value((Vector<uint32_t>(n) + 127) << 23);
  }
};

}  // namespace jax_ops::cpu::JAX_OPS_ISA
