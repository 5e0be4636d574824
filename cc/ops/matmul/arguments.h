// What the reduced product's kernels are given, on any back end.
#pragma once

#include "core/ranked.h"
#include "core/row_reducer.h"
#include "core/rows.h"
#include "core/unary.h"

namespace jax_ops::matmul {

// A broadcast axis has a stride of 0.
struct MatrixView : RowView {
  int64_t column_stride;
};

// Python pads an array that has one row to a multiple of this, so no load of it needs a test.
constexpr int kTileColumns = 256;

// What happens to each element of rows · columns, in order, if the call has that step. The steps up
// to kGain make E, which is what is reduced. The rest normalize it for storing.
//
// kExponential adds its term first. A call with both it and kGain is for the gradient of a soft
// cap, E = gain * tanh(u), and there it also multiplies by the slope of tanh.
// clang-format off
enum Step : int {
  kScale, kBias, kActivation, kResidual, kGain, kShift, kExponential, kFactor, kWeight, kOffset, kSteps
};
constexpr const char* kStepNames[kSteps] = {
  "scale", "bias", "activation", "residual", "gain", "shift", "exponential", "factor", "weight", "offset"
};
// clang-format on

JAX_OPS_SHARED constexpr bool multiplies(int step) {
  return step == kScale || step == kGain || step == kFactor || step == kWeight;
}

// The k best elements of each split of each row, in order: arrays of groups × rows × splits × k.
struct Best : BestSpace {
  char* values;
  int* indices;
  int64_t list_bytes;

  template <class Acc>
  JAX_OPS_SHARED BestRow<Acc> at(int64_t first) const {
    return {reinterpret_cast<Acc*>(values) + first, indices + first};
  }
};

// So that NaN ranks after every distance, it becomes -inf, and -inf the lowest finite number.
template <class Math, class V>
JAX_OPS_SHARED V nearness(V negated_square) {
  const V bounded = Math::max_or_nan(negated_square, Math::splat(-Math::kLargest));
  return bounded == bounded ? bounded : Math::splat(-Math::kInfinity);
}

struct Product {
  RowSpace space;  // Its width is the number of columns.
  int64_t depth;
  MatrixView rows, columns;  // A row of either runs along K.
  bool exact;                // float32 is not rounded to TF32.
  bool differences;  // In place of the product: minus the squared distance, as `nearness` gives it.
  const int* gate;   // If there is one and it is 0, the call does nothing.

  uint32_t steps;  // A bit for each that the call has.
  // Only a bias or a residual may vary along both axes. All the rest have the accumulator's type.
  MatrixView terms[kSteps];
  Unary activation;
  MatrixView where;
  MatrixView where_bits;  // On a GPU, in place of a mask that has one row: a bit for each column.
  MatrixView left_out;    // For each row, the index of one column that does not count.
  const int* limit;       // If there is one, no column from it on counts.

  MatrixView
      product;  // What is left out is 0 after kExponential, and else spoiled by any reduction.
  // Each row is reduced in `splits` parts. A field is a dense array of groups × splits × rows.
  int splits;
  int band_rows;
  uint32_t wanted;
  char* fields[kFields];
  Best best;

  // What `deal` in schedule.h settles.
  uint32_t items, blocks, first_item;
  int tile_stride;

  JAX_OPS_SHARED bool has(int step) const { return steps >> step & 1; }
  JAX_OPS_SHARED bool is_skipped() const { return gate && *gate == 0; }
  JAX_OPS_SHARED int width() const { return limit ? *limit : static_cast<int>(space.width); }

  // The steps that make E, and those that follow.
  JAX_OPS_SHARED uint32_t steps_of(bool normalizing) const {
    return steps & (normalizing ? ~0u << kShift : (1u << kShift) - 1);
  }

  template <class Acc>
  JAX_OPS_SHARED BestRow<Acc> best_row(uint32_t group, int split, int64_t row) const {
    return best.at<Acc>(((group * space.rows + row) * splits + split) * best.k);
  }

  template <class T>
  JAX_OPS_SHARED void store(Field field, uint32_t group, int split, int64_t row, T value) const {
    if (!(wanted & bit(field))) return;
    const int64_t part = int64_t{group} * splits + split;
    reinterpret_cast<T*>(fields[field])[part * space.rows + row] = value;
  }
};

}  // namespace jax_ops::matmul
