#include "gpu/device/vendor.h"
// The vendor header comes first.
#include <stdexcept>
#include <string>

#include "core/memo.h"
#include "gpu/host/kernels.h"

namespace jax_ops::gpu {

#ifdef JAX_OPS_LOADS_KERNELS

void* loaded(const Binary& binary) {
  struct Key {
    char digest[64];
    int device;
  };
  static auto& kernels = *new Memo<Key, void*>;
  Key key{{}, vendor::current_ordinal()};
  binary.digest.copy(key.digest, sizeof(key.digest));
  return kernels.get(key, [&] {
    // A driver may read the binary again later, when XLA's own copy is gone.
    const auto& kept = *new std::string(binary.bytes);
    return vendor::load_kernel(kept, "jax_ops_kernel", binary.shared_bytes);
  });
}

void launch(void* kernel, const LaunchShape& shape, Stream stream, void* argument) {
  vendor::launch_kernel(kernel, shape, stream, argument);
}

#else

void* loaded(const Binary&) { throw std::runtime_error("this GPU has no run-time compiler"); }
void launch(void*, const LaunchShape&, Stream, void*) {}

#endif

TensorMapBits tensor_map([[maybe_unused]] const Matrices& array, [[maybe_unused]] int box_rows) {
#ifdef JAX_OPS_HAS_TENSOR_MAPS
  return vendor::tensor_map(array, box_rows);
#else
  throw std::runtime_error("the program was lowered for another GPU");
#endif
}

}  // namespace jax_ops::gpu
