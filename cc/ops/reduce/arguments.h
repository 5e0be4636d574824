// What the reductions' and the softmax's kernels are given, on any back end.
#pragma once

#include "core/row_reducer.h"
#include "core/rows.h"

namespace jax_ops::reduce {

// Results that follow from the fields, and that a kernel finishes itself if it has whole rows.
enum Finished : int { kAverage = kFields, kAverageSquare, kVariance, kLogSumExp, kOutputs };
constexpr const char* kFinishedNames[] = {"average", "average_square", "variance", "logsumexp"};

// x is a dense array of groups × length × inner, and each output one of groups × parts × inner.
//
// With inner = 1 a part is a stretch of a row. Otherwise part p has every `parts`-th place from p,
// and its indices count those: memory is then read in order, as rows of parts × inner.
struct Reduction {
  RowSpace space;
  int64_t length, inner, parts;
  const char* x;
  DType dtype;
  RowView where;  // Its row stride is along the length.
  int64_t where_inner_stride;
  uint32_t wanted, stored;  // A bit for each field to work out, and for each output.
  char* outputs[kOutputs];

  JAX_OPS_SHARED int64_t stretch() const { return round_up(ceil_div(length, parts), 1024); }

  // Calls `store(output, value)` for each output that the call has, among those of `fields`.
  template <class Math, class Store>
  JAX_OPS_SHARED void finish(uint32_t fields, const RowReducer<Math>& state, Store store) const {
    const auto has = [&](int output) { return stored >> output & 1; };
    if (stored % (1u << kFields)) {  // One test spares a short row those of all the fields.
      state.finish([&](Field field, auto value) {
        if (fields & bit(field) && has(field)) store(field, value);
      });
    }
    if (fields & bit(kSum) && has(kAverage)) store(kAverage, state.sum / state.count);
    if (fields & bit(kSquares) && has(kAverageSquare))
      store(kAverageSquare, state.squares / state.count);
    if (fields & bit(kMean) && has(kVariance)) store(kVariance, state.deviations / state.count);
    if (fields & bit(kLevel) && has(kLogSumExp))
      store(kLogSumExp, state.exponentials.level + Math::log(state.exponentials.sum));
  }
};

struct Softmax {
  RowSpace space;
  bool is_log;
  RowView x, where;
  // A row's logsumexp, in two parts. The backward pass of a log-softmax reads them and `x`; that of
  // a softmax reads `y` as its `x`.
  RowView level, log_sum;
  RowView y, d_y, d_x;
  char* workspace;
};

}  // namespace jax_ops::reduce
