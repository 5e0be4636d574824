// The epilogue of a loss's gradient on Hopper: it stores a tile's exponentials in bfloat16, and
// sums them on the way, so that each is worked out once.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "ops/matmul/affine_steps.h"
#include "ops/matmul/box_store.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/row_states.h"

namespace jax_ops::matmul {

using Loop = BoxStore::Loop;

class SoftmaxEpilogue {
  static constexpr int kRows = 2;
  static constexpr float kLargestSum = 0x1p80f;

 public:
  JAX_OPS_DEVICE SoftmaxEpilogue(const Product& product, const Item& item, const Output& output)
      : steps_(product, item), store_{product, output} {
    const auto tile = steps_.share(0);
    unrolled<kRows>([&](int r) {
      rows_[r].shift = tile.of_row<float>(product.terms[kExponential], r);
      if (product.has(kFactor)) rows_[r].factor = tile.of_row<float>(product.terms[kFactor], r);
    });
  }

  JAX_OPS_DEVICE void add(Loop::Values& values, int first_column) {
    steps_.apply(values, first_column);
    float parts[kRows][2] = {};
    store_.store<BFloat16>(steps_.item(), first_column, [&](int r, int c) {
      const float exponential = FloatMath::exp(values[r][c] + rows_[r].shift);
      parts[r][c % 2] += exponential;
      return exponential * rows_[r].factor;
    });
    unrolled<kRows>([&](int r) {
      const float part = parts[r][0] + parts[r][1];
      part > kLargestSum ? rows_[r].too_large.add(values[r], 0) : void(rows_[r].sum += part);
    });
  }

  JAX_OPS_DEVICE void finish() {
    steps_.store_fields([&](int r, auto store) {
      rows_[r].too_large.state.merge({-rows_[r].shift, rows_[r].sum});
      rows_[r].too_large.finish(store);
    });
  }

 private:
  struct Row {
    float shift, factor = 1, sum = 0;
    // The tiles for which the shift was a poor guess. The fields are right all the same.
    RowState<Epilogue::kLogSumExp, QuadLayout> too_large;
  };

  AffineSteps<float, QuadLayout, kRows, Loop::kThreadColumns> steps_;
  BoxStore store_;
  Row rows_[kRows];
};

JAX_OPS_WARPGROUP_KERNEL(Loop::kThreads)
void warpgroups_softmax(const JAX_OPS_IN_PLACE Product product, const JAX_OPS_IN_PLACE Feed feed,
                        const JAX_OPS_IN_PLACE Output output) {
  if (product.is_skipped()) return;
  Loop::run(product, feed,
            [&](const Item& item) { return SoftmaxEpilogue(product, item, output); });
  wait_stores<0>();
}

void launch_warpgroups_softmax(const Product& product, Stream stream) {
  Loop::launch(warpgroups_softmax, product, BoxStore::kScratchBytes, stream, Output::of(product));
}

}  // namespace jax_ops::matmul
