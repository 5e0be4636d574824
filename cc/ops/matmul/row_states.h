// What a thread keeps of one row for each common reduction, and how a tile's values enter it.
#pragma once

#include "gpu/device/matrix.h"
#include "gpu/device/scalar_math.h"
#include "ops/matmul/plan.h"

namespace jax_ops::matmul {

using FloatMath = gpu::ScalarMath<float>;
using gpu::Largest;

template <Epilogue kEpilogue, class Layout>
struct RowState;

template <class Layout>
struct RowState<Epilogue::kMax, Layout> {
  Largest state{-FloatMath::kInfinity};

  template <int kCount>
  JAX_OPS_DEVICE void add(const float (&values)[kCount], int) {
    state.merge(Largest::of(values));
  }

  template <class Store>
  JAX_OPS_DEVICE void finish(Store store) const {
    store(kMax, gpu::merge_row<Layout>(state).value);
  }
};

// The threads of a row share its best value, so that few tiles beat it and need to be searched.
template <class Layout>
struct RowState<Epilogue::kArgMax, Layout> {
  Extreme<FloatMath> state{-FloatMath::kInfinity, 0};

  template <int kCount>
  JAX_OPS_DEVICE void add(const float (&values)[kCount], int first_column) {
    const float best = gpu::merge_row<Layout>(Largest::of(values)).value;
    if (best <= state.value || state.value != state.value) return;
    constexpr int kNowhere = 1 << 20;
    int offsets[2] = {kNowhere, kNowhere};  // Two chains, since each step waits for the last.
    const auto search = [&](auto is_best) {
      gpu::unrolled<kCount>([&](int i) {
        const int c = kCount - 1 - i;
        if (is_best(values[c])) offsets[c % 2] = Layout::offset(c);
      });
    };
    best == best ? search([&](float x) { return x == best; })
                 : search([](float x) { return x != x; });
    const int offset = min(offsets[0], offsets[1]);
    state = {best, offset == kNowhere ? INT32_MAX : first_column + Layout::first_column() + offset};
  }

  template <class Store>
  JAX_OPS_DEVICE void finish(Store store) const {
    const auto merged = gpu::merge_row<Layout>(state);
    store(kMax, merged.value), store(kArgMax, merged.index);
  }
};

// The level need not be the maximum, only near it. So a tile is summed at the level that the row
// has, and its maximum is looked for only if that sum comes out too large.
template <class Layout>
struct RowState<Epilogue::kLogSumExp, Layout> {
  static constexpr float kLog2E = 1.44269504f, kLargestSum = 0x1p40f;
  LogSumExp<FloatMath> state = LogSumExp<FloatMath>::identity();

  template <int kCount>
  JAX_OPS_DEVICE void add(const float (&values)[kCount], int) {
    JAX_OPS_ROLLED
    for (bool moves = state.sum == 0;; moves = true) {
      if (moves) state.make_room(Largest::of(values).value);
      const float part = exponentials(values);
      if (moves || part <= kLargestSum) return void(state.sum += part);
    }
  }

  template <class Store>
  JAX_OPS_DEVICE void finish(Store store) const {
    const auto merged = gpu::merge_row<Layout>(state);
    store(kLevel, merged.level), store(kExponentials, merged.sum);
  }

 private:
  template <int kCount>
  JAX_OPS_DEVICE float exponentials(const float (&values)[kCount]) const {
    float chains[4] = {};
    const auto sum = [&](auto exponent) {
      gpu::unrolled<kCount>(
          [&](int i) { chains[i % 4] += gpu::vendor::fast_exp2(exponent(values[i])); });
    };
    // One multiply-add for each element, unless rounding the scaled level would be felt.
    const float scaled = -state.level * kLog2E;
    if (fabsf(state.level) < 64) {
      sum([&](float x) { return fmaf(x, kLog2E, scaled); });
    } else {
      sum([&](float x) { return (x - state.level) * kLog2E; });
    }
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }
};

}  // namespace jax_ops::matmul
