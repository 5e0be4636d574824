// A row that fits a strip is read once, and finds the parameters converted. A wider one is read
// twice, and its strips' statistics are merged in double precision.
#include "ops/norm/cpu_rows.h"

#include "cpu/strip.h"

namespace jax_ops::norm {
namespace {

using namespace cpu::JAX_OPS_ISA;

JAX_OPS_INLINE float square_root(float value) { return __builtin_sqrtf(value); }
JAX_OPS_INLINE double square_root(double value) { return __builtin_sqrt(value); }

// Two passes over the strip for a layer norm. An RMS norm takes its moments about zero.
template <class Acc>
JAX_OPS_INLINE void measure(const Strip<Acc>& strip, const Vector<Acc>* total, bool center,
                            Moments<Acc>* moments) {
  using One = Sums<Vector<Acc>, 1>;
  const Acc count = strip.columns(), inverse_count = 1 / count;
  if (!center) {
    return strip.template sum<1>(
        [&](Cell c) { return One{total[c.index] * total[c.index]}; },
        [&](int row, auto sums) { moments[row] = {count, 0, sums.of[0]}; });
  }
  PerRow<Acc> guess;
  strip.template sum<1>([&](Cell c) { return One{total[c.index]}; },
                        [&](int row, auto sums) { guess[row] = sums.of[0] * inverse_count; });
  const auto deviations = [&](Cell c) {
    const auto deviation = total[c.index] - guess[c.row];
    return Sums<Vector<Acc>, 2>{deviation, deviation * deviation};
  };
  strip.template sum<2>(deviations, [&](int row, auto sums) {
    moments[row] = Moments<Acc>::about(guess[row], count, inverse_count, sums.of[0], sums.of[1]);
  });
}

template <class Acc>
[[gnu::noinline]] void drop(const Dropout& dropout, const GroupRows& seeds, const Strip<Acc>& strip,
                            Vector<Acc>* buffer) {
  strip.for_each([&](Cell c) {
    const uint32_t bits =
        dropout.keeps(seeds.load<Seed>(strip.row_of(c)), strip.column_of(c), kLanes<Acc>);
    Vector<Acc> kept;
    for (int lane = 0; lane < kLanes<Acc>; ++lane) kept[lane] = bits >> lane & 1;
    buffer[c.index] = kept != 0 ? buffer[c.index] * dropout.factor.as<Acc>() : Vector<Acc>{};
  });
}

// `each_strip(use)` calls `use(strip)` with the smoothed result in `y`.
template <class Acc, class EachStrip>
[[gnu::noinline]] void quantize(const Forward& norm, uint32_t group, int64_t first, int rows,
                                const Vector<Acc>* y, EachStrip each_strip) {
  using V = Vector<Acc>;
  const Quantized& quantized = norm.quantized;
  PerRow<Acc> largest = {};
  PerRow<float> inverse;
  each_strip(true, [&](const Strip<Acc>& strip) {
    const auto magnitude = [&](Cell c) { return y[c.index] < 0 ? -y[c.index] : y[c.index]; };
    strip.largest(magnitude, [&](int row, Acc top) { largest[row] = max(largest[row], top); });
    // The maximum passes over NaN.
    strip.template sum<1>(
        [&](Cell c) { return Sums<V, 1>{y[c.index] != y[c.index] ? y[c.index] : V{}}; },
        [&](int row, auto nan) { largest[row] += nan.of[0]; });
  });
  for (int row = 0; row < rows; ++row) {
    const float scale = quantized.scale_for(largest[row]);
    GroupRows(quantized.scales, norm.space, group).store(first + row, scale),
        inverse[row] = 1 / scale;
  }
  if (!quantized.values) return;
  each_strip(false, [&](const Strip<Acc>& strip) {
    quantized.visit_format([&](auto format) {
      strip.each_byte_vector(
          {quantized.values, norm.space, group}, [&](Cell c, char* at, int count) {
            const auto scaled =
                __builtin_convertvector(y[c.index], Vector<float, kLanes<Acc>>) * inverse[c.row];
            Vector<uint32_t, kLanes<Acc>> codes;
            for (int lane = 0; lane < kLanes<Acc>; ++lane) codes[lane] = format.round(scaled[lane]);
            store_bytes(at, __builtin_convertvector(codes, Vector<uint8_t, kLanes<Acc>>), count);
          });
    });
  });
}

template <class Acc>
[[gnu::flatten]] void forward_rows(const Forward& norm, const RowRange& range) {
  using V = Vector<Acc>;
  const auto rows_of = [&](const RowView& view) {
    return GroupRows(view, norm.space, range.group);
  };
  const auto x = rows_of(norm.x), residual = rows_of(norm.residual), x_bias = rows_of(norm.x_bias);
  const auto y_out = rows_of(norm.y), total_out = rows_of(norm.total);
  const auto mean_out = rows_of(norm.mean), inv_std_out = rows_of(norm.inv_std);
  const int64_t width = norm.space.width, strip_rows = Strip<Acc>::rows_for(width);
  const bool fits = width <= Strip<Acc>::kColumns;
  StripBuffer<Acc> total, weight, bias;
  PerRow<Moments<Acc>> moments;
  PerRow<Acc> inv_std;

  const auto load_total = [&](const Strip<Acc>& strip) {
    if (residual && residual.dtype == x.dtype && !x_bias && !norm.dropout)
      return strip.add_and_round(x, residual, total, total_out);
    const auto add = [&](Cell c, V value) { total[c.index] += value; };
    strip.read(x, [&](Cell c, V value) { total[c.index] = value; });
    if (x_bias) strip.read(x_bias, add);
    if (norm.dropout) drop(norm.dropout, rows_of(norm.dropout.seeds), strip, total);
    if (residual) strip.read(residual, add), strip.round(total, total_out);
  };

  for (int64_t first = range.begin; first < range.end; first += strip_rows) {
    const int rows = min(strip_rows, range.end - first);
    auto merged = Moments<double>::identity();
    for (int64_t column = 0; column < width; column += Strip<Acc>::kColumns) {
      const Strip<Acc> strip(first, rows, column, width);
      load_total(strip);
      measure(strip, total, norm.center, moments);
      if (!fits) merged.merge({moments->count, moments->mean, moments->squares});
    }
    if (!fits) *moments = {Acc(merged.count), Acc(merged.mean), Acc(merged.squares)};

    for (int row = 0; row < rows; ++row) {
      inv_std[row] = 1 / square_root(moments[row].squares * norm.inverse_width.as<Acc>() +
                                     norm.epsilon.as<Acc>());
      mean_out.store(first + row, moments[row].mean);
      inv_std_out.store(first + row, inv_std[row]);
    }

    const auto prepare = [&](const Strip<Acc>& strip) {
      if (!fits) load_total(strip);
      if (fits && first != range.begin) return;
      strip.load_parameter(rows_of(norm.weight), norm.weight_base.as<Acc>(), weight);
      strip.load_parameter(rows_of(norm.bias), 0, bias);
    };
    const auto y = [&](Cell c) {
      return (total[c.index] - moments[c.row].mean) * inv_std[c.row] * weight[c.across] +
             bias[c.across];
    };
    for (int64_t column = 0; y_out && column < width; column += Strip<Acc>::kColumns) {
      const Strip<Acc> strip(first, rows, column, width);
      prepare(strip);
      strip.write(y_out, y);
    }
    if (!norm.quantized) continue;
    quantize<Acc>(norm, range.group, first, rows, total, [&](bool is_first_pass, auto use) {
      for (int64_t column = 0; column < width; column += Strip<Acc>::kColumns) {
        const Strip<Acc> strip(first, rows, column, width);
        if (is_first_pass || !fits) {
          prepare(strip);
          strip.for_each([&](Cell c) { total[c.index] = y(c); });
          if (const auto smooth = rows_of(norm.quantized.smooth))
            strip.read(smooth, [&](Cell c, V value) { total[c.index] *= value; });
        }
        use(strip);
      }
    });
  }
}

template <class Acc>
[[gnu::flatten]] void backward_rows(const Backward& norm, const RowRange& range, int64_t slot) {
  using V = Vector<Acc>;
  const auto rows_of = [&](const RowView& view) {
    return GroupRows(view, norm.space, range.group);
  };
  const auto total = rows_of(norm.total), d_y = rows_of(norm.d_y), d_total = rows_of(norm.d_total);
  const auto means = rows_of(norm.mean), inv_stds = rows_of(norm.inv_std);
  const auto d_means = rows_of(norm.d_mean), d_inv_stds = rows_of(norm.d_inv_std);
  const auto d_x_out = rows_of(norm.d_x), d_residual_out = rows_of(norm.d_residual);
  const int64_t width = norm.space.width, strip_rows = Strip<Acc>::rows_for(width);
  const bool fits = width <= Strip<Acc>::kColumns;
  const auto cleared = [&](const RowView& view) {
    void* row =
        view ? __builtin_memset(view.at(norm.space, range.group, slot), 0, width * sizeof(Acc))
             : nullptr;
    return static_cast<Acc*>(row);
  };
  Acc *d_weight = cleared(norm.d_weight), *d_bias = cleared(norm.d_bias),
      *d_x_bias = cleared(norm.d_x_bias);
  StripBuffer<Acc> z, d, weight;  // `d` is first d_y, then d_x.
  PerRow<Acc> mean, inv_std;
  PerRow<Sums<double, 2>> sums;
  PerRow<double> sum_z;
  PerRow<Projection<Acc>> along;

  // A mean within a deviation of 0 is rounded no more than the elements are.
  const auto is_far = [&](int row) { return __builtin_fabs(mean[row] * inv_std[row]) > 1; };

  for (int64_t first = range.begin; first < range.end; first += strip_rows) {
    const int rows = min(strip_rows, range.end - first);
    bool drifts = false;
    for (int row = 0; row < rows; ++row) {
      mean[row] = means.template load<Acc>(first + row);
      inv_std[row] = inv_stds.template load<Acc>(first + row);
      sums[row] = {}, sum_z[row] = 0;
      drifts |= is_far(row);
    }
    drifts &= norm.drifts();
    const auto load = [&](const Strip<Acc>& strip) {
      if (!fits || first == range.begin)
        strip.load_parameter(rows_of(norm.weight), norm.weight_base.as<Acc>(), weight);
      strip.read(total,
                 [&](Cell c, V value) { z[c.index] = (value - mean[c.row]) * inv_std[c.row]; });
      if (!d_y) return strip.for_each([&](Cell c) { d[c.index] = V{}; });
      strip.read(d_y, [&](Cell c, V value) { d[c.index] = value; });
    };
    const auto g = [&](Cell c) { return d[c.index] * weight[c.across]; };
    const auto current = [&](Cell c) { return d[c.index]; };

    for (int64_t column = 0; column < width; column += Strip<Acc>::kColumns) {
      const Strip<Acc> strip(first, rows, column, width);
      load(strip);
      strip.accumulate(d_weight, [&](Cell c) { return d[c.index] * z[c.index]; });
      strip.accumulate(d_bias, current);
      strip.template sum<2>([&](Cell c) { return Sums<V, 2>{g(c), g(c) * z[c.index]}; },
                            [&](int row, auto part) { sums[row].merge({part.of[0], part.of[1]}); });
      if (!drifts) continue;
      strip.template sum<1>([&](Cell c) { return Sums<V, 1>{z[c.index]}; },
                            [&](int row, auto part) { sum_z[row] += part.of[0]; });
    }

    for (int row = 0; row < rows; ++row) {
      along[row] = Projection<Acc>::of(norm, sums[row].of[0] * inv_std[row], sums[row].of[1],
                                       inv_std[row], d_means.template load<Acc>(first + row),
                                       d_inv_stds.template load<Acc>(first + row));
    }
    for (int row = 0; drifts && row < rows; ++row) {
      if (is_far(row)) along[row].remove_drift(norm, sums[row].of[0] * inv_std[row], sum_z[row]);
    }

    for (int64_t column = 0; column < width; column += Strip<Acc>::kColumns) {
      const Strip<Acc> strip(first, rows, column, width);
      if (!fits) load(strip);
      strip.for_each([&](Cell c) {
        d[c.index] =
            g(c) * inv_std[c.row] - along[c.row].constant - z[c.index] * along[c.row].slope;
      });
      if (d_total) strip.read(d_total, [&](Cell c, V value) { d[c.index] += value; });
      strip.write(d_residual_out, current);
      if (norm.dropout) drop(norm.dropout, rows_of(norm.dropout.seeds), strip, d);
      strip.write(d_x_out, current);
      strip.accumulate(d_x_bias, current);
    }
  }
}

template <class Acc>
void sum_slots_of(const GroupRows& partials, const GroupRows& result, int64_t slots, int64_t column,
                  int64_t end) {
  const Strip<Acc> columns(0, 1, column, end);
  StripBuffer<Acc> sum;
  columns.for_each([&](Cell c) { sum[c.index] = Vector<Acc>{}; });
  for (int64_t slot = 0; slot < slots; ++slot) {
    Strip<Acc>(slot, 1, column, end).read(partials, [&](Cell c, auto value) {
      sum[c.index] += value;
    });
  }
  columns.write(result, [&](Cell c) { return sum[c.index]; });
}

}  // namespace

template <>
void CpuRows<kIsa>::forward(const Forward& norm, const RowRange& range) {
  (norm.total_dtype == DType::kFloat64 ? forward_rows<double> : forward_rows<float>)(norm, range);
}

template <>
void CpuRows<kIsa>::backward(const Backward& norm, const RowRange& range, int64_t slot) {
  (norm.total_dtype == DType::kFloat64 ? backward_rows<double> : backward_rows<float>)(norm, range,
                                                                                       slot);
}

template <>
void CpuRows<kIsa>::sum_slots(const RowSpace& space, const RowView& partials, const RowView& result,
                              uint32_t group, int64_t slots, int64_t column, int64_t end) {
  const auto sum = partials.dtype == DType::kFloat64 ? sum_slots_of<double> : sum_slots_of<float>;
  sum({partials, space, group}, {result, space, group}, slots, column, end);
}

}  // namespace jax_ops::norm
