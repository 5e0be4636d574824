// What the common epilogues do to a tile first: a scale, a bias and a mask that all the rows share,
// and the edges. What is left out becomes -inf.
#pragma once

#include "gpu/device/scalar_math.h"
#include "ops/matmul/share.h"

namespace jax_ops::matmul {

template <class Acc, class Layout, int kRows, int kColumns>
class AffineSteps {
 public:
  JAX_OPS_DEVICE AffineSteps(const Product& product, const Item& item)
      : product_(product), item_(item) {
    const bool is_plain =
        !product.has(kScale) && !product.has(kBias) && !product.where_bits && !product.left_out;
    last_plain_ = is_plain ? product.width() - 4 * kColumns : -1;
    if (product.has(kScale)) scale_ = share(0).template of_row<Acc>(product.terms[kScale], 0);
  }

  JAX_OPS_DEVICE const Product& product() const { return gpu::vendor::first_argument(product_); }
  JAX_OPS_DEVICE const Item& item() const { return item_; }

  JAX_OPS_DEVICE Share<Layout, kRows, kColumns> share(int first_column) const {
    return {product(), item_.group, item_.first_row, first_column};
  }

  JAX_OPS_DEVICE void apply(Acc (&values)[kRows][kColumns], int first_column) const {
    if (first_column <= last_plain_) return;
    constexpr Acc kLowest = -gpu::ScalarMath<Acc>::kInfinity;
    const auto tile = share(first_column);
    const auto in_column = [&](int c, auto change) {
      gpu::unrolled<kRows>([&](int r) { change(values[r][c]); });
    };
    if (product().has(kScale)) {
      gpu::unrolled<kColumns>([&](int c) { in_column(c, [&](Acc& x) { x *= scale_; }); });
    }
    if (product().has(kBias)) {
      tile.template read_row<Acc>(product().terms[kBias], [&](int c, Acc bias) {
        in_column(c, [&](Acc& x) { x += bias; });
      });
    }
    if (product().where_bits) {
      tile.read_bits(
          [&](int c, bool counts) { in_column(c, [&](Acc& x) { x = counts ? x : kLowest; }); });
    }
    if (!product().left_out && first_column + 4 * kColumns <= product().width()) return;
    gpu::unrolled<kRows>([&](int r) {
      const int end = tile.end(), left_out = tile.left_out(r);
      if (!tile.has_edges(end, left_out)) return;
      gpu::unrolled<kColumns>([&](int c) {
        if (tile.offset(c) >= end || tile.offset(c) == left_out) values[r][c] = kLowest;
      });
    });
  }

  // Stores what `finish(r, store)` gives for each row.
  template <class Finish>
  JAX_OPS_DEVICE void store_fields(Finish finish) const {
    gpu::unrolled<kRows>([&](int r) {
      const int row = share(0).row(r);
      finish(r, [&](Field field, auto value) {
        if (Layout::first_column() != 0 || row >= product().space.rows) return;
        product().store(field, item_.group, item_.split, row, value);
      });
    });
  }

 private:
  const Product& product_;
  const Item& item_;
  int last_plain_;  // The last column at which a tile can start and need none of this.
  Acc scale_ = 1;
};

}  // namespace jax_ops::matmul
