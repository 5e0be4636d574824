// The matrix-instruction layer: how a block's 128 threads multiply tiles from shared memory.
//
// An instruction says which kRows rows and kColumns columns each thread sums, so that the block
// covers 32 * kRows rows and 4 * kColumns columns. Columns come in rising pairs of neighbours.
// A vendor's `MatrixInstruction<T>` is its own, or void; `FmaInstruction` serves for the rest.
#pragma once

#include "gpu/device/lanes.h"
#include "gpu/device/pack.h"
#include "gpu/device/slice.h"

namespace jax_ops::gpu {

// The layout of NVIDIA's instructions, over groups of 32 threads whatever the warp's size.
struct QuadLayout {
  template <int kRows>
  JAX_OPS_DEVICE static int row(int r) {
    const unsigned thread = vendor::thread_index();
    return thread / 32 * 8 * kRows + thread % 32 / 4 + 8 * r;
  }

  JAX_OPS_DEVICE static int first_column() { return unsigned(vendor::thread_index()) % 4 * 2; }
  // Of a thread's column `c` from its first.
  JAX_OPS_DEVICE static constexpr int offset(int c) { return c / 2 * 8 + c % 2; }

  static constexpr int kRowLanes[2] = {1, 2};  // The distances to the lanes that share a row.
};

template <class T>
struct FmaInstruction : QuadLayout {
  template <class Sum, int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(Sum (&sums)[kRows][kColumns], const Slice& rows,
                                      const Slice& columns) {
    each_term(sums, rows, columns, Slice::kRowBytes, [](Sum& sum, Sum a, Sum b) { sum += a * b; });
  }

  // The rows' operand is in registers, as pairs in the layout of the sums: one slice of K.
  template <int kRows, int kColumns>
  JAX_OPS_DEVICE static void multiply(float (&sums)[kRows][kColumns],
                                      const uint32_t (&rows)[kRows][4], const Slice& columns) {
    using Pair = Pack<T, float, 2>;
    JAX_OPS_ROLLED
    for (int distance = 0; distance < 4; ++distance) {
      const int owner = (vendor::thread_index() ^ distance) % 4;
      unrolled<Slice::kPacks>([&](int pack) {
        Fragment<float, 2> a[kRows];
        unrolled<kRows>([&](int r) { a[r] = Pair{{from_lane(rows[r][pack], distance)}}.widen(); });
        const char* top = columns.at(first_column(), pack) + 4 * owner;
        unrolled<kColumns>([&](int c) {
          const auto b = Pair::load(top + offset(c) * Slice::kRowBytes).widen();
          unrolled<kRows>([&](int r) { sums[r][c] += a[r][0] * b[0] + a[r][1] * b[1]; });
        });
      });
    }
  }

 protected:
  template <class Sum, int kRows, int kColumns, class Add>
  JAX_OPS_DEVICE static void each_term(Sum (&sums)[kRows][kColumns], const Slice& rows,
                                       const Slice& columns, unsigned bytes, Add add) {
    constexpr int kCount = sizeof(T) == 8 ? 2 : 4;
    const auto load = [](const char* from) {
      if constexpr (sizeof(T) == 1) {
        const uint32_t word = Pack<float, float, 1>::load(from).words[0];
        return Fragment<Sum, kCount>::generate(
            [&](int i) { return static_cast<int8_t>(word >> 8 * i); });
      } else {
        using Element = Conditional<kIsSame<T, TensorFloat32>, float, T>;
        return Pack<Element, Sum, kCount>::load(from).widen();
      }
    };
    JAX_OPS_ROLLED
    for (unsigned byte = 0; byte < bytes; byte += kCount * sizeof(T)) {
      // A thread's rows all have their packs in one order, and so have its columns.
      const char* first_row = rows.at(row<kRows>(0), byte / 16) + byte % 16;
      const char* top = columns.at(first_column(), byte / 16) + byte % 16;
      Fragment<Sum, kCount> a[kRows];
      unrolled<kRows>([&](int r) { a[r] = load(first_row + 8 * r * Slice::kRowBytes); });
      unrolled<kColumns>([&](int c) {
        vendor::keep_order();
        const auto b = load(top + offset(c) * Slice::kRowBytes);
        unrolled<kCount>(
            [&](int k) { unrolled<kRows>([&](int r) { add(sums[r][c], a[r][k], b[k]); }); });
      });
    }
  }
};

// For distances, which a product would lose to cancellation. It stops where the rows end.
template <class T>
struct DifferenceInstruction : FmaInstruction<T> {
  template <int kRows, int kColumns>
  JAX_OPS_DEVICE static void subtract_squares(T (&sums)[kRows][kColumns], const Slice& rows,
                                              const Slice& columns, int bytes_left) {
    FmaInstruction<T>::each_term(sums, rows, columns, clamp(bytes_left, 0, +Slice::kRowBytes),
                                 [](T& sum, T a, T b) { sum -= (a - b) * (a - b); });
  }
};

template <class T>
using Instruction =
    Conditional<kIsSame<typename vendor::MatrixInstruction<T, QuadLayout>::Type, void>,
                FmaInstruction<T>, typename vendor::MatrixInstruction<T, QuadLayout>::Type>;

// Merges the states of the threads that share a row.
template <class Layout, class Reducer>
JAX_OPS_DEVICE Reducer merge_row(Reducer state) {
  constexpr int kNear = Layout::kRowLanes[0], kFar = Layout::kRowLanes[1];
  merge_with_lane(state, kNear);
  merge_with_lane(state, kFar);
  return state;
}

}  // namespace jax_ops::gpu
