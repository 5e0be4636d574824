// MFMA for 16-bit floats on CDNA: 16 × 16 results from 32 bytes of K.
#pragma once

#include "gpu/device/slice.h"

namespace jax_ops::gpu::vendor {

// A lane's four results are neighbours along the first operand, so the columns go first.
template <class T>
struct Mfma {
  template <int kRows>
  JAX_OPS_DEVICE static int row(int r) {
    return thread_index() / 64 * 16 * kRows + thread_index() % 16 + 16 * r;
  }

  JAX_OPS_DEVICE static int first_column() { return unsigned(thread_index()) % 64 / 16 * 4; }
  JAX_OPS_DEVICE static constexpr int offset(int c) { return c / 4 * 16 + c % 4; }

  static constexpr int kRowLanes[2] = {16, 32};

  template <int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(float (&sums)[kRows][kColumns], const Slice& rows,
                                      const Slice& columns) {
    multiply_by(sums, columns,
                [&](int r, int pack) { return load(rows, row<kRows>(0), pack, 16 * r); });
  }

  // The rows' operand is in registers, as pairs in the layout of the sums: one slice of K.
  template <int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(float (&sums)[kRows][kColumns],
                                      const uint32_t (&rows)[kRows][4], const Slice& columns) {
    multiply_by(sums, columns, [&](int r, int pack) {
      return bit_cast<Operand>(uint64_t{rows[r][pack + 1]} << 32 | rows[r][pack]);
    });
  }

 private:
  using Element = Conditional<kIsSame<T, Float16>, _Float16, short>;
  using Operand = Element __attribute__((ext_vector_type(4)));
  using Results = float __attribute__((ext_vector_type(4)));

  JAX_OPS_DEVICE static Operand load(const Slice& slice, int row, int pack, int below) {
    const int lane = thread_index() % 64;
    return *reinterpret_cast<const Operand*>(slice.at(row, pack + lane / 32) + lane / 16 % 2 * 8 +
                                             below * Slice::kRowBytes);
  }

  template <int kRows, int kColumns, class OfRow>
  JAX_OPS_DEVICE static void multiply_by(float (&sums)[kRows][kColumns], const Slice& columns,
                                         OfRow of_row) {
    JAX_OPS_UNROLL
    for (int pack = 0; pack < Slice::kPacks; pack += 2) {
      Operand a[kRows];
      JAX_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) a[r] = of_row(r, pack);
      JAX_OPS_UNROLL
      for (int c = 0; c < kColumns; c += 4) {
        const Operand b = load(columns, thread_index() % 16, pack, 4 * c);
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Results results{sums[r][c], sums[r][c + 1], sums[r][c + 2], sums[r][c + 3]};
          if constexpr (kIsSame<T, Float16>) {
            results = __builtin_amdgcn_mfma_f32_16x16x16f16(b, a[r], results, 0, 0, 0);
          } else {
            results = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(b, a[r], results, 0, 0, 0);
          }
          for (int i = 0; i < 4; ++i) sums[r][c + i] = results[i];
        }
      }
    }
  }
};

template <class T, class Layout>
struct MatrixInstruction {
  using Type = Conditional<sizeof(T) == 2, Mfma<T>, void>;
};

}  // namespace jax_ops::gpu::vendor
