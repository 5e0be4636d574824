// What host code and kernels both know of the descriptors for Hopper's tensor memory accelerator.
#pragma once

#include "core/portable.h"

namespace jax_ops {

// A row of a box is as wide as the swizzle: its 16-byte pack p lies at place p ^ (row % 8).
constexpr int kBoxBytes = 128;

struct alignas(64) TensorMapBits {
  uint64_t words[16];
};

}  // namespace jax_ops
