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

  template <class Function>
  JAX_OPS_INLINE static Value by_lanes(Value x, Value y, Function function) {
    for (int lane = 0; lane < kLanes<Acc>; ++lane) x[lane] = function(x[lane], y[lane]);
    return x;
  }

  JAX_OPS_INLINE static Value max_number(Value bound, Value x) { return x > bound ? x : bound; }
  JAX_OPS_INLINE static bool any(Index holds) { return any_lane(holds); }
  JAX_OPS_INLINE static Value max_or_nan(Value a, Value b) { return b != b ? b : b > a ? b : a; }
  JAX_OPS_INLINE static Value divide(Value a, Value b) { return a / b; }

  // For x below 88, or infinite, or NaN.
  JAX_OPS_INLINE static Value exp(Value x) {
    if constexpr (kIsDouble) {
      return full_exp(x);
    } else {
      const auto [series, exponent] = split_exp(x);
      return x < -87 ? Value{} : x > 88 ? x : series * power_of_two(exponent);
    }
  }

  // For any x. Two factors reach the powers that one float cannot be.
  JAX_OPS_INLINE static Value full_exp(Value x) {
    constexpr Acc kLow = kIsDouble ? -750 : -110, kHigh = kIsDouble ? 711 : 90;
    const Value above = kLow > x ? splat(kLow) : x;
    const auto [series, exponent] = split_exp(kHigh < above ? splat(kHigh) : above);
    return series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
  }

  // Subnormal numbers count as 0, as they do on XLA's threads.
  JAX_OPS_INLINE static Value log(Value x) {
    // x = m 2^n with m within a factor of √2 of 1, and log m = 2 atanh((m - 1) / (m + 1)).
    const Index exponent = Index(Bits(x) - Bits(splat(0.7071067811865476))) >> kFractionBits;
    const Value m = Value(Bits(x) - (Bits(exponent) << kFractionBits));
    const Value n = __builtin_convertvector(exponent, Value), s = (m - 1) / (m + 1), z = s * s;
    const Value rest =
        s * z * series<kIsDouble ? 10 : 4>(z, [](int k) { return 2. / (2 * k + 3); });
    const Value found = n * kLn2High + (2 * s + (rest + n * kLn2Low));
    const Value below = x < 0 ? splat(__builtin_nanf("")) : splat(-kInfinity);
    return x < std::numeric_limits<Acc>::min() ? below : x < kInfinity ? found : x;
  }

 protected:
  static constexpr bool kIsDouble = sizeof(Acc) == 8;
  static constexpr int kFractionBits = kIsDouble ? 52 : 23;
  using Bits = Vector<std::conditional_t<kIsDouble, uint64_t, uint32_t>>;
  // Adding it rounds a number to an integer, and leaves that in the low bits.
  static constexpr Acc kRounder = kIsDouble ? 0x1.8p52 : 0x1.8p23;

  static constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }

  // The sum of coefficient(k) x^k over the first kTerms.
  template <int kTerms, int kFirst = 0, class Coefficient>
  JAX_OPS_INLINE static Value series(Value x, Coefficient coefficient) {
    constexpr Acc kOwn = coefficient(kFirst);
    if constexpr (kFirst + 1 == kTerms) {
      return splat(kOwn);
    } else {
      return kOwn + x * series<kTerms, kFirst + 1>(x, coefficient);
    }
  }

 private:
  // The first has few enough bits that its multiples are exact.
  static constexpr Acc kLn2High = 0.693359375, kLn2Low = -2.1219444005469057e-4;

  struct SplitExp {
    Value series;
    Index exponent;
  };

  // x = n ln 2 + r.
  JAX_OPS_INLINE static SplitExp split_exp(Value x) {
    const Value anchored = x * Acc(1.4426950408889634) + kRounder, n = anchored - kRounder;
    const Value r = (x - n * kLn2High) - n * kLn2Low;
    return {series<kIsDouble ? 14 : 7>(r, [](int k) { return inverse_factorial(k); }),
            Index(Bits(anchored) - Bits(splat(kRounder)))};
  }

  JAX_OPS_INLINE static Value power_of_two(Index n) {
    return Value((Bits(n) << kFractionBits) + Bits(splat(1)));
  }
};

}  // namespace jax_ops::cpu::JAX_OPS_ISA
