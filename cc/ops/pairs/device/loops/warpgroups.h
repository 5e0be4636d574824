// The main loop for Hopper. Each of kGroups warpgroups multiplies and reduces 64 rows, so that
// one's formula overlaps another's products. One more warpgroup feeds them.
#pragma once

#include "gpu/device/matrix.h"
#include "gpu/device/wgmma.h"
#include "ops/pairs/device/loops/producer.h"

namespace jax_ops::pairs {

// How a tile's products follow each other.
enum class Order {
  kStreaming,   // The ring cannot hold a tile, so each box is released as soon as it is multiplied.
  kInTurn,      // The dot products, the formula, and the second products.
  kOverlapping  // The second products go on during the next tile's formula.
};

template <class Formula, int kGroups, int kThreadColumns, int kResident, int kRing, int kRowCopies,
          Order kOrder>
class WarpgroupLoop {
 public:
  static constexpr int kRows = 2, kColumns = kThreadColumns, kTileColumns = 4 * kColumns;
  static constexpr int kThreads = 128 * (kGroups + 1), kBlocks = kResident;
  static constexpr bool kOverlaps = kOrder == Order::kOverlapping;
  using Layout = QuadLayout;
  template <class Values>
  using Weights = RoundedWeights<typename Values::Element, kRows, kColumns>;
  using Shared = Pipeline<Formula, 64 * kGroups, kTileColumns, kRing, kRowCopies>;
  using Work = typename Shared::Work;
  static constexpr int kSharedBytes = 1024 + sizeof(Shared);

  template <class Reduce>
  JAX_OPS_DEVICE static void run(const typename Formula::Arguments& arguments, Reduce reduce) {
    // The shuffles tell the compiler that these are the same in the whole warp.
    const uint32_t start = (hopper::shared_address(vendor::shared_memory()) + 1023) / 1024 * 1024;
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, start, 0)));
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) shared.init(), hopper::fence_for_copies();
    __syncthreads();
    if (warp >= 4 * kGroups) {
      hopper::give_up_registers<kProducerRegisters>();
      if (warp > 4 * kGroups) {
        if (Shared::kHasColumns) shared.stage_columns(arguments, warp - 4 * kGroups - 1);
      } else if (threadIdx.x % 32 == 0) {
        shared.load_boxes(arguments);
      }
    } else {
      hopper::take_registers<(kAllRegisters - kProducerRegisters) / kGroups / 8 * 8>();
      WarpgroupLoop loop(shared, warp / 4);
      shared.template each_work<false>(arguments, [&](const Work& work) { reduce(loop, work); });
    }
  }

  JAX_OPS_DEVICE void begin(const Work&) {
    if (Shared::kRowBoxes) shared_.rows.await(rows_);
  }

  JAX_OPS_DEVICE void release_rows() {
    if (Shared::kRowBoxes) shared_.rows.release(rows_), ++rows_;
  }

  JAX_OPS_DEVICE const auto* stage(const Work&, int) const {
    if (Shared::kHasColumns) shared_.columns.await(columns_);
    return shared_.staged[columns_.place];
  }

  JAX_OPS_DEVICE void release_columns() {
    if (Shared::kHasColumns) shared_.columns.release(columns_), ++columns_;
  }

  template <class Products>
  JAX_OPS_DEVICE void start_dots(Products& products) {
    if constexpr (kStreams) {
      Dots::each([&](auto dot) { stream(dot, products[dot.kNumber]); });
    } else if constexpr (Dots::kCount > 0) {
      each_box(dots_, [&](auto operand, Box box) {
        if (operand.kInDots) shared_.boxes.await(box);
      });
      hopper::fence_products();
      Dots::each([&](auto dot) {
        unrolled<dot.kBoxes>([&](int box) {
          const Box at = Shared::template turn_of<decltype(dot)::kColumns>(dots_, box);
          start(dot, box, box == dot.kBoxes - 1, at, products[dot.kNumber]);
        });
      });
      hopper::commit_products();
    }
  }

  template <int kPending, class Products>
  JAX_OPS_DEVICE void await_dots(Products& products) {
    if constexpr (!kStreams && Dots::kCount > 0) {
      hopper::wait_groups<kPending>();
      Dots::each([&](auto dot) { pin(products[dot.kNumber]); });
      each_box(dots_, [&](auto operand, Box box) {
        if (!operand.kInValues) shared_.boxes.release(box);
      });
      dots_ = dots_ + Shared::kTileBoxes;
    }
  }

  // Starts to add the weights times all the values to the sums.
  template <class Values>
  JAX_OPS_DEVICE void start_values(Values, const Weights<Values>& weights,
                                   float (&sums)[Values::kParts][kRows][16]) {
    if constexpr (kIsSame<typename Values::Element, TensorFloat32>) {
      start_transposed<Values>(weights, sums[0]);
    } else {
      // One instruction takes two boxes, if the ring's end cannot come between them. The assembler
      // refuses one that needs more registers than a thread starts with.
      constexpr int kFirst = Shared::ColumnOperands::template kBoxesBefore<Values::kBuffer>;
      constexpr bool kAreNeighbours = !kStreams && (kRing | Shared::kTileBoxes | kFirst) % 2 == 0;
      start_values<Values, 0, kAreNeighbours && kFirstRegisters >= 96 ? 2 : 1>(weights, sums);
    }
  }

  // Gives the weights times one part of values that have two pieces. The smallest terms go first.
  template <class Values>
  JAX_OPS_DEVICE void multiply_part(Values, int part, const Weights<Values>& weights,
                                    float (&sums)[kRows][16]) {
    const auto sum = [&](int r, int c) -> float& { return sums[r][c]; };
    const Box low = await_box<Values>(2 * part), high = await_box<Values>(2 * part + 1);
    hopper::fence_products();
    start<Values, 16>(weights.high, low, sum, false);
    start<Values, 16>(weights.low, high, sum, true);
    start<Values, 16>(weights.high, high, sum, true);
    hopper::commit_products(), hopper::wait_groups<0>();
    pin(sums);
    if (kStreams) shared_.boxes.release(low), shared_.boxes.release(high);
  }

  JAX_OPS_DEVICE void commit_values() {
    if (kHasValues && !kStreams) hopper::commit_products();
  }

  JAX_OPS_DEVICE void await_values(bool has_started) {
    if constexpr (kHasValues && !kStreams) {
      hopper::wait_groups<0>();
      if (!has_started) return;
      each_box(values_, [&](auto operand, Box box) {
        if (operand.kInValues) shared_.boxes.release(box);
      });
      values_ = values_ + Shared::kTileBoxes;
    }
  }

  JAX_OPS_DEVICE static void pin(float& sum) { hopper::pin(sum); }
  JAX_OPS_DEVICE static uint32_t round(float x) { return hopper::round_to_tensor_float(x); }

 private:
  using Box = Turn<kRing>;
  using Dots = typename Formula::Dots;
  static constexpr bool kStreams = kOrder == Order::kStreaming;
  static constexpr bool kHasValues = Formula::AllValues::kCount > 0;
  static constexpr int kFirstRegisters = (1 << 16) / kResident / kThreads / 8 * 8;
  // For one thread of each warpgroup together. jax_ops/_src/pairs/plan.py counts on these.
  static constexpr int kAllRegisters = kFirstRegisters * (kGroups + 1);
  static constexpr int kProducerRegisters = kGroups * kResident == 2 ? 40 : 32;

  JAX_OPS_DEVICE WarpgroupLoop(Shared& shared, int group)
      : shared_(shared),
        row_boxes_(shared.row_boxes[0][64 * group]),
        column_boxes_(shared.column_boxes) {}

  template <int kCount>
  JAX_OPS_DEVICE static void pin(float (&sums)[kRows][kCount]) {
    unrolled<kRows>([&](int r) { unrolled<kCount>([&](int c) { pin(sums[r][c]); }); });
  }

  template <class Use>
  JAX_OPS_DEVICE static void each_box(Box tile, Use use) {
    Shared::ColumnOperands::each([&](auto operand) {
      unrolled<operand.kBoxes>([&](int box) {
        use(operand, Shared::template turn_of<decltype(operand)::kBuffer>(tile, box));
      });
    });
  }

  // One box of a dot product.
  template <class Dot>
  JAX_OPS_DEVICE void start(Dot, int box, bool is_last, Box at, float (&sums)[kRows][kColumns]) {
    constexpr int kFirst = Formula::RowOperands::template kBoxesBefore<Dot::kRows>;
    const int own = Shared::kKeepsRows ? rows_.place * Shared::kRowBoxes + kFirst + box : at.place;
    unrolled<4>([&](int step) {
      if (is_last && step * Dot::kElements / 4 > (Dot::kDepth - 1) % Dot::kElements) return;
      hopper::start_step<typename Dot::Element, kColumns>(
          [&](int r, int c) -> float& { return sums[r][c]; }, row_boxes_.at(own, 32 * step),
          column_boxes_.at(at.place, 32 * step), Dot::kContinues || box > 0 || step > 0);
    });
  }

  template <class Dot>
  JAX_OPS_DEVICE void stream(Dot dot, float (&sums)[kRows][kColumns]) {
    Box earlier;
    const auto next = [&](int box, bool is_last) __attribute__((always_inline)) {
      shared_.boxes.await(dots_);
      hopper::fence_products(), start(dot, box, is_last, dots_, sums), hopper::commit_products();
      if (box > 0) hopper::wait_groups<1>(), shared_.boxes.release(earlier);
      earlier = dots_, ++dots_;
    };
#pragma unroll(Dot::kBoxes <= 4 ? 4 : 1)
    for (int box = 0; box < Dot::kBoxes - 1; ++box) next(box, false);
    next(Dot::kBoxes - 1, true);
    hopper::wait_groups<0>(), pin(sums);
    shared_.boxes.release(earlier);
  }

  // A stream has one order, so there this is the next box.
  template <class Values>
  JAX_OPS_DEVICE Box await_box(int box) {
    constexpr bool kHasArrived = Dots::template kMultiplies<Values::kBuffer>;
    const Box at = kStreams ? dots_ : Shared::template turn_of<Values::kBuffer>(values_, box);
    if (kStreams) ++dots_;
    if (!kHasArrived) shared_.boxes.await(at);
    return at;
  }

  // The weights times the first 4 × kCount elements of the values in these boxes.
  template <class Values, int kCount, class Sum>
  JAX_OPS_DEVICE void start(const uint32_t (&pairs)[kRows][kColumns / 2], Box at, Sum sum,
                            bool adds) {
    unrolled<kColumns / 4>([&](int step) {
      const int c = 2 * step, offset = step * sizeof(hopper::Box<16>);
      const uint32_t own[4] = {pairs[0][c], pairs[1][c], pairs[0][c + 1], pairs[1][c + 1]};
      hopper::start_step<typename Values::Element, kCount>(
          sum, own, column_boxes_.at(at.place, offset), adds || step > 0);
    });
  }

  // For TF32 values, which are one part. A box has 32 of each 64 columns.
  template <class Values>
  JAX_OPS_DEVICE void start_transposed(const Weights<Values>& weights, float (&sums)[kRows][16]) {
    const auto& words = weights.high;
    unrolled<2>([&](int box) {
      const Box at = await_box<Values>(box);
      hopper::fence_products();
      unrolled<kColumns / 4>([&](int step) {
        const int square = step / 4, c = 16 * square + 8 * box + 2 * (step % 4);
        const uint32_t own[4] = {words[0][c], words[1][c], words[0][c + 1], words[1][c + 1]};
        hopper::start_step<TensorFloat32, Values::kLastSums>(
            [&](int r, int c) -> float& { return sums[r][c]; }, own,
            column_boxes_.at(at.place, square * sizeof(hopper::Box<64>) + step % 4 * 32), true);
      });
      if (kStreams) hopper::commit_products(), hopper::wait_groups<0>(), shared_.boxes.release(at);
    });
  }

  // From part number kPart on, in the widest instructions that the values fill.
  template <class Values, int kPart, int kAtOnce>
  JAX_OPS_DEVICE void start_values(const Weights<Values>& weights,
                                   float (&sums)[Values::kParts][kRows][16]) {
    if constexpr (constexpr int kLeft = Values::kWidth - kPart * kBoxElements; kLeft > 0) {
      constexpr int kCount = kLeft > 96 && kAtOnce == 2 ? 32 : kLeft > 64 ? 16 : Values::kLastSums;
      const Box at = await_box<Values>(kPart);
      if (kCount == 32) await_box<Values>(kPart + 1);
      const auto sum = [&](int r, int c) -> float& { return sums[kPart + c / 16][r][c % 16]; };
      hopper::fence_products();
      start<Values, kCount>(weights.high, at, sum, true);
      if (kStreams) hopper::commit_products(), hopper::wait_groups<0>(), shared_.boxes.release(at);
      start_values<Values, kPart + (kCount + 15) / 16, kAtOnce>(weights, sums);
    }
  }

  Shared& shared_;
  const hopper::Descriptor<64 * kGroups> row_boxes_;
  const hopper::Descriptor<kTileColumns> column_boxes_;
  Box dots_, values_;  // The first boxes of the tiles whose products are next.
  Turn<Shared::kRowPlaces> rows_;
  Turn<Shared::kStagingWarps> columns_;
};

}  // namespace jax_ops::pairs
