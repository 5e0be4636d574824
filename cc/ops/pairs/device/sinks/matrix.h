// The weights themselves, summed over some members of the batch. A work tile has one tile for this.
#pragma once

#include "ops/pairs/device/sinks/sink.h"

namespace jax_ops::pairs {

// kAlignment divides the number of columns. A result that is whole is multiplied by the formula's
// number kFactor, and rounded.
template <class Loop, int kBuffer, int kWeight, int kAlignment, class Rounded, int kFactor>
class MatrixSink : public WithoutProduct {
  using Work = typename Loop::Work;
  using Layout = typename Loop::Layout;

 public:
  JAX_OPS_DEVICE explicit MatrixSink(const Work&) {}

  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int c, const Weights& weights, bool counts) {
    sums_[r][c] = counts ? sums_[r][c] + weights.of[kWeight] : sums_[r][c];
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile&) {}

  JAX_OPS_DEVICE void finish(const Work& work) const {
    if (kIsSame<Rounded, float> || work.arguments.parts.value > 1) return store<float>(work, 1);
    store<Rounded>(work, work.number(kFactor));
  }

 private:
  template <class T>
  JAX_OPS_DEVICE void store(const Work& work, float factor) const {
    const int first = work.split * Loop::kTileColumns;
    unrolled<Loop::kRows>([&](int r) {
      const int row = work.first_row + Layout::template row<Loop::kRows>(r);
      T* const to =
          row < work.rows() ? work.template at<T>(kBuffer, row, work.part) + first : nullptr;
      store_row<Layout, Loop::kColumns, kAlignment>(to, work.columns() - first,
                                                    [&](int c) { return sums_[r][c] * factor; });
    });
  }

  float sums_[Loop::kRows][Loop::kColumns] = {};
};

}  // namespace jax_ops::pairs
