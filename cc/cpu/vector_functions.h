// The further functions that a formula over pairs is likely to call, on vectors. In double
// precision most are the C library's, a lane at a time.
#pragma once

#include <math.h>

#include "core/unary.h"
#include "cpu/vector_math.h"

namespace jax_ops::cpu::JAX_OPS_ISA {

template <class Acc>
struct VectorFunctions : VectorMath<Acc> {
  using Base = VectorMath<Acc>;
  using Base::by_lane, Base::full_exp, Base::kInfinity, Base::kIsDouble, Base::splat;
  using typename Base::Bits, typename Base::Index, typename Base::Value;

  JAX_OPS_INLINE static Value multiply_add(Value a, Value b, Value c) { return a * b + c; }
  JAX_OPS_INLINE static Value abs(Value x) { return Value(Bits(x) & ~Bits(-Value{})); }
  JAX_OPS_INLINE static Value inverse_sqrt(Value x) { return 1 / sqrt(x); }

  JAX_OPS_INLINE static Value exp2(Value x) {
    return by_lane(x, [](Acc x) { return ::exp2(x); });
  }

  JAX_OPS_INLINE static Value sqrt(Value x) {
#if defined(__AVX512BW__)
    return kIsDouble ? Value(_mm512_sqrt_pd(__m512d(x))) : Value(_mm512_sqrt_ps(__m512(x)));
#elif defined(__AVX2__)
    return kIsDouble ? Value(_mm256_sqrt_pd(__m256d(x))) : Value(_mm256_sqrt_ps(__m256(x)));
#else
    return by_lane(x, [](Acc x) { return ::sqrt(x); });
#endif
  }

  // The quotient undoes the rounding of 1 + x.
  JAX_OPS_INLINE static Value log1p(Value x) {
    const Value sum = 1 + x;
    return sum == 1 || sum == kInfinity ? x : Base::log(sum) * (x / (sum - 1));
  }

  JAX_OPS_INLINE static Value expm1(Value x) {
    const auto coefficient = [](int k) { return Base::inverse_factorial(k + 1); };
    const Value near = x * Base::template series<kIsDouble ? 15 : 8>(x, coefficient);
    return abs(x) < Acc(0.5) ? near : full_exp(x) - 1;
  }

  JAX_OPS_INLINE static Value sin(Value x) {
    return is_reducible(x) ? sine(x, 0) : by_lane(x, [](Acc x) { return ::sin(x); });
  }

  JAX_OPS_INLINE static Value cos(Value x) {
    return is_reducible(x) ? sine(x, 1) : by_lane(x, [](Acc x) { return ::cos(x); });
  }

  JAX_OPS_INLINE static Value rough_tanh(Value x) { return Tanh<VectorFunctions>{}(x); }

  JAX_OPS_INLINE static Value erf(Value x) {
    if constexpr (kIsDouble) return by_lane(x, [](Acc x) { return ::erf(x); });
    const auto coefficient = [](int k) { return Base::inverse_factorial(k) / (2 * k + 1); };
    const Value near = Acc(1.1283791670955126) * x * Base::template series<8>(-x * x, coefficient);
    return abs(x) < Acc(0.75) ? near : 1 - erfc(x);
  }

  // erfc(z) = t exp(p(t) - z²) for t = 2 / (2 + z). The polynomial is a least-squares fit, within
  // 6e-8 wherever the result is a normal float.
  JAX_OPS_INLINE static Value erfc(Value x) {
    if constexpr (kIsDouble) return by_lane(x, [](Acc x) { return ::erfc(x); });
    const Value t = 2 / (2 + abs(x));
    const Value fit = Base::template series<10>(t, [](int k) {
      constexpr double kFit[] = {-1.26547391,   0.99916892,   0.381963039, 0.0572494782,
                                 -0.0660341636, 0.0475127419, -0.85187533, 1.27435121,
                                 -0.731051634,  0.154189697};
      return kFit[k];
    });
    const Value tail = t * full_exp(fit - x * x);
    return x < 0 ? 2 - tail : tail;
  }

 private:
  JAX_OPS_INLINE static bool is_reducible(Value x) {
    return !kIsDouble && !any_lane(abs(x) > 8192);
  }

  // Of x plus some quarter turns. The first two parts of π / 2 have exact multiples.
  JAX_OPS_INLINE static Value sine(Value x, int quarters) {
    const Value anchored = x * Acc(0.6366197723675814) + Base::kRounder;
    const Value n = anchored - Base::kRounder;
    const Value r = x - n * Acc(1.5703125) - n * Acc(0x1.fb4p-12) - n * Acc(7.549789954891882e-8);
    const auto odd = [](int k) { return Base::inverse_factorial(2 * k + 1); };
    const auto even = [](int k) { return Base::inverse_factorial(2 * k); };
    const Index turns = Index(anchored) + quarters;
    const Value found = (turns & 1) != 0 ? Base::template series<6>(-r * r, even)
                                         : r * Base::template series<5>(-r * r, odd);
    return (turns & 2) != 0 ? -found : found;
  }
};

}  // namespace jax_ops::cpu::JAX_OPS_ISA
