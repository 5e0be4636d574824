// The lists of the k best, for one item of a product.
#pragma once

#include "gpu/device/best_lists.h"
#include "ops/matmul/share.h"

namespace jax_ops::matmul {

template <class Acc, class Layout, int kRows, int kColumns>
class BestLists {
 public:
  JAX_OPS_DEVICE BestLists(const Product& product, const Item& item)
      : lists_(product.best, product.space.rows - item.first_row) {}

  JAX_OPS_DEVICE void add(const Product& product, const Share<Layout, kRows, kColumns>& tile,
                          const Acc (&values)[kRows][kColumns]) {
    lists_.add(product.best, tile, values);
  }

  JAX_OPS_DEVICE void finish(const Product& product, const Item& item) {
    lists_.finish(product.best, product.space.rows - item.first_row, [&](int row) {
      return product.best_row<Acc>(item.group, item.split, item.first_row + row);
    });
  }

 private:
  gpu::BestLists<Acc, Layout, kRows, kColumns> lists_;
};

}  // namespace jax_ops::matmul
