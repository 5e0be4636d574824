// What all the makers spell in device code as CUDA does.
#pragma once

#define JAX_OPS_SHARED __host__ __device__ inline __attribute__((always_inline))
#define JAX_OPS_DEVICE __device__ inline __attribute__((always_inline))
#define JAX_OPS_KERNEL(max_threads) __global__ __launch_bounds__(max_threads)
// Of a kernel that is compiled at run time, with registers for that many blocks to a
// multiprocessor.
#define JAX_OPS_ENTRY(threads, blocks, Arguments) \
  __global__ __launch_bounds__(                   \
      threads, blocks) void jax_ops_kernel(const JAX_OPS_IN_PLACE Arguments arguments)
#define JAX_OPS_UNROLL _Pragma("unroll")
#define JAX_OPS_ROLLED _Pragma("unroll 1")
// A kernel parameter that is indexed at run time, and should not be copied to the stack for that.
#ifndef JAX_OPS_IN_PLACE
#define JAX_OPS_IN_PLACE
#endif

#include "core/float8.h"

namespace jax_ops::gpu::vendor {

JAX_OPS_DEVICE int thread_index() { return threadIdx.x; }
JAX_OPS_DEVICE int block_threads() { return blockDim.x; }
JAX_OPS_DEVICE uint32_t block_index() { return blockIdx.x; }
JAX_OPS_DEVICE void sync_block() { __syncthreads(); }

JAX_OPS_DEVICE char* shared_memory() {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<char*>(shared);
}

// In global memory. It wraps.
template <class Word>
JAX_OPS_DEVICE void atomic_add(Word* to, Word amount) {
  static_assert(sizeof(Word) == 8);
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(amount));
}

JAX_OPS_DEVICE int bit_width(uint32_t word) { return 32 - __clz(word); }
JAX_OPS_DEVICE int count_ones(uint32_t word) { return __popc(word); }
JAX_OPS_DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }
JAX_OPS_DEVICE double inverse_sqrt(double value) { return 1 / sqrt(value); }

}  // namespace jax_ops::gpu::vendor
