// The matrix products of a kernel, as types. Their operands are 16-bit or, on Hopper, TF32. They
// come in boxes of 128 bytes of K: first those of each dot product, and then each sink's values.
#pragma once

#include "gpu/device/slice.h"
#include "ops/pairs/device/arguments.h"

namespace jax_ops::pairs {

constexpr int kBoxElements = kBoxBytes / 2;  // Of 16 bits.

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

  // Of a list that is in the order of its buffers.
  template <int kBuffer>
  static constexpr int kBoxesBefore = (0 + ... + (Types::kBuffer < kBuffer ? Types::kBoxes : 0));

  // Of a list of dot products.
  template <int kBuffer>
  static constexpr bool kMultiplies = (false || ... || (Types::kColumns == kBuffer));
};

// One side's operand, which several products may share.
template <int kOwnBuffer, int kOwnBoxes, int kBoxLength, bool kIsInDots, bool kIsInValues>
struct Operand {
  static constexpr int kBuffer = kOwnBuffer, kBoxes = kOwnBoxes, kElements = kBoxLength;
  static constexpr bool kInDots = kIsInDots, kInValues = kIsInValues;
};

// Number kNumber of the body's dot products, of a row's vector and a column's. With kAdds it is a
// further term of that product.
template <int kOwnNumber, class T, int kRowsBuffer, int kColumnsBuffer, int kLength, bool kAdds>
struct Dot {
  using Element = T;
  static constexpr int kNumber = kOwnNumber, kRows = kRowsBuffer, kColumns = kColumnsBuffer;
  static constexpr int kDepth = kLength, kElements = kBoxBytes / sizeof(T);
  static constexpr int kBoxes = (kDepth + kElements - 1) / kElements;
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

// A matrix whose elements take the place of a dot product's. It lies as threads hold it in
// `QuadLayout`: blocks of 8 rows and 32 columns, in which each lane's 8 elements are neighbours.
template <int kOwnNumber, class T, int kBuffer>
struct Matrix {
  static constexpr int kNumber = kOwnNumber, kBoxes = 0;

  template <class Work, int kRows, int kColumns>
  JAX_OPS_DEVICE static void load(const Work& work, const Fragment<int, kRows>& rows,
                                  int first_column, float (&elements)[kRows][kColumns]) {
    unrolled<kRows>([&](int r) {
      const T* first = work.template at<T>(kBuffer, rows[r] / 8, 0) + 8 * int64_t{first_column} +
                       vendor::thread_index() % 32 * 8;
      unrolled<kColumns / 8>([&](int block) {
        const auto* from = reinterpret_cast<const char*>(first + 256 * block);
        const auto own = Pack<T, float, 8>::load(from).widen();
        unrolled<8>([&](int c) { elements[r][8 * block + c] = own[c]; });
      });
    });
  }
};

// The columns' vectors, which a second product multiplies by the weights. With two pieces, each 64
// of their elements are a box of low halves and then one of high halves. In TF32, each square
// of 64 columns and 64 elements is transposed, and its columns are in the order that threads have.
template <class T, int kOwnBuffer, int kLength, int kOwnPieces>
struct Values {
  using Element = T;
  static constexpr int kBuffer = kOwnBuffer, kWidth = kLength, kPieces = kOwnPieces;
  static constexpr int kParts = (kWidth + kBoxElements - 1) / kBoxElements;
  static constexpr int kBoxes = kParts * kPieces * sizeof(T) / 2;
  // A thread's sums for each row of the last part, whose instruction is 16, 32 or 64 wide.
  static constexpr int kLastWidth = kWidth - (kParts - 1) * kBoxElements;
  static constexpr int kLastSums = kLastWidth > 32 ? 16 : kLastWidth > 16 ? 8 : 4;
};

// A tile's weights as the second product's left operand: TF32, or 16-bit pairs. `low` is what
// rounding took from `high`.
template <class T, int kRows, int kColumns>
struct RoundedWeights {
  static constexpr int kWords = kColumns * sizeof(T) / 4;
  uint32_t high[kRows][kWords], low[kRows][kWords];
};

}  // namespace jax_ops::pairs
