// The matrix products of a kernel, as types. Their operands are 16-bit, and come in boxes of 64
// elements of K: first those of each dot product, and then those of each sink's values.
#pragma once

#include "ops/pairs/device/arguments.h"

namespace jax_ops::pairs {

constexpr int kBoxElements = 64;

template <int kNumber>
struct Index {
  static constexpr int kValue = kNumber;
};

template <class... Types>
struct List {
  template <class Use>
  JAX_OPS_DEVICE static void each([[maybe_unused]] Use use) {
    (use(Types{}), ...);
  }

  static constexpr int kCount = sizeof...(Types), kBoxes = (0 + ... + Types::kBoxes);
};

// Number kNumber of the body's dot products, of a row's vector and a column's. With kAdds it is a
// further term of that product.
template <int kOwnNumber, class T, int kRowsBuffer, int kColumnsBuffer, int kLength, bool kAdds>
struct Dot {
  using Element = T;
  static constexpr int kNumber = kOwnNumber, kRows = kRowsBuffer, kColumns = kColumnsBuffer;
  static constexpr int kDepth = kLength, kBoxes = (kDepth + kBoxElements - 1) / kBoxElements;
  static constexpr bool kIsDistance = false, kContinues = kAdds;
};

// A dot product of centred points, from which the formula estimates their squared distance. Where
// that cancels, `exact` sums the differences of the float32 points, whose length 4 divides.
template <class Estimate, int kRowsBuffer, int kColumnsBuffer, int kScalesBuffer, int kLength>
struct Distance : Estimate {
  static constexpr bool kIsDistance = true;

  template <class Work, int kRows, int kColumns>
  JAX_OPS_DEVICE static void exact(const Work& work, const Fragment<int, kRows>& rows,
                                   const Fragment<int, kColumns>& columns,
                                   float (&sums)[kRows][kColumns]) {
    const auto four = [&](int buffer, int row, int column, int k) {
      const float* from = work.template at<float>(buffer, row, column) + k;
      return Pack<float, float, 4>::load(reinterpret_cast<const char*>(from)).widen();
    };
    unrolled<kRows>([&](int r) { unrolled<kColumns>([&](int c) { sums[r][c] = 0; }); });
    JAX_OPS_ROLLED
    for (int k = 0; k < kLength; k += 4) {
      unrolled<kColumns>([&](int c) {
        const auto column = four(kColumnsBuffer, 0, columns[c], k);
        unrolled<kRows>([&](int r) {
          const auto differences = four(kRowsBuffer, rows[r], 0, k) - column;
          auto scaled = differences;
          if constexpr (kScalesBuffer >= 0) scaled *= four(kScalesBuffer, 0, 0, k);
          unrolled<4>([&](int i) { sums[r][c] += scaled[i] * differences[i]; });
        });
      });
    }
  }
};

// The columns' vectors, which a second product multiplies by the weights. With two pieces, each 64
// of their elements are a box of low halves and then one of high halves.
template <class T, int kOwnBuffer, int kLength, int kOwnPieces>
struct Values {
  using Element = T;
  static constexpr int kBuffer = kOwnBuffer, kWidth = kLength, kPieces = kOwnPieces;
  static constexpr int kParts = (kWidth + kBoxElements - 1) / kBoxElements;
  static constexpr int kBoxes = kParts * kPieces;
};

// A tile's weights as 16-bit pairs, the second product's left operand. `low` is what rounding took
// from `high`.
template <int kRows, int kColumns>
struct Halves {
  uint32_t high[kRows][kColumns / 2], low[kRows][kColumns / 2];
};

}  // namespace jax_ops::pairs
