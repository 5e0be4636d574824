// The k best of each row on the portable main loop: of 16-bit products, and of distances.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "ops/matmul/affine_epilogue.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/tiled_loop.h"

namespace jax_ops::matmul {

using namespace gpu;

template <class Loop>
JAX_OPS_KERNEL(kTiledThreads)
void tiled_best(const JAX_OPS_IN_PLACE Product product) {
  const Item item = Loop::item(product);
  AffineEpilogue<Epilogue::kBest, typename Loop::Layout, Loop::kRows / 32, Loop::kColumns / 4,
                 typename Loop::Acc>
      epilogue(product, item);
  Loop::run(product, item, epilogue);
}

void launch_tiled_best(const Product& product, Stream stream) {
  const auto run = [&](auto loop) {
    using Loop = decltype(loop);
    Loop::launch(tiled_best<Loop>, product, stream);
  };
  switch (product.rows.dtype) {
    case DType::kFloat16: return run(TiledLoop<Float16, 4, 16>{});
    case DType::kBFloat16: return run(TiledLoop<BFloat16, 4, 16>{});
    case DType::kFloat32: return run(TiledLoop<float, 4, 16, DifferenceInstruction<float>>{});
    default:
      if constexpr (build::kGpuHasFloat64)
        run(TiledLoop<double, 2, 8, DifferenceInstruction<double>>{});
  }
}

}  // namespace jax_ops::matmul
