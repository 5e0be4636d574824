// mma.sync, from sm_80. Its forms differ only in name: each takes 32 bytes of K.
#pragma once

#include "gpu/device/slice.h"

namespace jax_ops::gpu::vendor {

template <class T, class Layout>
struct Mma : Layout {
  template <class Sum, int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(Sum (&sums)[kRows][kColumns], const Slice& rows,
                                      const Slice& columns) {
    const unsigned thread = thread_index(), lane = thread % 32;
    JAX_OPS_UNROLL
    for (int pack = 0; pack < Slice::kPacks; pack += 2) {
      // Rows that are eight apart have their packs in the same order.
      const char* row = rows.at(thread / 32 * 8 * kRows + lane % 16, pack + lane / 16);
      const char* column = columns.at(lane / 16 * 8 + lane % 8, pack + lane / 8 % 2);
      uint32_t a[kRows / 2][4], b[4];
      JAX_OPS_UNROLL
      for (int r = 0; r < kRows; r += 2) load(a[r / 2], row + 8 * r * Slice::kRowBytes);
      JAX_OPS_UNROLL
      for (int c = 0; c < kColumns; c += 4) {
        load(b, column + 4 * c * Slice::kRowBytes);
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; r += 2) {
          mma(&sums[r][c], &sums[r + 1][c], a[r / 2], b);
          mma(&sums[r][c + 2], &sums[r + 1][c + 2], a[r / 2], b + 2);
        }
      }
    }
  }

  // The rows' operand is in registers, as pairs in the layout of the sums: one slice of K.
  template <int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(float (&sums)[kRows][kColumns],
                                      const uint32_t (&rows)[kRows][4], const Slice& columns) {
    const unsigned lane = thread_index() % 32;
    JAX_OPS_UNROLL
    for (int pack = 0; pack < Slice::kPacks; pack += 2) {
      const char* column = columns.at(lane / 16 * 8 + lane % 8, pack + lane / 8 % 2);
      JAX_OPS_UNROLL
      for (int c = 0; c < kColumns; c += 4) {
        uint32_t b[4];
        load(b, column + 4 * c * Slice::kRowBytes);
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; r += 2) {
          const uint32_t a[4] = {rows[r][pack], rows[r + 1][pack], rows[r][pack + 1],
                                 rows[r + 1][pack + 1]};
          mma(&sums[r][c], &sums[r + 1][c], a, b);
          mma(&sums[r][c + 2], &sums[r + 1][c + 2], a, b + 2);
        }
      }
    }
  }

 private:
  JAX_OPS_DEVICE static void load(uint32_t (&words)[4], const char* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row))));
    if constexpr (kIsSame<T, TensorFloat32>) {  // The instruction would truncate.
      for (uint32_t& word : words)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
    }
  }

  template <class Sum>
  JAX_OPS_DEVICE static void mma(Sum* upper, Sum* lower, const uint32_t* a, const uint32_t* b) {
#define JAX_OPS_MMA(form, sum)                                                                    \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(upper[0]), sum(upper[1]), sum(lower[0]), sum(lower[1])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (kIsSame<T, Float16>) {
      JAX_OPS_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else if constexpr (kIsSame<T, BFloat16>) {
      JAX_OPS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    } else if constexpr (kIsSame<T, TensorFloat32>) {
      JAX_OPS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    } else {
      JAX_OPS_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    }
#undef JAX_OPS_MMA
  }
};

template <class T, class Layout>
struct MatrixInstruction {
  using Type = Conditional<kIsSame<T, float> || kIsSame<T, double>, void, Mma<T, Layout>>;
};

}  // namespace jax_ops::gpu::vendor
