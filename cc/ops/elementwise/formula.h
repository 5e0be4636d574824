// What an elementwise call computes, q(p(α f(A), β g(B)), γ h(C)), on any back end.
#pragma once

#include "core/dtype.h"
#include "core/unary.h"

namespace jax_ops::elementwise {

constexpr int kMaxTerms = 3;
// Arrays go by number: the result, then the terms' operands, then the scales.
constexpr int kResult = 0, kTiledArrays = 1 + kMaxTerms, kScales = kTiledArrays,
              kArrays = kScales + 1;

// In the order of jax_ops/_src/elementwise/reference.py.
enum class Combine : int { kAdd, kMul, kMax, kMin };

struct Formula {
  int terms;
  Unary unary[kMaxTerms];
  Combine combine[kMaxTerms];  // How each term but the first joins those before it.
  // The scales have the type of the arithmetic, and lie side by side. A call that has none moves
  // bits. In a complex call all the arrays have one type.
  DType dtypes[kArrays];
  char* data[kArrays];

  bool only_moves() const { return !data[kScales]; }
};

// `Math` is as for the reducers, with `map(values, function)` besides.
template <class Math>
struct RealArithmetic {
  using Scale = typename Math::Element;
  using Value = typename Math::Value;

  JAX_OPS_SHARED static Value scaled(Scale scale, Value x) {
    return scale == 0 ? Value{} : scale * x;
  }

  template <int kCount>
  JAX_OPS_SHARED static void apply(Unary unary, Value (&values)[kCount]) {
    visit_unary<Math>(unary, [&](auto function) { Math::map(values, function); });
  }

  JAX_OPS_SHARED static Value extreme(Combine combine, Value a, Value b) {
    return combine == Combine::kMax ? Math::max_or_nan(a, b) : -Math::max_or_nan(-a, -b);
  }
};

template <class T>
struct ComplexArithmetic {
  using Scale = Complex<T>;
  using Value = Complex<T>;

  // A real scale must not mix the parts, or an infinite one would make the other NaN.
  JAX_OPS_SHARED static Value scaled(Scale scale, Value x) {
    if (scale.imaginary != 0) return scale * x;
    return scale.real == 0 ? Value{} : Value{scale.real * x.real, scale.real * x.imaginary};
  }

  template <int kCount>
  JAX_OPS_SHARED static void apply(Unary unary, Value (&values)[kCount]) {
    JAX_OPS_UNROLL
    for (Value& x : values) x = {unary == Unary::kNeg ? -x.real : x.real, -x.imaginary};
  }

  JAX_OPS_SHARED static Value extreme(Combine, Value a, Value) { return a; }  // Never asked for.
};

// Works out kCount values, so that each choice of a function serves that many.
template <class Arithmetic, int kCount, class Load>
JAX_OPS_SHARED void evaluate(const Formula& formula, const char* scales, Load load,
                             typename Arithmetic::Value (&totals)[kCount]) {
  using Value = typename Arithmetic::Value;
  JAX_OPS_ROLLED
  for (int term = 0; term < formula.terms; ++term) {
    const auto scale = reinterpret_cast<const typename Arithmetic::Scale*>(scales)[term];
    Value values[kCount];
    load(1 + term, values);
    if (formula.unary[term] != Unary::kIdentity) Arithmetic::apply(formula.unary[term], values);
    const auto join = [&](auto function) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kCount; ++i)
        totals[i] = function(totals[i], Arithmetic::scaled(scale, values[i]));
    };
    const Combine combine = formula.combine[term];
    if (term == 0) {
      join([](Value, Value b) { return b; });
    } else if (combine == Combine::kAdd) {
      join([](Value a, Value b) { return a + b; });
    } else if (combine == Combine::kMul) {
      join([](Value a, Value b) { return a * b; });
    } else {
      join([&](Value a, Value b) { return Arithmetic::extreme(combine, a, b); });
    }
  }
}

}  // namespace jax_ops::elementwise
