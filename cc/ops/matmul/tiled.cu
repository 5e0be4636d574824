// The common reductions on the portable main loop.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "ops/matmul/affine_epilogue.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/tiled_loop.h"

namespace jax_ops::matmul {

using namespace gpu;

constexpr int kThreadRows = 4, kThreadColumns = vendor::kMatrixColumns;

template <class T, Epilogue kEpilogue>
JAX_OPS_KERNEL(kTiledThreads)
void tiled(const JAX_OPS_IN_PLACE Product product) {
  using Loop = TiledLoop<T, kThreadRows, kThreadColumns>;
  const Item item = Loop::item(product);
  AffineEpilogue<kEpilogue, typename Loop::Layout, kThreadRows, kThreadColumns> epilogue(product,
                                                                                         item);
  Loop::run(product, item, epilogue);
}

void launch_tiled(const Product& product, Epilogue epilogue, Stream stream) {
  visit_operand(product, [&](auto element) {
    using T = decltype(element);
    auto kernel = epilogue == Epilogue::kLogSumExp ? tiled<T, Epilogue::kLogSumExp>
                                                   : tiled<T, Epilogue::kArgMax>;
    // With wider operands the products take too long for this epilogue's saving to show.
    if constexpr (sizeof(T) == 2) {
      if (epilogue == Epilogue::kMax) kernel = tiled<T, Epilogue::kMax>;
    }
    TiledLoop<T, kThreadRows, kThreadColumns>::launch(kernel, product, stream);
  });
}

}  // namespace jax_ops::matmul
