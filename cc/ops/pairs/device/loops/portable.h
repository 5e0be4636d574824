// The main loop for any GPU's matrix instructions: mma.sync, MFMA, or else the FMA units.
//
// Each box is copied while the one before is multiplied. The values are transposed, so that K is
// the last axis in the second product too.
#pragma once

#include "gpu/device/slice_source.h"
#include "ops/pairs/device/loops/direct.h"
#include "ops/pairs/device/products.h"

namespace jax_ops::pairs {

template <class Formula, int kThreadRows>
class PortableLoop : public SynchronousLoop {
 public:
  static constexpr int kThreads = 128, kBlocks = 1, kTileColumns = kBoxElements;
  static constexpr int kRows = kThreadRows, kColumns = kTileColumns / 4, kBlockRows = 32 * kRows;
  static constexpr int kHalfBytes = (kBlockRows + kTileColumns) * Slice::kRowBytes;
  static constexpr int kStageBytes = 2 * kHalfBytes;
  static constexpr int kSharedBytes =
      2 * kStageBytes + kTileColumns * sizeof(typename Formula::Column);
  using Layout = Instruction<Float16>;
  template <class Values>
  using Weights = RoundedWeights<typename Values::Element, kRows, kColumns>;
  using Work = WorkTile<typename Formula::Arguments, kBlockRows, kTileColumns>;

  template <class Reduce>
  JAX_OPS_DEVICE static void run(const typename Formula::Arguments& arguments, Reduce reduce) {
    Work::each(arguments, [&](const Work& work) {
      PortableLoop loop(work);
      reduce(loop, work);
    });
  }

  JAX_OPS_DEVICE void begin(const Work& work) {
    work_ = &work, ahead_ = work.tiles(), stage_ = 0;
    vendor::sync_block();  // Everyone has left the last member's boxes.
    fetch();
  }

  JAX_OPS_DEVICE const auto* stage(const Work& work, int first) const {
    return stage_columns<Formula, kTileColumns>(vendor::shared_memory() + 2 * kStageBytes, work,
                                                first);
  }

  template <class Products>
  JAX_OPS_DEVICE void start_dots(Products& products) {
    Formula::Dots::each([&](auto dot) { multiply(dot, products[dot.kNumber]); });
  }

  // Adds the weights times all the values to the sums.
  template <class Values>
  JAX_OPS_DEVICE void start_values(Values, const Weights<Values>& weights,
                                   float (&sums)[Values::kParts][kRows][kColumns]) {
    unrolled<Values::kParts>([&](int part) { multiply(Values{}, weights, sums[part], true); });
  }

  // Gives the weights times one part of the values.
  template <class Values>
  JAX_OPS_DEVICE void multiply_part(Values, int, const Weights<Values>& weights,
                                    float (&sums)[kRows][kColumns]) {
    multiply(Values{}, weights, sums, false);
  }

 private:
  static constexpr int kBoxes = Formula::Dots::kBoxes + Formula::AllValues::kBoxes;

  JAX_OPS_DEVICE explicit PortableLoop(const Work& work) : ahead_(work.tiles()) {}

  template <class Dot>
  JAX_OPS_DEVICE void multiply(Dot, float (&sums)[kRows][kColumns]) {
    if (!Dot::kContinues)
      unrolled<kRows>([&](int r) { unrolled<kColumns>([&](int c) { sums[r][c] = 0; }); });
    JAX_OPS_ROLLED
    for (int k = 0; k < Dot::kDepth; k += kBoxElements) {
      const int stage = next_box();
      JAX_OPS_ROLLED
      for (int half = 0; half < 2 && k + half * kBoxElements / 2 < Dot::kDepth; ++half)
        Instruction<typename Dot::Element>::multiply(sums, rows(stage, half), columns(stage, half));
    }
  }

  // For the next 64 elements of the values. The smallest terms go first.
  template <class Values>
  JAX_OPS_DEVICE void multiply(Values, const Weights<Values>& weights,
                               float (&sums)[kRows][kColumns], bool continues) {
    const auto add = [&](const uint32_t (&pairs)[kRows][kColumns / 2], int stage) {
      unrolled<2>([&](int half) {
        uint32_t own[kRows][4];
        unrolled<kRows>(
            [&](int r) { unrolled<4>([&](int i) { own[r][i] = pairs[r][4 * half + i]; }); });
        Instruction<typename Values::Element>::multiply(sums, own, columns(stage, half));
      });
    };
    if (!continues)
      unrolled<kRows>([&](int r) { unrolled<kColumns>([&](int c) { sums[r][c] = 0; }); });
    if constexpr (Values::kPieces == 2) add(weights.high, next_box());
    const int stage = next_box();
    if constexpr (Values::kPieces == 2) add(weights.low, stage);
    add(weights.high, stage);
  }

  JAX_OPS_DEVICE static Slice rows(int stage, int half) {
    return {vendor::shared_memory() + stage * kStageBytes + half * kHalfBytes};
  }

  JAX_OPS_DEVICE static Slice columns(int stage, int half) {
    return {rows(stage, half).first + kBlockRows * Slice::kRowBytes};
  }

  // Gives the stage that it is in.
  JAX_OPS_DEVICE int next_box() {
    if (vendor::has_async_copy()) vendor::wait_copies<0>();
    vendor::sync_block();  // Everyone's copies are in, and everyone has left the other stage.
    stage_ ^= 1;
    fetch();
    return stage_ ^ 1;
  }

  // Of kCount rows from `first`, in a matrix that has `count`.
  template <int kCount, class To>
  JAX_OPS_DEVICE void copy(To to, int buffer, int first, int count, int length, int k) const {
    const auto* matrix = reinterpret_cast<const char*>(work_->template at<uint16_t>(buffer, 0, 0));
    const SliceSource<kCount, kThreads> source(matrix, first, count, 2 * length);
    unrolled<2>([&](int half) {
      source.copy(to(stage_, half), 2 * k + half * Slice::kRowBytes, 2 * length);
    });
  }

  JAX_OPS_DEVICE void fetch() {
    if (ahead_.is_empty()) return;
    const int first = ahead_.front().first_column;
    int box = box_;
    const auto of_rows = [](int stage, int half) { return rows(stage, half); };
    const auto of_columns = [](int stage, int half) { return columns(stage, half); };
    Formula::Dots::each([&](auto dot) {
      if (0 <= box && box < dot.kBoxes) {
        const int k = box * kBoxElements;
        copy<kBlockRows>(of_rows, dot.kRows, work_->first_row, work_->rows(), dot.kDepth, k);
        copy<kTileColumns>(of_columns, dot.kColumns, first, work_->columns(), dot.kDepth, k);
      }
      box -= dot.kBoxes;
    });
    Formula::AllValues::each([&](auto values) {
      if (0 <= box && box < values.kBoxes) {
        const int count = values.kPieces == 1 ? values.kWidth : values.kBoxes * kBoxElements;
        const int length = (work_->columns() + 7) / 8 * 8;
        copy<kBoxElements>(of_columns, values.kBuffer, box * kBoxElements, count, length, first);
      }
      box -= values.kBoxes;
    });
    if (vendor::has_async_copy()) vendor::commit_copies();
    if (++box_ == kBoxes) box_ = 0, ahead_.take();
  }

  const Work* work_ = nullptr;
  typename Work::Tiles ahead_;  // With `box_` and `stage_`, what is fetched next, and where to.
  int box_ = 0, stage_ = 0;
};

}  // namespace jax_ops::pairs
