// Norms over an axis that others follow, for any back end. The normalized axis is the row space's
// rows, so statistics have one row, and parameters one column in the accumulator's type.
//
// `Columns` is a few neighbouring columns, which stay close between the passes. It has `Value` for
// one row of them, `load`, `store`, `each(use)` and `sum<n>(terms)` over the rows, `store_once`,
// `rounded` and `inverse_sqrt`. What it may hold has a number: `load_input<n>` for the arrays that
// every pass reads, `parameter<n>`, and `store_across<n>` for a row's sum.
#pragma once

#include "core/reducers.h"
#include "ops/norm/arguments.h"

namespace jax_ops::norm {

template <class Columns, class V = typename Columns::Value, class Acc = typename Columns::Acc>
JAX_OPS_SHARED void forward_down(const Forward& norm, Columns& columns) {
  const auto normalize = [&](auto total_at) {
    const Acc inverse_count = norm.inverse_width.as<Acc>();
    V mean{};
    if (norm.center)
      mean = columns.template sum<1>([&](int row) { return Sums<V, 1>{total_at(row)}; }).of[0] *
             inverse_count;
    // The deviations' own mean takes the rounding out of the first.
    const auto sums = columns.template sum<2>([&](int row) {
      const V deviation = total_at(row) - mean;
      return Sums<V, 2>{deviation, deviation * deviation};
    });
    const V correction = norm.center ? sums.of[0] * inverse_count : V{};
    const V variance = sums.of[1] * inverse_count - columns.finite_or_zero(correction * correction);
    const V inv_std = columns.inverse_sqrt(variance, norm.epsilon.as<Acc>());
    mean += columns.finite_or_zero(correction);
    columns.store_once(norm.mean, mean), columns.store_once(norm.inv_std, inv_std);
    columns.each([&](int row) {
      const V total = total_at(row);
      const Acc weight =
          columns.template parameter<0>(norm.weight, row) + norm.weight_base.as<Acc>();
      if (norm.total) columns.store(norm.total, row, total);
      if (norm.y)
        columns.store(
            norm.y, row,
            (total - mean) * inv_std * weight + columns.template parameter<1>(norm.bias, row));
    });
  };
  if (!norm.residual)
    return normalize([&](int row) { return columns.template load_input<0>(norm.x, row); });
  normalize([&](int row) {
    const V x = columns.template load_input<0>(norm.x, row) +
                columns.template parameter<2>(norm.x_bias, row);
    return columns.rounded(x + columns.template load_input<1>(norm.residual, row),
                           norm.total_dtype);
  });
}

// The parameters' gradients are left in parts: within a group, all the rows of one and then the
// next.
template <bool kDrifts, class Columns, class V = typename Columns::Value,
          class Acc = typename Columns::Acc>
JAX_OPS_SHARED void backward_down(const Backward& norm, Columns& columns) {
  const V mean = columns.statistic(norm.mean), inv_std = columns.statistic(norm.inv_std);
  const auto z_at = [&](int row) {
    return (columns.template load_input<0>(norm.total, row) - mean) * inv_std;
  };
  const auto weight_at = [&](int row) {
    return columns.template parameter<0>(norm.weight, row) + norm.weight_base.as<Acc>();
  };
  using Terms = Sums<V, 2 + kDrifts>;
  const auto sums = columns.template sum<2 + kDrifts>([&](int row) {
    const V g = columns.template load_input<1>(norm.d_y, row) * weight_at(row), z = z_at(row);
    Terms terms{g, g * z};
    if constexpr (kDrifts) terms.of[2] = z;
    return terms;
  });
  const Acc inverse_count = norm.inverse_width.as<Acc>();
  const V mean_g = norm.center ? sums.of[0] * inv_std * inverse_count : V{};
  V constant = mean_g - columns.statistic(norm.d_mean) * inverse_count;
  V slope = (sums.of[1] + columns.statistic(norm.d_inv_std) * inv_std) * inv_std * inverse_count;
  if constexpr (kDrifts) {
    if (norm.center) {
      const V drift = sums.of[2] * inverse_count;
      slope = slope - mean_g * drift;
      constant = constant - drift * slope;
    }
  }
  columns.each([&](int row) {
    const V z = z_at(row), d_y = columns.template load_input<1>(norm.d_y, row);
    V d_x = d_y * inv_std * weight_at(row) - constant - z * slope;
    if (norm.d_total) d_x += columns.load(norm.d_total, row);
    if (norm.d_x) columns.store(norm.d_x, row, d_x);
    if (norm.d_residual) columns.store(norm.d_residual, row, d_x);
    columns.template store_across<0>(norm.d_weight, row, d_y * z);
    columns.template store_across<1>(norm.d_bias, row, d_y);
    columns.template store_across<2>(norm.d_x_bias, row, d_x);
  });
}

}  // namespace jax_ops::norm
