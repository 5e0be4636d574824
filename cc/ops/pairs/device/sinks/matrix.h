// The weights themselves. If they are summed over members of the batch, a work tile has one tile.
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
    const float weight = counts ? weights.of[kWeight] : 0;
    sums_[r][c] = Work::kSums ? sums_[r][c] + weight : weight;
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work& work, const Tile& tile) const {
    if (!Work::kSums) store(work, tile.first - Layout::first_column());
  }

  JAX_OPS_DEVICE void finish(const Work& work) const {
    if (Work::kSums) store(work, work.split * Loop::kTileColumns);
  }

 private:
  JAX_OPS_DEVICE void store(const Work& work, int first) const {
    if (kIsSame<Rounded, float> || (Work::kSums && work.arguments.parts.value > 1))
      return store_as<float>(work, first, 1);
    store_as<Rounded>(work, first, work.number(kFactor));
  }

  template <class T>
  JAX_OPS_DEVICE void store_as(const Work& work, int first, float factor) const {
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
