// Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011).
#pragma once

#include "core/portable.h"

namespace jax_ops {

struct Philox {
  uint32_t words[4];  // The counter, and then the random bits.

  JAX_OPS_SHARED Philox mixed(uint32_t key0, uint32_t key1) const {
    uint32_t a = words[0], b = words[1], c = words[2], d = words[3];
    JAX_OPS_UNROLL
    for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
      const uint64_t first = uint64_t{a} * 0xd2511f53, second = uint64_t{c} * 0xcd9e8d57;
      a = static_cast<uint32_t>(second >> 32) ^ b ^ key0, b = static_cast<uint32_t>(second);
      c = static_cast<uint32_t>(first >> 32) ^ d ^ key1, d = static_cast<uint32_t>(first);
    }
    return {{a, b, c, d}};
  }
};

}  // namespace jax_ops
