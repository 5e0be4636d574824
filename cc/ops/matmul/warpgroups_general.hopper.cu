// The general epilogue on Hopper's main loop.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "ops/matmul/box_store.h"
#include "ops/matmul/general_epilogue.h"
#include "ops/matmul/kernels.h"

namespace jax_ops::matmul {

using Loop = BoxStore::Loop;

JAX_OPS_WARPGROUP_KERNEL(Loop::kThreads)
void warpgroups_general(const JAX_OPS_IN_PLACE Product product, const JAX_OPS_IN_PLACE Feed feed,
                        const JAX_OPS_IN_PLACE Output output) {
  if (product.is_skipped()) return;
  Loop::run(product, feed, [&](const Item& item) {
    return GeneralEpilogue<float, QuadLayout, Loop::kThreadColumns, BoxStore>(product, item,
                                                                              {product, output});
  });
  wait_stores<0>();
}

void launch_warpgroups_general(const Product& product, Stream stream) {
  Loop::launch(warpgroups_general, product, BoxStore::kScratchBytes, stream, Output::of(product));
}

}  // namespace jax_ops::matmul
