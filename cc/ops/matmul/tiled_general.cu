// The general epilogue on the portable main loop.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "ops/matmul/general_epilogue.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/tiled_loop.h"

namespace jax_ops::matmul {

using namespace gpu;

template <class T>
constexpr int kGeneralColumns = sizeof(T) == 8 ? 8 : 16;

template <class T>
using GeneralLoop = TiledLoop<T, 2, kGeneralColumns<T>>;

template <class T>
JAX_OPS_KERNEL(kTiledThreads)
void tiled_general(const JAX_OPS_IN_PLACE Product product) {
  using Loop = GeneralLoop<T>;
  if (product.is_skipped()) return;
  const Item item = Loop::item(product);
  GeneralEpilogue<typename Loop::Acc, typename Loop::Layout, kGeneralColumns<T>> epilogue(product,
                                                                                          item);
  Loop::run(product, item, epilogue);
}

void launch_tiled_general(const Product& product, Stream stream) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    GeneralLoop<T>::launch(tiled_general<T>, product, stream);
  };
  if constexpr (build::kGpuHasFloat64) {
    if (product.rows.dtype == DType::kFloat64) return run(double{});
  }
  visit_operand(product, run);
}

}  // namespace jax_ops::matmul
