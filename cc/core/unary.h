// The unary functions that operations take by name, in the order of jax_ops/_src/core/unary.py.
#pragma once

#include "core/portable.h"

#ifndef JAX_OPS_RUN_TIME
#include <math.h>
#endif

namespace jax_ops {

// clang-format off
enum class Unary : int {
  kIdentity, kSqrt, kRelu, kConj, kReciprocal, kSigmoid, kTanh, kExp, kLog, kAbs, kNeg, kSin, kCos,
  kTan, kSinh, kCosh, kAsin, kAcos, kAtan, kAsinh, kAcosh, kAtanh, kCeil, kFloor, kSquare, kGelu,
  kSilu, kSoftplus, kCount
};
// clang-format on

// `Math` is as for the reducers. The usual activations are written in it, so that they vectorize.
template <class Math, class V = typename Math::Value>
struct Relu {
  JAX_OPS_SHARED V operator()(V x) const { return x < 0 ? V{} : x; }
};

template <class Math, class V = typename Math::Value>
struct Sigmoid {
  JAX_OPS_SHARED V operator()(V x) const {
    const V small = Math::exp(x < 0 ? x : -x);
    return Math::divide(x < 0 ? small : Math::splat(1), 1 + small);
  }
};

// The tanh form, through (1 + tanh(u)) / 2 = sigmoid(2u).
template <class Math, class V = typename Math::Value, class T = typename Math::Element>
struct Gelu {
  JAX_OPS_SHARED V operator()(V x) const {
    constexpr double kSlope = 1.5957691216057308;
    return x * Sigmoid<Math>{}(x * (T(kSlope) + T(kSlope * 0.044715) * (x * x)));
  }
};

template <class Math, class V = typename Math::Value, class T = typename Math::Element>
struct Tanh {
  JAX_OPS_SHARED V operator()(V x) const {
    if constexpr (sizeof(T) == 8) {
      return Math::by_lane(x, [](T x) { return tanh(x); });
    } else {  // The quotient would cancel near 0, where the series takes over.
      const V square = x * x, small = Math::exp(x < 0 ? 2 * x : -2 * x);
      const V far = Math::divide(x < 0 ? small - 1 : 1 - small, 1 + small);
      const V series =
          T(-1. / 3) + square * (T(2. / 15) + square * (T(-17. / 315) + square * T(62. / 2835)));
      return square < T(0.0625) ? x + x * square * series : far;
    }
  }
};

// Calls `use` with the function, so that a loop inside `use` does not choose again for each
// element.
template <class Math, class Use>
JAX_OPS_SHARED void visit_unary(Unary function, Use use) {
  using V = typename Math::Value;
  using T = typename Math::Element;
  const auto by_lane = [&](auto scalar) { use([=](V x) { return Math::by_lane(x, scalar); }); };
  switch (function) {
    case Unary::kRelu: return use(Relu<Math>{});
    case Unary::kReciprocal: return use([](V x) { return 1 / x; });
    case Unary::kAbs: return use([](V x) { return x <= 0 ? 0 - x : x; });
    case Unary::kNeg: return use([](V x) { return -x; });
    case Unary::kSquare: return use([](V x) { return x * x; });
    case Unary::kSigmoid: return use(Sigmoid<Math>{});
    case Unary::kSilu: return use([](V x) { return x * Sigmoid<Math>{}(x); });
    case Unary::kGelu: return use(Gelu<Math>{});
    case Unary::kTanh: return use(Tanh<Math>{});
    case Unary::kSqrt: return by_lane([](T x) { return sqrt(x); });
    case Unary::kExp: return use([](V x) { return Math::full_exp(x); });
    case Unary::kLog: return use([](V x) { return Math::log(x); });
    case Unary::kSin: return by_lane([](T x) { return sin(x); });
    case Unary::kCos: return by_lane([](T x) { return cos(x); });
    case Unary::kTan: return by_lane([](T x) { return tan(x); });
    case Unary::kSinh: return by_lane([](T x) { return sinh(x); });
    case Unary::kCosh: return by_lane([](T x) { return cosh(x); });
    case Unary::kAsin: return by_lane([](T x) { return asin(x); });
    case Unary::kAcos: return by_lane([](T x) { return acos(x); });
    case Unary::kAtan: return by_lane([](T x) { return atan(x); });
    case Unary::kAsinh: return by_lane([](T x) { return asinh(x); });
    case Unary::kAcosh: return by_lane([](T x) { return acosh(x); });
    case Unary::kAtanh: return by_lane([](T x) { return atanh(x); });
    case Unary::kCeil: return by_lane([](T x) { return ceil(x); });
    case Unary::kFloor: return by_lane([](T x) { return floor(x); });
    case Unary::kSoftplus:
      return by_lane([](T x) { return (x < 0 ? T{0} : x) + log1p(exp(-fabs(x))); });
    default: return;  // The identity, and the conjugate of a real number.
  }
}

}  // namespace jax_ops
