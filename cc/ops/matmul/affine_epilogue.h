// The epilogues of the common reductions of an affine function of the product. Each thread keeps a
// state for each of its rows, and merges with its neighbours only at the end.
#pragma once

#include "ops/matmul/affine_steps.h"
#include "ops/matmul/best_lists.h"
#include "ops/matmul/row_states.h"

namespace jax_ops::matmul {

template <Epilogue kEpilogue, class Layout, int kRows, int kColumns, class Acc = float>
class AffineEpilogue {
 public:
  JAX_OPS_DEVICE AffineEpilogue(const Product& product, const Item& item) : steps_(product, item) {}

  JAX_OPS_DEVICE void add(Acc (&values)[kRows][kColumns], int first_column) {
    steps_.apply(values, first_column);
    gpu::unrolled<kRows>([&](int r) { states_[r].add(values[r], first_column); });
  }

  JAX_OPS_DEVICE void finish() const {
    steps_.store_fields([&](int r, auto store) { states_[r].finish(store); });
  }

 private:
  AffineSteps<Acc, Layout, kRows, kColumns> steps_;
  RowState<kEpilogue, Layout> states_[kRows];
};

template <class Layout, int kRows, int kColumns, class Acc>
class AffineEpilogue<Epilogue::kBest, Layout, kRows, kColumns, Acc> {
 public:
  JAX_OPS_DEVICE AffineEpilogue(const Product& product, const Item& item)
      : steps_(product, item), lists_(product, item) {}

  JAX_OPS_DEVICE void add(Acc (&values)[kRows][kColumns], int first_column) {
    steps_.apply(values, first_column);
    lists_.add(steps_.product(), steps_.share(first_column), values);
  }

  JAX_OPS_DEVICE void finish() { lists_.finish(steps_.product(), steps_.item()); }

 private:
  AffineSteps<Acc, Layout, kRows, kColumns> steps_;
  BestLists<Acc, Layout, kRows, kColumns> lists_;
};

}  // namespace jax_ops::matmul
