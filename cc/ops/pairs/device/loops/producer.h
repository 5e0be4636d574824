// The warpgroup that feeds Hopper's main loop. Its first warp fills a ring of boxes by TMA, and the
// other three take turns to work out a tile's columns.
//
// The rows' operands stay in shared memory, for kRowCopies work tiles at once, so that the next
// one's can be on their way. With none they go through the ring too.
#pragma once

#include "ops/pairs/device/loops/rings.h"
#include "ops/pairs/device/products.h"

namespace jax_ops::pairs {

template <class Formula, int kBlockRows, int kTileColumns, int kRing, int kRowCopies>
struct Pipeline {
  using Arguments = typename Formula::Arguments;
  using Work = WorkTile<Arguments, kBlockRows, kTileColumns>;
  using Column = typename Formula::Column;
  using ColumnOperands = typename Formula::ColumnOperands;
  static constexpr bool kKeepsRows = kRowCopies > 0, kHasColumns = Formula::kHasColumns;
  static constexpr int kConsumers = 2 * kBlockRows, kStagingWarps = 3;
  static constexpr int kRowPlaces = max(kRowCopies, 1), kTileBoxes = ColumnOperands::kBoxes;
  static constexpr int kRowBoxes = kKeepsRows ? Formula::RowOperands::kBoxes : 0;

  alignas(1024) hopper::Box<kTileColumns> column_boxes[kRing];
  hopper::Box<kBlockRows> row_boxes[kKeepsRows ? max(kRowCopies * kRowBoxes, 1) : kRing];
  alignas(16) Column staged[kStagingWarps][kTileColumns];
  BoxRing<kRing, kConsumers / 32> boxes;
  Ring<kStagingWarps, 32, kConsumers> columns;
  BoxRing<kRowPlaces, kConsumers / 32> rows;
  Ring<2, 1, kConsumers + kHasColumns * 32 * kStagingWarps> works;
  uint32_t work_numbers[2];

  JAX_OPS_DEVICE void init() { boxes.init(), columns.init(), rows.init(), works.init(); }

  // Box number `box` of an operand, in the tile that starts at `tile`.
  template <int kBuffer>
  JAX_OPS_DEVICE static Turn<kRing> turn_of(Turn<kRing> tile, int box) {
    const uint32_t steps = ColumnOperands::template kBoxesBefore<kBuffer> + box;
    return kRing % kTileBoxes ? tile + steps : Turn<kRing>{tile.place + steps, tile.round};
  }

  // Under a tile map work tiles are uneven, so a block takes the next when it is ready for it. The
  // buffer after the map counts those that were taken, and the thread that loads boxes tells the
  // other warps.
  template <bool kLoadsBoxes, class Use>
  JAX_OPS_DEVICE void each_work(const Arguments& arguments, Use use) {
    if constexpr (!Work::kHasTileMap) {
      Work::each(arguments, use);
    } else {
      Turn<2> turn;
      for (uint32_t number = blockIdx.x; number < uint32_t(arguments.work_tiles); ++turn) {
        use(Work(arguments, number));
        if constexpr (kLoadsBoxes) {
          auto* const taken =
              reinterpret_cast<uint32_t*>(arguments.buffers[Arguments::kTileMap + 1]);
          number = gridDim.x + atomicAdd(taken, 1);
          hopper::Barrier& filled = works.acquire(turn);
          work_numbers[turn.place] = number;
          filled.arrive();
        } else {
          works.await(turn);
          number = __shfl_sync(~0u, work_numbers[turn.place], 0);
          works.release(turn);
        }
      }
    }
  }

  JAX_OPS_DEVICE void stage_columns(const Arguments& arguments, uint32_t warp) {
    Turn<kStagingWarps> turn;
    Turn<kRing> tile;
    each_member<false>(arguments, [&](const Work& work) {
      for (auto tiles = work.tiles(); !tiles.is_empty(); ++turn) {
        const TilePlace place = tiles.take();
        if (turn.place == warp) {
          hopper::Barrier& filled = columns.acquire(turn);
#pragma unroll(sizeof(Column) <= 8 ? 2 : 1)
          for (int step = 0; step < kTileColumns; step += 32) {
            const int own = step + threadIdx.x % 32;
            staged[warp][own] = Formula::column(work, column(work, place, own));
          }
          if constexpr (Formula::kPresent >= 0) {
            if (place.is_masked) clear_absent(work, place, turn, tile);
          }
          filled.arrive();
        }
        if constexpr (Formula::kPresent >= 0) tile = tile + kTileBoxes;
      }
    });
  }

  JAX_OPS_DEVICE void load_boxes(const Arguments& arguments) {
    Turn<kRing> turn;
    Turn<kRowPlaces> of_rows;
    each_member<true>(arguments, [&](const Work& work) {
      const auto load = [&](void* to, hopper::Barrier& filled, int buffer, int row, int k) {
        const auto& map = reinterpret_cast<const hopper::TensorMap&>(arguments.maps[buffer]);
        const int64_t matrix = work.batch_offset(buffer);
        map.load(to, filled, {int(matrix >> 32), row, k}, int(matrix));
      };
      const auto load_ring = [&](auto operand, int first, int buffer, int streamed_rows) {
        JAX_OPS_ROLLED
        for (int box = 0; box < operand.kBoxes; ++box, ++turn) {
          hopper::Barrier& filled = boxes.acquire(turn);
          filled.arrive_and_expect(sizeof(column_boxes[0]) +
                                   (streamed_rows < 0 ? 0 : sizeof(row_boxes[0])));
          load(column_boxes[turn.place], filled, buffer, first, box * operand.kElements);
          if (streamed_rows >= 0)
            load(row_boxes[turn.place], filled, streamed_rows, work.first_row,
                 box * operand.kElements);
        }
      };
      if (kRowBoxes) {
        hopper::Barrier& filled = rows.acquire(of_rows);
        filled.arrive_and_expect(kRowBoxes * sizeof(row_boxes[0]));
        int place = of_rows.place * kRowBoxes;
        Formula::RowOperands::each([&](auto operand) {
          for (int box = 0; box < operand.kBoxes; ++box)
            load(row_boxes[place++], filled, operand.kBuffer, work.first_row,
                 box * operand.kElements);
        });
        ++of_rows;
      }
      for (auto tiles = work.tiles(); !tiles.is_empty();) {
        const int first = tiles.take().first_column;
        if constexpr (!kKeepsRows)
          Formula::Dots::each([&](auto dot) { load_ring(dot, first, dot.kColumns, dot.kRows); });
        ColumnOperands::each([&](auto operand) {
          if (kKeepsRows || !operand.kInDots) load_ring(operand, first, operand.kBuffer, -1);
        });
      }
    });
  }

 private:
  template <bool kLoadsBoxes, class Use>
  JAX_OPS_DEVICE void each_member(const Arguments& arguments, Use use) {
    each_work<kLoadsBoxes>(arguments, [&](Work work) {
      do {
        use(work);
      } while (work.advance());
    });
  }

  JAX_OPS_DEVICE static int column(const Work& work, TilePlace place, int own) {
    return min(place.first_column + own, work.columns() - 1);
  }

  // Overwrites the values of columns that are absent with zeros, since a weight of 0 would not keep
  // a NaN out of the second product. That starts only after the columns are staged.
  JAX_OPS_DEVICE void clear_absent(const Work& work, TilePlace place, Turn<kStagingWarps> turn,
                                   Turn<kRing> tile) {
    JAX_OPS_ROLLED
    for (int own = threadIdx.x % 32; own < kTileColumns; own += 32) {
      if (*work.template at<bool>(Formula::kPresent, 0, column(work, place, own))) continue;
      // A barrier tells only two rounds apart, so the boxes' last round must have ended first.
      columns.acquire(turn + (kStagingWarps - 1));
      Formula::AllValues::each([&](auto values) {
        JAX_OPS_ROLLED
        for (int box = 0; box < values.kBoxes; ++box) {
          const Turn<kRing> at = turn_of<decltype(values)::kBuffer>(tile, box);
          boxes.await(at);
          auto* const packs = reinterpret_cast<uint4*>(column_boxes[at.place][own]);
          unrolled<kBoxBytes / 16>([&](int pack) { packs[pack] = {}; });
        }
      });
    }
    hopper::fence_for_copies();
  }
};

}  // namespace jax_ops::pairs
