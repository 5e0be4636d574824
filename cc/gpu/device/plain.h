// Device code for makers whose extensions the kernels do not use: ordinary accesses.
#pragma once

namespace jax_ops::gpu::vendor {

template <class Pack>
JAX_OPS_DEVICE Pack load_once(const char* from) {
  return Pack::load(from);
}

template <class Pack>
JAX_OPS_DEVICE void store_once(char* to, const Pack& pack) {
  pack.store(to);
}

JAX_OPS_DEVICE bool any_lane(bool holds) {
  uint32_t word = holds;
  for (int distance = 1; distance < lanes(); distance *= 2) word |= shuffle_xor(word, distance);
  return word;
}

constexpr int kMatrixColumns = 16;

JAX_OPS_DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
JAX_OPS_DEVICE float fast_exp2(float x) { return exp2f(x); }
JAX_OPS_DEVICE float fast_tanh(float x) { return tanhf(x); }
JAX_OPS_DEVICE float fast_reciprocal(float x) { return 1 / x; }

// Kernels name the rest only in branches that are dropped.
JAX_OPS_DEVICE constexpr bool has_async_copy() { return false; }
template <int kBytes>
JAX_OPS_DEVICE void copy_async(char*, const char*, int) {}
JAX_OPS_DEVICE void commit_copies() {}
template <int kPending>
JAX_OPS_DEVICE void wait_copies() {}

}  // namespace jax_ops::gpu::vendor
