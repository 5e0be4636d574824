// The online softmax: each row's running maximum, its sum of exponentials, and the sum of those
// times the columns' values. The three results are buffers in a row.
#pragma once

#include "core/row_reducer.h"
#include "ops/pairs/device/sinks/second_product.h"
#include "ops/pairs/device/sinks/sum.h"

namespace jax_ops::pairs {

// Values that are kCount of a `Column`'s factors, which may be none.
template <class Loop, int kFirst, int kCount>
class ShortMean : public WithoutProduct {
  using Acc = typename Loop::Work::Acc;

 public:
  static constexpr bool kSharesMaximum = false;

  JAX_OPS_DEVICE void scale(int r, Acc factor) {
    unrolled<kCount>([&](int i) { sums_[r].of[i] *= factor; });
  }

  template <class Tile>
  JAX_OPS_DEVICE void add(const Tile& tile, Acc (&weights)[Loop::kRows][Loop::kColumns]) {
    if constexpr (kCount > 0) {
      Sums<Acc, kCount> own[Loop::kRows] = {};
      tile.each_pair([&](int r, int c, const auto& column) {
        unrolled<kCount>(
            [&](int i) { own[r].of[i] += weights[r][c] * column.factors[kFirst + i]; });
      });
      unrolled<Loop::kRows>([&](int r) { sums_[r].merge(own[r]); });
    }
  }

  JAX_OPS_DEVICE void store(const typename Loop::Work& work, int buffer, const Acc*) const {
    if constexpr (kCount > 0) {
      unrolled<Loop::kRows>([&](int r) { store_sums<Loop>(work, buffer, r, sums_[r]); });
    }
  }

 private:
  Sums<Acc, max(kCount, 1)> sums_[Loop::kRows] = {};
};

// Values for the matrix units. If they were scaled, then a `Column`'s factor kUnit undoes that.
template <class Loop, class Values, int kUnit, class Rounded>
struct LongMean : SecondProduct<Loop, (kUnit < 0), Values> {
  // The product mixes the columns of all the threads that share a row.
  static constexpr bool kSharesMaximum = true;

  template <class Tile>
  JAX_OPS_DEVICE void add(const Tile& tile, float (&weights)[Loop::kRows][Loop::kColumns]) {
    tile.each_pair([&](int r, int c, const auto& column) {
      if constexpr (kUnit >= 0) weights[r][c] *= column.factors[kUnit];
      this->set(0, r, c, weights[r][c]);
    });
  }

  JAX_OPS_DEVICE void store(const typename Loop::Work& work, int buffer,
                            const float* totals) const {
    this->template store_as<Rounded>(work, buffer,
                                     [&](int r) { return totals[r] == 0 ? 1 : 1 / totals[r]; });
  }
};

// With kScale >= 0 the scores still lack that number of the formula as a factor. It is positive, so
// that it can wait until after the maximum is taken, and then join the exponential's own.
template <class Loop, int kBuffer, int kScore, class Mean, int kScale>
class SoftmaxSink {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;
  using Math = ScalarMath<Acc>;
  using Layout = typename Loop::Layout;
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;

 public:
  JAX_OPS_DEVICE explicit SoftmaxSink(const Work&) {
    unrolled<kRows>([&](int r) { rows_[r] = LogSumExp<Math>::identity(); });
  }

  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int c, const Weights& weights, bool counts) {
    scores_[r][c] = counts ? weights.of[kScore] : -Math::kInfinity;
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work& work, const Tile& tile) {
    unrolled<kRows>([&](int r) {
      Acc(&scores)[kColumns] = scores_[r];
      Maximum chains[2] = {{scores[0]}, {scores[1]}};
      unrolled<kColumns - 2>([&](int c) { chains[c % 2].merge({scores[c + 2]}); });
      chains[0].merge(chains[1]);
      raise(work, r, (Mean::kSharesMaximum ? merge_row<Layout>(chains[0]) : chains[0]).value);
      Acc sums[2] = {-Acc{}, -Acc{}};
      unrolled<kColumns>(
          [&](int c) { sums[c % 2] += scores[c] = exp(work, scores[c] - rows_[r].level); });
      rows_[r].sum += sums[0] + sums[1];
    });
    mean_.add(tile, scores_);
  }

  template <class Use>
  JAX_OPS_DEVICE void each_product(Use use) {
    mean_.each_product(use);
  }

  JAX_OPS_DEVICE void finish(const Work& work) {
    Acc totals[kRows];
    unrolled<kRows>([&](int r) {
      if (!Mean::kSharesMaximum) raise(work, r, merge_row<Layout>(Maximum{rows_[r].level}).value);
      totals[r] = merge_row<Layout>(Sums<Acc, 1>{{rows_[r].sum}}).of[0];
      const int row = Layout::template row<kRows>(r);
      if (!work.result(kBuffer, row) || Layout::first_column() != 0) return;
      const Acc maximum = rows_[r].level;
      const bool is_scaled = kScale >= 0 && Math::abs(maximum) < Math::kLargest;
      *work.result(kBuffer, row) = is_scaled ? maximum * work.number(kScale) : maximum;
      *work.result(kBuffer + 1, row) = totals[r];
    });
    mean_.store(work, kBuffer + 2, totals);
  }

 private:
  // It passes over NaN, which reaches the sum instead.
  struct Maximum {
    Acc value;
    JAX_OPS_DEVICE void merge(const Maximum& other) {
      value = Math::max_number(value, other.value);
    }
  };

  JAX_OPS_DEVICE static Acc exp(const Work& work, Acc x) {
    return kScale < 0 ? Math::exp(x) : Math::exp2(x * (work.number(kScale) * Acc(1.44269504)));
  }

  JAX_OPS_DEVICE void raise(const Work& work, int r, Acc largest) {
    mean_.scale(r, rows_[r].make_room(largest, [&](Acc x) { return exp(work, x); }));
  }

  Acc scores_[kRows][kColumns];
  LogSumExp<Math> rows_[kRows];
  Mean mean_;
};

}  // namespace jax_ops::pairs
