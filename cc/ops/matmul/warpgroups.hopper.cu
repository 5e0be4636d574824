// The common reductions on Hopper's main loop.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "ops/matmul/affine_epilogue.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/warpgroup_loop.h"

namespace jax_ops::matmul {

template <Epilogue kEpilogue, class Loop>
JAX_OPS_WARPGROUP_KERNEL(Loop::kThreads)
void warpgroups(const JAX_OPS_IN_PLACE Product product, const JAX_OPS_IN_PLACE Feed feed) {
  Loop::run(product, feed, [&](const Item& item) {
    return AffineEpilogue<kEpilogue, QuadLayout, 2, Loop::kThreadColumns>(product, item);
  });
}

template <int kResident>
void launch_for(const Product& product, Epilogue epilogue, Stream stream) {
  using Loop = WarpgroupLoop<kResident>;
  const auto kernel = epilogue == Epilogue::kMax      ? warpgroups<Epilogue::kMax, Loop>
                      : epilogue == Epilogue::kBest   ? warpgroups<Epilogue::kBest, Loop>
                      : epilogue == Epilogue::kArgMax ? warpgroups<Epilogue::kArgMax, Loop>
                                                      : warpgroups<Epilogue::kLogSumExp, Loop>;
  Loop::launch(kernel, product, 0, stream);
}

void launch_warpgroups(const Product& product, Epilogue epilogue, Stream stream) {
  switch (boxes_in_depth(product)) {
    case 1: return launch_for<1>(product, epilogue, stream);
    case 2: return launch_for<2>(product, epilogue, stream);
    default: return launch_for<0>(product, epilogue, stream);
  }
}

}  // namespace jax_ops::matmul
