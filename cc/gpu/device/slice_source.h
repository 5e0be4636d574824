// Copies rows of a matrix from global memory into slices.
#pragma once

#include "gpu/device/pack.h"
#include "gpu/device/slice.h"

namespace jax_ops::gpu {

// The packs that one thread copies of kCount rows. Past K come zeros. Past the last row it
// repeats, and the epilogue drops what that gives.
template <int kCount, int kThreads>
struct SliceSource {
  static constexpr int kPacks = Slice::kPacks, kRowsAtOnce = kThreads / kPacks;
  const char* starts[kCount / kRowsAtOnce];

  JAX_OPS_DEVICE static int pack() { return unsigned(vendor::thread_index()) % kPacks; }
  JAX_OPS_DEVICE static int row() { return unsigned(vendor::thread_index()) / kPacks; }

  JAX_OPS_DEVICE SliceSource(const char* matrix, uint32_t first, uint32_t rows,
                             uint32_t row_bytes) {
    unrolled<kCount / kRowsAtOnce>([&](int i) {
      starts[i] = matrix + 16 * pack() +
                  uint64_t{min(first + row() + i * kRowsAtOnce, rows - 1)} * row_bytes;
    });
  }

  JAX_OPS_DEVICE void copy(const Slice& to, uint32_t byte, int row_bytes) const {
    using Bytes = Pack<float, float, 4>;
    const bool exists = static_cast<int>(byte) + 16 * pack() < row_bytes;
    unrolled<kCount / kRowsAtOnce>([&](int i) {
      char* place = to.at(row(), pack()) + i * kRowsAtOnce * Slice::kRowBytes;
      if (vendor::has_async_copy())
        return vendor::copy_async<16>(place, starts[i] + byte, exists ? 16 : 0);
      (exists ? Bytes::load(starts[i] + byte) : Bytes{}).store(place);
    });
  }
};

}  // namespace jax_ops::gpu
