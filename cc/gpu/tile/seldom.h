// For kernels that read more of their arguments than a wavefront has scalar registers for, or
// that have no registers for what they seldom use.
#pragma once

#include "gpu/tile/tile.h"

namespace jax_ops::gpu {

// Each thread reads it for itself, and so keeps what follows from it in its own registers.
template <class T>
JAX_OPS_DEVICE const T& seldom_read(const T& argument) {
  return *reinterpret_cast<const T*>(vendor::per_thread(reinterpret_cast<int64_t>(&argument)));
}

// Makes the compiler work out again what follows from the index, rather than keep that in registers
// through the loop before.
JAX_OPS_DEVICE uint32_t thread_index_anew() {
  uint32_t thread = vendor::thread_index();
  vendor::obscure(thread);
  return thread;
}

}  // namespace jax_ops::gpu
