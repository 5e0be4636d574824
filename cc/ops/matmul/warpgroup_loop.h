// The main loop for Hopper. One warp feeds a ring of stages by TMA, warpgroups multiply and reduce,
// and a block stays on its multiprocessor from one item to the next.
#pragma once

#include "gpu/device/wgmma.h"
#include "gpu/tile/tile.h"
#include "ops/matmul/plan.h"
#include "ops/matmul/schedule.h"

namespace jax_ops::matmul {

using namespace gpu;
using namespace gpu::hopper;

// How many matrices come before this group's, in a dense array of matrices of `elements`.
JAX_OPS_SHARED int64_t matrix_number(const Product& product, const MatrixView& view, uint32_t group,
                                     int64_t elements) {
  return view.offset(product.space, group, 0) / (elements * size_of(view.dtype));
}

inline TensorMap map_of(const Product& product, const MatrixView& view, int64_t rows,
                        int64_t columns, int box_rows) {
  const int64_t matrices =
      matrix_number(product, view, product.space.groups - 1, rows * columns) + 1;
  return {vendor::tensor_map({view.data, size_of(view.dtype), matrices, rows, columns}, box_rows)};
}

inline Form form_of(DType dtype, bool is_across) {
  if (dtype == DType::kBFloat16) return is_across ? Form::kBFloat16Across : Form::kBFloat16;
  if (dtype == DType::kFloat16) return is_across ? Form::kFloat16Across : Form::kFloat16;
  return dtype == DType::kInt8 ? Form::kInt8 : Form::kTensorFloat32;
}

inline int boxes_in_depth(const Product& product) {
  return ceil_div(product.depth * size_of(product.rows.dtype), kBoxBytes);
}

struct Feed {
  TensorMap rows, columns;
  Form form;
  bool is_across;
  int boxes, box_depth;
};

// Warpgroup w has rows 64w to 64w + 63, as `QuadLayout` says. There are two shapes of loop:
//
// - With kResident = 0 the products are the cost. Both operands stream, and two warpgroups take 256
//   columns at once, which reads shared memory the least.
// - Otherwise K is that many boxes, and the epilogue costs as much. The rows stay in shared memory,
//   and four warpgroups take 128 columns at once, so that some always have products to start.
template <int kResident>
class WarpgroupLoop {
 public:
  static constexpr int kGroups = kResident ? 4 : 2, kRows = 64 * kGroups;
  static constexpr int kConsumers = 128 * kGroups, kThreads = kConsumers + 128;
  static constexpr int kThreadColumns = 128 / kGroups;
  using Values = float[2][kThreadColumns];

  // The kernel takes the product, the feed and `more`.
  template <class Kernel, class... More>
  static void launch(Kernel kernel, const Product& product, int scratch_bytes, Stream stream,
                     More... more) {
    const RowSpace& space = product.space;
    Feed feed{};
    feed.is_across = has_columns_across(product);
    feed.rows = map_of(product, product.rows, space.rows, product.depth, kRows);
    feed.columns = feed.is_across
                       ? map_of(product, product.columns, product.depth, space.width, 64)
                       : map_of(product, product.columns, space.width, product.depth, kTileColumns);
    feed.form = form_of(product.rows.dtype, feed.is_across);
    feed.boxes = boxes_in_depth(product);
    feed.box_depth = kBoxBytes / size_of(product.rows.dtype);
    const Product dealt =
        deal(product, kRows, kTileColumns, 4 * kThreadColumns, current_device().multiprocessors);
    const int shared_bytes = alignof(Shared) + sizeof(Shared) + scratch_bytes;
    vendor::launch(kernel, {dealt.blocks, kThreads, shared_bytes}, stream, dealt, feed, more...);
  }

  // The bytes that `launch` was asked for, aligned for boxes.
  JAX_OPS_DEVICE static char* scratch() { return reinterpret_cast<char*>(&shared() + 1); }

  // `make(item)` gives an item's epilogue.
  template <class Make>
  JAX_OPS_DEVICE static void run(const Product& product, const Feed& feed, Make make) {
    Shared& ring = shared();
    if (threadIdx.x == 0) {
      for (Barrier& barrier : ring.filled) barrier.init(1);
      for (Barrier& barrier : ring.emptied) barrier.init(kConsumers / 32);
      ring.rows_filled.init(1);
      ring.rows_emptied.init(kConsumers / 32);
      fence_for_copies();
    }
    __syncthreads();
    if (threadIdx.x >= kConsumers) {
      give_up_registers<kResident ? 32 : 40>();
      if (threadIdx.x == kConsumers) produce(product, feed, ring);
    } else {
      take_registers<kResident ? 112 : 232>();
      consume(product, feed, ring, make);
    }
  }

 private:
  static constexpr int kRing = 4;
  using Sums = SumBits<kThreadColumns>;

  struct Shared {
    alignas(1024) Box<kTileColumns> columns[kRing];
    Box<kRows> rows[kResident ? kResident : kRing];
    Barrier filled[kRing], emptied[kRing], rows_filled, rows_emptied;

    // Slices number the boxes of columns that have gone through the ring.
    JAX_OPS_DEVICE void await(uint32_t slice) { filled[slice % kRing].wait(slice / kRing); }
    JAX_OPS_DEVICE void release(uint32_t slice) { emptied[slice % kRing].arrive_for_warp(); }
  };

  // The shuffle keeps the address in a register, where the compiler would work it out at each use.
  JAX_OPS_DEVICE static Shared& shared() {
    const uint32_t start = (shared_address(vendor::shared_memory()) + 1023) / 1024 * 1024;
    return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, start, 0)));
  }

  JAX_OPS_DEVICE static void produce(const Product& product, const Feed& feed, Shared& ring) {
    const RowSpace& space = product.space;
    uint32_t slice = 0;
    for (uint32_t number = blockIdx.x, turn = 0; number < product.items;
         number += gridDim.x, ++turn) {
      const Item item(product, number, kRows);
      const TileRange tiles(product, item.split, kTileColumns);
      const int rows = matrix_number(product, product.rows, item.group, space.rows * product.depth);
      const int columns =
          matrix_number(product, product.columns, item.group, space.width * product.depth);
      if (kResident) {
        ring.rows_emptied.wait(turn - 1);
        ring.rows_filled.arrive_and_expect(sizeof(ring.rows));
        for (int box = 0; box < kResident; ++box) {
          feed.rows.load(ring.rows[box], ring.rows_filled,
                         {rows, item.first_row, box * feed.box_depth});
        }
      }
      for (int tile = tiles.begin; tile >= 0; tile = tiles.after(product, tile)) {
        const int first = tile * kTileColumns;
        for (int k = 0; k < product.depth; k += feed.box_depth, ++slice) {
          const int stage = slice % kRing;
          Barrier& filled = ring.filled[stage];
          ring.emptied[stage].wait(slice / kRing - 1);
          filled.arrive_and_expect(sizeof(ring.columns[0]) +
                                   (kResident ? 0 : sizeof(ring.rows[0])));
          if (!kResident) feed.rows.load(ring.rows[stage], filled, {rows, item.first_row, k});
          if (!feed.is_across) feed.columns.load(ring.columns[stage], filled, {columns, first, k});
          JAX_OPS_ROLLED
          for (int part = 0; feed.is_across && part < kTileColumns; part += 64) {
            feed.columns.load(ring.columns[stage][part], filled, {columns, k, first + part});
          }
        }
      }
    }
  }

  template <class Make>
  JAX_OPS_DEVICE static void consume(const Product& product, const Feed& feed, Shared& ring,
                                     Make make) {
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    uint32_t slice = 0;
    for (uint32_t number = blockIdx.x, turn = 0; number < product.items;
         number += gridDim.x, ++turn) {
      const Item item(product, number, kRows);
      const TileRange tiles(product, item.split, kTileColumns);
      auto epilogue = make(item);
      if (kResident) ring.rows_filled.wait(turn);
      for (int tile = tiles.begin; tile >= 0; tile = tiles.after(product, tile)) {
        const auto finish = [&](const Sums& sums, int offset) __attribute__((always_inline)) {
          Values values;
          to_floats(sums, feed.form, values);
          epilogue.add(values, tile * kTileColumns + offset);
        };
        if constexpr (kResident > 0) {
          const bool has_rows = item.first_row + 64 * warpgroup < product.space.rows;
          resident_tile(feed, ring, warpgroup, slice, has_rows, finish);
        } else {
          streamed_tile(feed, ring, warpgroup, slice, finish);
        }
      }
      if (kResident) ring.rows_emptied.arrive_for_warp();
      epilogue.finish();
    }
  }

  template <class Finish>
  JAX_OPS_DEVICE static void resident_tile(const Feed& feed, Shared& ring, int warpgroup,
                                           uint32_t& slice, bool has_rows, Finish finish) {
    const auto release = [&] { unrolled<kResident>([&](int box) { ring.release(slice + box); }); };
    unrolled<kResident>([&](int box) { ring.await(slice + box); });
    if (!has_rows) release();
    JAX_OPS_ROLLED
    for (int half = 0; has_rows && half < kTileColumns; half += 128) {
      Sums sums;
      visit_form(feed.form, [&](auto form) {
        unrolled<kResident>([&](int box) {
          multiply<form.value>(sums, ring.rows[box][64 * warpgroup],
                               ring.columns[(slice + box) % kRing][half], box > 0);
        });
      });
      wait_products(sums);
      if (half > 0) release();
      finish(sums, half);
    }
    slice += kResident;
  }

  // The second warpgroup leaves its last two boxes until the first has started all of its own. So
  // each one's epilogue overlaps two of the other's boxes.
  template <class Finish>
  JAX_OPS_DEVICE static void streamed_tile(const Feed& feed, Shared& ring, int warpgroup,
                                           uint32_t& slice, Finish finish) {
    // With fewer boxes than the ring has, the first could signal twice before the second waits.
    const bool staggers = feed.boxes >= kRing;
    const int held_box = staggers && warpgroup == 1 ? feed.boxes - 2 : -1;
    Sums sums;
    visit_form(feed.form, [&](auto form) {
      for (int box = 0; box == 0 || box < feed.boxes; ++box, ++slice) {
        const int stage = slice % kRing;
        if (box == held_box) await_other_warpgroup();
        ring.await(slice);
        multiply<form.value>(sums, ring.rows[stage][64 * warpgroup], ring.columns[stage], box > 0);
        wait_groups<1>();
        if (box > 0) ring.release(slice - 1);
      }
    });
    if (staggers && warpgroup == 0) signal_other_warpgroup();
    wait_products(sums);
    ring.release(slice - 1);
    finish(sums, 0);
  }
};

}  // namespace jax_ops::matmul
