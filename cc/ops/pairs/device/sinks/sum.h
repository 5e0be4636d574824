// Each row's sums of some weights, and its product of one.
#pragma once

#include "core/reducers.h"
#include "ops/pairs/device/sinks/sink.h"

namespace jax_ops::pairs {

// Sums the states of the threads that share a row, of which the first stores them.
template <class Loop, class Acc, int kCount>
JAX_OPS_DEVICE void store_sums(const typename Loop::Work& work, int buffer, int r,
                               const Sums<Acc, kCount>& own) {
  const auto sums = merge_row<typename Loop::Layout>(own);
  Acc* const to = work.result(buffer, Loop::Layout::template row<Loop::kRows>(r));
  if (!to || Loop::Layout::first_column() != 0) return;
  unrolled<kCount>([&](int i) { to[i] = sums.of[i]; });
}

// Of kCount weights from kFirst on.
template <class Loop, int kBuffer, int kFirst, int kCount>
class SumSink : public WithoutProduct {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;

 public:
  JAX_OPS_DEVICE explicit SumSink(const Work&) {}

  // Each tile is summed apart, which keeps a long sum accurate.
  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int c, const Weights& weights, bool counts) {
    unrolled<kCount>([&](int i) {
      Acc& sum = tile_[r].of[i];
      if (c == 0) sum = -Acc{};  // Adding -0 changes nothing, so the compiler drops it.
      sum = counts ? sum + weights.of[kFirst + i] : sum;
    });
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile&) {
    unrolled<Loop::kRows>([&](int r) { totals_[r].merge(tile_[r]); });
  }

  JAX_OPS_DEVICE void finish(const Work& work) const {
    unrolled<Loop::kRows>([&](int r) { store_sums<Loop>(work, kBuffer, r, totals_[r]); });
  }

 private:
  Sums<Acc, kCount> tile_[Loop::kRows], totals_[Loop::kRows] = {};
};

template <class Loop, int kBuffer, int kWeight>
class ProductSink : public WithoutProduct {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;

 public:
  JAX_OPS_DEVICE explicit ProductSink(const Work&) {}

  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int, const Weights& weights, bool counts) {
    rows_[r].merge({counts ? weights.of[kWeight] : 1});
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile&) {}

  JAX_OPS_DEVICE void finish(const Work& work) const {
    unrolled<Loop::kRows>([&](int r) {
      const Acc product = merge_row<typename Loop::Layout>(rows_[r]).value;
      Acc* const to = work.result(kBuffer, Loop::Layout::template row<Loop::kRows>(r));
      if (to && Loop::Layout::first_column() == 0) *to = product;
    });
  }

 private:
  struct State {
    Acc value = 1;
    JAX_OPS_DEVICE void merge(const State& other) { value *= other.value; }
  };
  State rows_[Loop::kRows];
};

}  // namespace jax_ops::pairs
