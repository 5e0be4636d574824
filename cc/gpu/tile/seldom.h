// For kernels that read more of their arguments than a wavefront has scalar registers for.
#pragma once

#include "gpu/tile/tile.h"

namespace jax_ops::gpu {

// Each thread reads it for itself, and so keeps what follows from it in its own registers.
template <class T>
JAX_OPS_DEVICE const T& seldom_read(const T& argument) {
  return *reinterpret_cast<const T*>(vendor::per_thread(reinterpret_cast<int64_t>(&argument)));
}

}  // namespace jax_ops::gpu
