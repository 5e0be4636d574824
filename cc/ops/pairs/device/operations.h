// The one table of the scalar operations that a body may have. A GPU's kernel calls them on
// numbers, and the CPU's interpreter on vectors. Python reads their names from the module; those
// that JAX has a primitive for bear its name, and do what XLA does for it.
#pragma once

#include "core/unary.h"

#define JAX_OPS_BY_LANE(function) Math::by_lane(a, [](auto x) { return ::function(x); })
#define JAX_OPS_BY_LANES(function) \
  Math::by_lanes(a, b, [](auto x, auto y) { return ::function(x, y); })

// X(name, how many of a, b and c it takes, its value).
// clang-format off
#define JAX_OPS_COMPARISONS(X) \
  X(eq, 2, a == b) X(ne, 2, a != b) X(lt, 2, a < b) X(le, 2, a <= b)

#define JAX_OPS_FLOAT_OPERATIONS(X) \
  JAX_OPS_COMPARISONS(X) \
  X(add, 2, a + b) X(sub, 2, a - b) X(mul, 2, a * b) X(div, 2, a / b) \
  X(multiply_add, 3, Math::multiply_add(a, b, c)) \
  X(abs, 1, Math::abs(a)) X(max, 2, Math::max_or_nan(a, b)) X(min, 2, -Math::max_or_nan(-a, -b)) \
  X(sqrt, 1, Math::sqrt(a)) X(rsqrt, 1, Math::inverse_sqrt(a)) X(cbrt, 1, JAX_OPS_BY_LANE(cbrt)) \
  X(exp, 1, Math::full_exp(a)) X(exp2, 1, Math::exp2(a)) X(expm1, 1, Math::expm1(a)) \
  X(log, 1, Math::log(a)) X(log1p, 1, Math::log1p(a)) X(pow, 2, JAX_OPS_BY_LANES(pow)) \
  X(logistic, 1, Sigmoid<Math>{}(a)) X(tanh, 1, Tanh<Math>{}(a)) X(rough_tanh, 1, Math::rough_tanh(a)) \
  X(erf, 1, Math::erf(a)) X(erfc, 1, Math::erfc(a)) X(lgamma, 1, JAX_OPS_BY_LANE(lgamma)) \
  X(sin, 1, Math::sin(a)) X(cos, 1, Math::cos(a)) X(tan, 1, JAX_OPS_BY_LANE(tan)) \
  X(asin, 1, JAX_OPS_BY_LANE(asin)) X(acos, 1, JAX_OPS_BY_LANE(acos)) \
  X(atan, 1, JAX_OPS_BY_LANE(atan)) X(atan2, 2, JAX_OPS_BY_LANES(atan2)) \
  X(sinh, 1, JAX_OPS_BY_LANE(sinh)) X(cosh, 1, JAX_OPS_BY_LANE(cosh)) \
  X(asinh, 1, JAX_OPS_BY_LANE(asinh)) X(acosh, 1, JAX_OPS_BY_LANE(acosh)) \
  X(atanh, 1, JAX_OPS_BY_LANE(atanh)) X(rem, 2, JAX_OPS_BY_LANES(fmod)) \
  X(floor, 1, JAX_OPS_BY_LANE(floor)) X(ceil, 1, JAX_OPS_BY_LANE(ceil)) \
  X(round_to_even, 1, JAX_OPS_BY_LANE(rint)) X(round_away, 1, JAX_OPS_BY_LANE(round)) \
  X(to_integer, 1, Math::to_integer(a)) X(to_bits, 1, Math::to_bits(a))

// Integers are signed, and wrap. The bitwise operations also serve booleans.
#define JAX_OPS_INTEGER_OPERATIONS(X) \
  JAX_OPS_COMPARISONS(X) \
  X(add, 2, V(Math::bits(a) + Math::bits(b))) X(sub, 2, V(Math::bits(a) - Math::bits(b))) \
  X(mul, 2, V(Math::bits(a) * Math::bits(b))) \
  X(div, 2, b == 0 ? V{} - 1 : b == -1 ? V(-Math::bits(a)) : a / divisor(b)) \
  X(rem, 2, b == 0 ? a : a % divisor(b)) \
  X(max, 2, a < b ? b : a) X(min, 2, b < a ? b : a) \
  X(bitwise_and, 2, V(a & b)) X(bitwise_or, 2, V(a | b)) X(bitwise_xor, 2, V(a ^ b)) \
  X(shift_left, 2, is_shift<Math>(b) ? V(Math::bits(a) << Math::bits(b & Math::kLastBit)) : V{}) \
  X(shift_right_logical, 2, is_shift<Math>(b) ? V(Math::bits(a) >> Math::bits(b & Math::kLastBit)) : V{}) \
  X(shift_right_arithmetic, 2, a >> (is_shift<Math>(b) ? b : V{} + Math::kLastBit)) \
  X(to_float, 1, Math::to_float(a)) X(from_bits, 1, Math::from_bits(a))
// clang-format on

namespace jax_ops::pairs {

// Adds what the table needs of integers to the arithmetic on floats, for numbers or for vectors.
// `Convert<To>::of` converts, and `Unsigned` is `Integer` without its sign.
template <class Floats, class Integer, class Unsigned, template <class> class Convert, int kBits>
struct Arithmetic : Floats {
  using Value = typename Floats::Value;
  static constexpr int kLastBit = kBits - 1;

  JAX_OPS_SHARED static Unsigned bits(Integer a) { return Unsigned(a); }
  JAX_OPS_SHARED static Value to_float(Integer a) { return Convert<Value>::of(a); }

  using FloatBits =
      Conditional<sizeof(Value) == 4, int32_t, Conditional<sizeof(Value) == 8, int64_t, Integer>>;
  JAX_OPS_SHARED static Integer to_bits(Value a) { return bit_cast<FloatBits>(a); }
  JAX_OPS_SHARED static Value from_bits(Integer a) { return bit_cast<Value>(FloatBits(a)); }

  // It saturates, and NaN gives 0.
  JAX_OPS_SHARED static Integer to_integer(Value a) {
    constexpr typename Floats::Element kLimit = uint64_t{1} << kLastBit;
    const Integer lowest = Integer((Unsigned{} + 1) << kLastBit);
    const Integer near = Convert<Integer>::of(Floats::abs(a) < kLimit ? a : Value{});
    return a >= kLimit ? ~lowest : a <= -kLimit ? lowest : near;
  }
};

template <class V>
JAX_OPS_SHARED V divisor(V b) {
  return b == 0 || b == -1 ? V{} + 1 : b;
}

template <class Math, class V>
JAX_OPS_SHARED auto is_shift(V b) {
  return b >= 0 && b <= Math::kLastBit;
}

#define JAX_OPS_DEFINE(name, arity, value)                                              \
  template <class Math, class V>                                                        \
  JAX_OPS_SHARED auto name(V a, [[maybe_unused]] V b = {}, [[maybe_unused]] V c = {}) { \
    return value;                                                                       \
  }
namespace floats {
JAX_OPS_FLOAT_OPERATIONS(JAX_OPS_DEFINE)
}
namespace integers {
JAX_OPS_INTEGER_OPERATIONS(JAX_OPS_DEFINE)
}
#undef JAX_OPS_DEFINE

}  // namespace jax_ops::pairs
