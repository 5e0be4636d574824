// The main loop for Hopper. Each of kGroups warpgroups multiplies and reduces 64 rows, so that
// one's formula overlaps another's products. In one more warpgroup, the first warp feeds a ring of
// boxes by TMA, and the other three take turns to work out a tile's columns.
//
// The rows' operands stay in shared memory, for kRowCopies work tiles at once, so that the next
// one's can be on their way. With none they go through the ring too.
#pragma once

#include "gpu/device/matrix.h"
#include "gpu/device/wgmma.h"
#include "ops/pairs/device/products.h"

namespace jax_ops::pairs {

template <class Formula, int kGroups, int kThreadColumns, int kRing, int kRowCopies>
class WarpgroupLoop {
 public:
  static constexpr int kRows = 2, kColumns = kThreadColumns, kTileColumns = 4 * kColumns;
  static constexpr int kBlockRows = 64 * kGroups, kConsumers = 128 * kGroups;
  static constexpr int kThreads = kConsumers + 128, kBlocks = 1;
  using Layout = QuadLayout;
  using Arguments = typename Formula::Arguments;
  using Work = WorkTile<Arguments, kBlockRows, kTileColumns>;

  template <class Reduce>
  JAX_OPS_DEVICE static void run(const Arguments& arguments, Reduce reduce) {
    // The shuffles tell the compiler that these are the same in the whole warp.
    const uint32_t start = (hopper::shared_address(vendor::shared_memory()) + 1023) / 1024 * 1024;
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, start, 0)));
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
      shared.boxes.init(), shared.columns.init(), shared.rows.init(), shared.works.init();
      hopper::fence_for_copies();
    }
    __syncthreads();
    if (warp >= kConsumers / 32) {
      hopper::give_up_registers<kGroups == 2 ? 40 : 32>();
      if (warp > kConsumers / 32) {
        if (kHasColumns) stage_columns(arguments, shared, warp - kConsumers / 32 - 1);
      } else if (threadIdx.x == kConsumers) {
        load_boxes(arguments, shared);
      }
    } else {
      hopper::take_registers<kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112>();
      WarpgroupLoop loop(shared, warp / 4);
      each_work<false>(arguments, shared, [&](const Work& work) {
        if (kRowBoxes) shared.rows.await(loop.rows_);
        reduce(loop, work);
        if (kRowBoxes) shared.rows.release(loop.rows_), ++loop.rows_;
      });
    }
  }

  JAX_OPS_DEVICE const auto* stage(const Work&, int) const {
    if (kHasColumns) shared_.columns.await(tile_);
    return shared_.staged[tile_.place];
  }

  JAX_OPS_DEVICE void release() {
    if (kHasColumns) shared_.columns.release(tile_), ++tile_;
    row_box_ = 0;
  }

  template <class Dot>
  JAX_OPS_DEVICE void multiply(Dot, float (&sums)[kRows][kColumns]) {
    constexpr auto kForm =
        kIsSame<typename Dot::Element, Float16> ? hopper::Form::kFloat16 : hopper::Form::kBFloat16;
    constexpr int kLastSteps = (Dot::kDepth - 1) % kBoxElements / 16 + 1;
    hopper::SumBits<kColumns> bits;
    if (Dot::kContinues) to_bits(sums, bits);
    Turn<kRing> earlier;
    const auto start = [&](auto steps, int box) __attribute__((always_inline)) {
      shared_.boxes.await(box_);
      const auto& rows =
          shared_.row_boxes[kKeepsRows ? rows_.place * kRowBoxes + row_box_++ : box_.place];
      hopper::multiply<kForm, steps.kValue>(
          bits, rows[64 * group_], shared_.column_boxes[box_.place], Dot::kContinues || box > 0);
      if (box > 0) hopper::wait_earlier_products(), shared_.boxes.release(earlier);
      earlier = box_, ++box_;
    };
#pragma unroll(Dot::kBoxes <= 4 ? 4 : 1)
    for (int box = 0; box < Dot::kBoxes - 1; ++box) start(Index<4>{}, box);
    start(Index<kLastSteps>{}, Dot::kBoxes - 1);
    hopper::wait_products(bits);
    shared_.boxes.release(earlier);
    hopper::to_floats(bits, kForm, sums);
  }

  // For the next 64 elements of the values. The smallest terms go first.
  template <class Values>
  JAX_OPS_DEVICE void multiply(Values, const Halves<kRows, kColumns>& weights,
                               float (&sums)[kRows][16], bool continues) {
    using T = typename Values::Element;
    hopper::SumBits<16> bits;
    if (continues) to_bits(sums, bits);
    const Turn<kRing> first = box_;
    if constexpr (Values::kPieces == 2) {
      shared_.boxes.await(box_);
      hopper::multiply<T>(bits, weights.high, shared_.column_boxes[box_.place], continues);
      continues = true, ++box_;
    }
    shared_.boxes.await(box_);
    const void* box = shared_.column_boxes[box_.place];
    if constexpr (Values::kPieces == 2) hopper::multiply<T>(bits, weights.low, box, true);
    hopper::multiply<T>(bits, weights.high, box, continues);
    hopper::wait_products(bits);
    if constexpr (Values::kPieces == 2) shared_.boxes.release(first);
    shared_.boxes.release(box_), ++box_;
    hopper::to_floats(bits, hopper::Form::kFloat16, sums);
  }

 private:
  using Column = typename Formula::Column;
  static constexpr bool kKeepsRows = kRowCopies > 0, kHasColumns = Formula::kHasColumns;
  static constexpr int kRowPlaces = max(kRowCopies, 1);
  static constexpr int kRowBoxes = kKeepsRows ? Formula::Dots::kBoxes : 0, kStagingWarps = 3;

  // A place in a ring, and how many times round it has been.
  template <int kPlaces>
  struct Turn {
    uint32_t place = 0, round = 0;

    JAX_OPS_DEVICE void operator++() {
      if (++place == kPlaces) place = 0, ++round;
    }
  };

  // The barriers of a ring that kWriters threads fill and kReaders empty.
  template <int kPlaces, int kWriters, int kReaders>
  struct Ring {
    hopper::Barrier filled[kPlaces], emptied[kPlaces];

    JAX_OPS_DEVICE void init() {
      unrolled<kPlaces>([&](int i) { filled[i].init(kWriters), emptied[i].init(kReaders); });
    }

    JAX_OPS_DEVICE hopper::Barrier& acquire(Turn<kPlaces> turn) {
      emptied[turn.place].wait(turn.round - 1);
      return filled[turn.place];
    }

    JAX_OPS_DEVICE void await(Turn<kPlaces> turn) { filled[turn.place].wait(turn.round); }
    JAX_OPS_DEVICE void release(Turn<kPlaces> turn) { emptied[turn.place].arrive(); }
  };

  // Only wgmma reads boxes, and a warp waits for that as one. So one of its threads releases them.
  template <int kPlaces>
  struct BoxRing : Ring<kPlaces, 1, kConsumers / 32> {
    JAX_OPS_DEVICE void release(Turn<kPlaces> turn) { this->emptied[turn.place].arrive_for_warp(); }
  };

  struct Shared {
    alignas(1024) hopper::Box<kTileColumns> column_boxes[kRing];
    hopper::Box<kBlockRows> row_boxes[kKeepsRows ? max(kRowCopies * kRowBoxes, 1) : kRing];
    alignas(16) Column staged[kStagingWarps][kTileColumns];
    BoxRing<kRing> boxes;
    Ring<kStagingWarps, 32, kConsumers> columns;
    BoxRing<kRowPlaces> rows;
    Ring<2, 1, kConsumers + kHasColumns * 32 * kStagingWarps> works;
    uint32_t work_numbers[2];
  };

 public:
  static constexpr int kSharedBytes = 1024 + sizeof(Shared);

 private:
  JAX_OPS_DEVICE WarpgroupLoop(Shared& shared, int group) : shared_(shared), group_(group) {}

  template <int kCount>
  JAX_OPS_DEVICE static void to_bits(const float (&sums)[kRows][kCount],
                                     hopper::SumBits<kCount>& bits) {
    unrolled<kRows>(
        [&](int r) { unrolled<kCount>([&](int c) { bits[r][c] = __float_as_uint(sums[r][c]); }); });
  }

  // Under a tile map work tiles are uneven, so a block takes the next when it is ready for it. The
  // last buffer counts those that were taken, and the thread that loads boxes tells the other
  // warps.
  template <bool kLoadsBoxes, class Use>
  JAX_OPS_DEVICE static void each_work(const Arguments& arguments, Shared& shared, Use use) {
    if constexpr (!Work::kHasTileMap) {
      Work::each(arguments, use);
    } else {
      Turn<2> turn;
      for (uint32_t number = blockIdx.x; number < uint32_t(arguments.work_tiles); ++turn) {
        use(Work(arguments, number));
        if constexpr (kLoadsBoxes) {
          char* const taken = arguments.buffers[sizeof(arguments.buffers) / sizeof(char*) - 1];
          number = gridDim.x + atomicAdd(reinterpret_cast<uint32_t*>(taken), 1);
          hopper::Barrier& filled = shared.works.acquire(turn);
          shared.work_numbers[turn.place] = number;
          filled.arrive();
        } else {
          shared.works.await(turn);
          number = __shfl_sync(~0u, shared.work_numbers[turn.place], 0);
          shared.works.release(turn);
        }
      }
    }
  }

  JAX_OPS_DEVICE static void stage_columns(const Arguments& arguments, Shared& shared,
                                           uint32_t warp) {
    Turn<kStagingWarps> turn;
    each_work<false>(arguments, shared, [&](const Work& work) {
      for (const auto place : work.tiles()) {
        const int first = place.first_column;
        if (turn.place == warp) {
          hopper::Barrier& filled = shared.columns.acquire(turn);
#pragma unroll(sizeof(Column) <= 8 ? 2 : 1)
          for (int step = 0; step < kTileColumns; step += 32) {
            const int own = step + threadIdx.x % 32;
            shared.staged[warp][own] = Formula::column(work, min(first + own, work.columns() - 1));
          }
          filled.arrive();
        }
        ++turn;
      }
    });
  }

  JAX_OPS_DEVICE static void load_boxes(const Arguments& arguments, Shared& shared) {
    Turn<kRing> turn;
    Turn<kRowPlaces> rows;
    each_work<true>(arguments, shared, [&](const Work& work) {
      const auto load = [&](void* to, hopper::Barrier& filled, int buffer, int row, int box) {
        const auto& map = reinterpret_cast<const hopper::TensorMap&>(arguments.maps[buffer]);
        const int64_t matrix = work.batch_offset(buffer);
        map.load(to, filled, {int(matrix >> 32), row, box * kBoxElements}, int(matrix));
      };
      const auto load_ring = [&](int boxes, int first, int columns, int streamed_rows) {
        JAX_OPS_ROLLED
        for (int box = 0; box < boxes; ++box, ++turn) {
          hopper::Barrier& filled = shared.boxes.acquire(turn);
          filled.arrive_and_expect(sizeof(shared.column_boxes[0]) +
                                   (streamed_rows < 0 ? 0 : sizeof(shared.row_boxes[0])));
          load(shared.column_boxes[turn.place], filled, columns, first, box);
          if (streamed_rows >= 0)
            load(shared.row_boxes[turn.place], filled, streamed_rows, work.first_row, box);
        }
      };
      if (kRowBoxes) {
        hopper::Barrier& filled = shared.rows.acquire(rows);
        filled.arrive_and_expect(kRowBoxes * sizeof(shared.row_boxes[0]));
        int place = rows.place * kRowBoxes;
        Formula::Dots::each([&](auto dot) {
          for (int box = 0; box < dot.kBoxes; ++box)
            load(shared.row_boxes[place++], filled, dot.kRows, work.first_row, box);
        });
        ++rows;
      }
      for (const auto place : work.tiles()) {
        const int first = place.first_column;
        Formula::Dots::each([&](auto dot) {
          load_ring(dot.kBoxes, first, dot.kColumns, kKeepsRows ? -1 : dot.kRows);
        });
        Formula::AllValues::each(
            [&](auto values) { load_ring(values.kBoxes, first, values.kBuffer, -1); });
      }
    });
  }

  Shared& shared_;
  const int group_;
  Turn<kRing> box_;
  Turn<kRowPlaces> rows_;
  Turn<kStagingWarps> tile_;
  int row_box_ = 0;
};

}  // namespace jax_ops::pairs
