// Stores a 16-bit product from Hopper's main loop, through shared memory and TMA.
#pragma once

#include "gpu/device/pack.h"
#include "ops/matmul/warpgroup_loop.h"

namespace jax_ops::matmul {

struct Output {
  TensorMap map;
  bool is_staged, is_mapped;

  static Output of(const Product& product) {
    const MatrixView& view = product.product;
    Output output{};
    output.is_staged = view && size_of(view.dtype) == 2 && view.column_stride == 2;
    output.is_mapped = output.is_staged && product.space.width % 8 == 0;
    if (output.is_mapped)
      output.map = map_of(product, view, product.space.rows, product.space.width, 16);
    return output;
  }
};

// Each warp sends its 16 rows on its own, through two boxes that it fills in turn.
struct BoxStore {
  using Loop = WarpgroupLoop<0>;
  using WarpBoxes = Box<16>[2];
  static constexpr int kBoxColumns = 64, kScratchBytes = Loop::kConsumers / 32 * sizeof(WarpBoxes);

  const Product& product;
  const Output& output;

  JAX_OPS_DEVICE bool operator()(const Loop::Values& values, const Item& item,
                                 int first_column) const {
    if (!output.is_staged) return false;
    visit_float<2>(product.product.dtype, [&](auto element) {
      store<decltype(element)>(item, first_column, [&](int r, int c) { return values[r][c]; });
    });
    return true;
  }

  // Asks `value(r, c)` for each element once, as its box comes up.
  template <class T, class Value>
  JAX_OPS_DEVICE void store(const Item& item, int first_column, Value value) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    WarpBoxes& boxes = reinterpret_cast<WarpBoxes*>(Loop::scratch())[warp];
    unrolled<kTileColumns / kBoxColumns>([&](int box) {
      uint32_t pairs[kBoxColumns / 16][4];
      unrolled<kBoxColumns / 4>([&](int i) {
        const int r = i % 2, c = 16 * box + i / 2 * 2;
        pairs[i / 4][i % 4] = Pack<T, float, 2>::round({value(r, c), value(r, c + 1)}).words[0];
      });
      if (lane == 0) wait_stores<1>();
      __syncwarp();
      unrolled<kBoxColumns / 16>([&](int square) {
        const int pack = (2 * square + lane / 16) ^ (lane % 8);
        store_matrices(&boxes[box % 2][lane % 16][16 * pack], pairs[square]);
      });
      send(boxes[box % 2], {static_cast<int>(item.group), item.first_row + 16 * warp,
                            first_column + box * kBoxColumns});
    });
  }

 private:
  // TMA cannot address rows that are not whole packs, so the warp itself copies those, row by row.
  JAX_OPS_DEVICE void send(const Box<16>& box, Corner corner) const {
    const int lane = threadIdx.x % 32;
    if (output.is_mapped) fence_for_copies();
    __syncwarp();
    if (output.is_mapped) return lane == 0 ? output.map.store(box, corner) : void();
    const int rows = product.space.rows - corner.row, columns = product.space.width - corner.column;
    char* to = product.product.at(product.space, corner.matrix, corner.row) +
               2 * (int64_t{corner.column} + lane);
    _Pragma("unroll 4") for (int row = 0; row < 16; ++row, to += product.product.row_stride) {
      unrolled<2>([&](int half) {
        const int column = 32 * half + lane;
        const auto bits = *reinterpret_cast<const uint16_t*>(
            &box[row][(column / 8 ^ row % 8) * 16 + column % 8 * 2]);
        if (row < rows && column < columns) reinterpret_cast<uint16_t*>(to)[32 * half] = bits;
      });
    }
  }
};

}  // namespace jax_ops::matmul
