// 64 bytes of K for each row of a tile, in shared memory.
#pragma once

#include "core/dtype.h"

namespace jax_ops::gpu {

// float32 data that an instruction may round to 10 bits of fraction.
struct TensorFloat32 {
  uint32_t bits;
};

struct Slice {
  static constexpr int kPacks = 4, kRowBytes = 16 * kPacks;
  char* first;

  // Packs are shuffled within a row, so that eight rows' packs of one number fill all the banks.
  JAX_OPS_DEVICE char* at(int row, int pack) const {
    return first + row * kRowBytes + (pack ^ (row >> 1 & 3)) * 16;
  }
};

}  // namespace jax_ops::gpu
