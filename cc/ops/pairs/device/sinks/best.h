// Each row's best weight, or its k best. The indices' buffer follows that of the values.
#pragma once

#include "gpu/device/best_lists.h"
#include "ops/pairs/device/sinks/sink.h"

namespace jax_ops::pairs {

// A tile's weights, with -inf for those that are left out, and a bit for each that counts.
template <class Loop, int kWeight>
class RankedTile : public WithoutProduct {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;

 public:
  template <class Weights>
  JAX_OPS_DEVICE void add(const Work&, int r, int c, const Weights& weights, bool counts) {
    values_[r][c] = counts ? weights.of[kWeight] : -ScalarMath<Acc>::kInfinity;
    counted_[r] = (c == 0 ? 0 : counted_[r]) | uint32_t{counts} << c;
  }

 protected:
  Acc values_[Loop::kRows][Loop::kColumns];
  uint32_t counted_[Loop::kRows];
};

template <class Loop, int kBuffer, int kWeight>
class LargestSink : public RankedTile<Loop, kWeight> {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;
  using Entry = Ranked<Acc>;
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;

 public:
  JAX_OPS_DEVICE explicit LargestSink(const Work&) {
    unrolled<kRows>([&](int r) { best_[r] = Entry::unfilled(); });
  }

  // Few tiles have a new best, so only those look for its place.
  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work&, const Tile& tile) {
    unrolled<kRows>([&](int r) {
      const Acc(&values)[kColumns] = this->values_[r];
      Acc chains[2] = {values[0], values[1]};
      unrolled<kColumns - 2>([&](int c) {
        chains[c % 2] = ScalarMath<Acc>::max_or_nan(chains[c % 2], values[c + 2]);
      });
      const Acc top = ScalarMath<Acc>::max_or_nan(chains[0], chains[1]);
      if (top < best_[r].value) return;
      uint32_t equal = 0;
      unrolled<kColumns>(
          [&](int c) { equal |= uint32_t{values[c] == top || values[c] != values[c]} << c; });
      equal &= this->counted_[r];
      if (equal) best_[r].merge({top, tile.column(vendor::bit_width(equal & -equal) - 1)});
    });
  }

  JAX_OPS_DEVICE void finish(const Work& work) const {
    unrolled<kRows>([&](int r) {
      const Entry best = merge_row<typename Loop::Layout>(best_[r]);
      const int row = Loop::Layout::template row<kRows>(r);
      const BestRow<Acc> to{work.result(kBuffer, row), work.template result<int>(kBuffer + 1, row)};
      if (to.values && Loop::Layout::first_column() == 0) to.set(0, best);
    });
  }

 private:
  Entry best_[kRows];
};

// The lists' workspace is the buffer after the indices.
template <class Loop, int kBuffer, int kWeight>
class BestSink : public RankedTile<Loop, kWeight> {
  using Work = typename Loop::Work;
  using Acc = typename Work::Acc;

 public:
  JAX_OPS_DEVICE explicit BestSink(const Work& work) : lists_(space(work), rows(work)) {}

  template <class Tile>
  JAX_OPS_DEVICE void end_tile(const Work& work, const Tile& tile) {
    lists_.add(space(work), Counted<Tile>{tile, this->counted_}, this->values_);
  }

  JAX_OPS_DEVICE void finish(const Work& work) {
    lists_.finish(space(work), rows(work), [&](int row) {
      return BestRow<Acc>{work.result(kBuffer, row), work.template result<int>(kBuffer + 1, row)};
    });
  }

 private:
  template <class Tile>
  struct Counted {
    const Tile& tile;
    const uint32_t* bits;

    JAX_OPS_DEVICE int column(int c) const { return tile.column(c); }
    JAX_OPS_DEVICE bool counts(int r, int c) const { return bits[r] >> c & 1; }

    template <class Use>
    JAX_OPS_DEVICE void each_column(Use use) const {
      unrolled<Loop::kColumns>([&](int c) { use(c, true); });
    }
  };

  JAX_OPS_DEVICE static int rows(const Work& work) { return work.rows() - work.first_row; }

  JAX_OPS_DEVICE static BestSpace space(const Work& work) {
    const auto& arguments = work.arguments;
    return {int(arguments.k), arguments.buffers[kBuffer + 2], uint32_t(arguments.list_entries),
            uint32_t(arguments.list_pitch)};
  }

  BestLists<Acc, typename Loop::Layout, Loop::kRows, Loop::kColumns> lists_;
};

}  // namespace jax_ops::pairs
