// Adds each weight to the entry of a table that its place names, with the same bits in every run.
#pragma once

#include "ops/pairs/device/exact_sum.h"
#include "ops/pairs/device/sinks/sink.h"

namespace jax_ops::pairs {

// The buffer has 2^kCopyBits copies of the table, so that threads seldom add to the same word.
template <class Loop, int kBuffer, int kWeight, int kPlace, int kEntries, int kCopyBits>
class TableSink : public WithoutProduct {
  using Work = typename Loop::Work;

 public:
  JAX_OPS_DEVICE explicit TableSink(const Work& work) {
    const uint32_t copy = (work.serial * 97 + vendor::thread_index()) % (1 << kCopyBits);
    words_ = work.template at<int64_t>(kBuffer, 0, 0) + copy * (Addend::kNotFinite + 1) * kEntries;
  }

  // A run of pairs with one place, as in a bucket of distances, is first summed in a register.
  template <class Weights>
  JAX_OPS_DEVICE void add(const Work& work, int r, int, const Weights& weights, bool counts) {
    const int row = work.first_row + Loop::Layout::template row<Loop::kRows>(r);
    if (!counts || row >= work.rows()) return;
    if (const int place = weights.places[kPlace]; place != place_) flush(), place_ = place;
    sum_ += weights.of[kWeight];
  }

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile&) {}

  JAX_OPS_DEVICE void finish(const Work&) { flush(); }

 private:
  JAX_OPS_DEVICE void flush() {
    const Addend addend = Addend::of(sum_);
    if (sum_ != 0) vendor::atomic_add(words_ + (addend.word * kEntries + place_), addend.amount);
    sum_ = 0;
  }

  int64_t* words_;
  int place_ = 0;
  float sum_ = 0;
};

}  // namespace jax_ops::pairs
