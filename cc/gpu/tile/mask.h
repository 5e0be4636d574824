// Booleans in memory, as bits.
#pragma once

#include "gpu/tile/tile.h"

namespace jax_ops::gpu {

// Those of `exists` for which kCount booleans, `stride` apart, are true.
template <int kCount>
JAX_OPS_DEVICE uint32_t true_among(uint32_t exists, const char* first, int64_t stride = 1) {
  uint32_t bits = 0;
  if (kCount >= 4 && stride == 1 && exists == (1u << kCount) - 1 &&
      reinterpret_cast<uintptr_t>(first) % 4 == 0) {
    // The product gathers the low bits of a word's four bytes.
    unrolled<kCount / 4>([&](int i) {
      bits |= reinterpret_cast<const uint32_t*>(first)[i] * 0x10204080u >> 28 << 4 * i;
    });
    return bits;
  }
  JAX_OPS_ROLLED
  for (int i = 0; i < kCount; ++i, first += stride) bits |= (exists >> i & 1 && *first) << i;
  return bits;
}

}  // namespace jax_ops::gpu
