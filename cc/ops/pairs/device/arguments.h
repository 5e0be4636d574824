// A kernel's one argument, and a block's share of the work. jax_ops/_src/pairs/gpu.py fills it in.
#pragma once

#include "core/tensor_map.h"
#include "gpu/device/pack.h"
#include "ops/pairs/device/tiles.h"

namespace jax_ops::pairs {

using namespace gpu;

template <int kCount>
struct TensorMaps {
  TensorMapBits maps[kCount];
};
template <>
struct TensorMaps<0> {};

// The operands come first among the buffers, then the results. Sizes are here, and not in the
// source, so that a new one compiles nothing. So are the formula's numbers.
template <class Accumulator, int kMaps, int kBuffers, int kBatchRank, int kNumbers,
          int kTileMapBuffer>
struct Arguments : TensorMaps<kMaps> {
  using Acc = Accumulator;
  static constexpr int kRank = kBatchRank, kTileMap = kTileMapBuffer;  // The second may be -1.

  char* buffers[kBuffers];
  int64_t rows, columns, row_blocks, goes_upward, splits, split_tiles, tile_stride, work_tiles,
      blocks;
  int64_t k, list_entries, list_pitch;
  int64_t extents[kRank];
  // In elements: for each axis of the batch, for rows, and for columns or, in a result, splits. A
  // buffer that has a tensor map has two indices in its batch's strides, as their halves.
  int64_t strides[kBuffers][kRank + 2];
  Acc numbers[kNumbers];
};

// Some rows of one member of the batch, against one split of the columns. Neighbouring numbers
// share their columns, which then stay in the cache.
template <class Arguments, int kBlockRows, int kTileColumns>
class WorkTile {
 public:
  using Acc = typename Arguments::Acc;
  const Arguments& arguments;
  int first_row, split;
  static constexpr bool kHasTileMap = Arguments::kTileMap >= 0;
  using Tiles = Conditional<kHasTileMap, MappedTiles<kTileColumns>, EveryTile<kTileColumns>>;

  // A block takes every so many, and so may stay on its multiprocessor.
  template <class Use>
  JAX_OPS_DEVICE static void each(const Arguments& arguments, Use use) {
    const uint32_t count = arguments.work_tiles, step = arguments.blocks;
    for (uint32_t number = vendor::block_index(); number < count; number += step)
      use(WorkTile(arguments, number));
  }

  JAX_OPS_DEVICE int rows() const { return arguments.rows; }
  JAX_OPS_DEVICE int columns() const { return arguments.columns; }
  JAX_OPS_DEVICE Acc number(int index) const { return arguments.numbers[index]; }

  JAX_OPS_DEVICE Tiles tiles() const {
    const int share = arguments.split_tiles, first = split * share;
    const int count = min(share, (columns() + kTileColumns - 1) / kTileColumns - first);
    if constexpr (kHasTileMap) {
      return {at<uint32_t>(Arguments::kTileMap, first_row / kBlockRows, 0), first, count};
    } else {
      return {first, count, int(arguments.tile_stride) % count};
    }
  }

  JAX_OPS_DEVICE int64_t batch_offset(int buffer) const {
    int64_t offset = 0;
    unrolled<kRank>([&](int axis) { offset += member_[axis] * arguments.strides[buffer][axis]; });
    return offset;
  }

  template <class T>
  JAX_OPS_DEVICE T* at(int buffer, int row, int column) const {
    const int64_t* strides = arguments.strides[buffer] + kRank;
    return reinterpret_cast<T*>(arguments.buffers[buffer]) +
           (batch_offset(buffer) + row * strides[0] + column * strides[1]);
  }

  // For one of the block's rows, or null past the last.
  template <class T = Acc>
  JAX_OPS_DEVICE T* result(int buffer, int row) const {
    return first_row + row < rows() ? at<T>(buffer, first_row + row, split) : nullptr;
  }

  JAX_OPS_DEVICE WorkTile(const Arguments& arguments, uint32_t number) : arguments(arguments) {
    const auto take = [&](uint32_t extent) {
      const uint32_t digit = number % extent;
      number /= extent;
      return digit;
    };
    const uint32_t block = take(arguments.row_blocks);
    first_row = (arguments.goes_upward ? arguments.row_blocks - 1 - block : block) * kBlockRows;
    split = take(arguments.splits);
    unrolled<kRank - 1>(
        [&](int i) { member_[kRank - 1 - i] = take(arguments.extents[kRank - 1 - i]); });
    member_[0] = number;
  }

 private:
  static constexpr int kRank = Arguments::kRank;
  uint32_t member_[kRank];
};

}  // namespace jax_ops::pairs
