// A kernel's one argument, which jax_ops/_src/pairs/instance.py fills in, and a block's work.
#pragma once

#include "core/divisor.h"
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

struct alignas(8) Extent : Divisor {};

// The operands come first among the buffers, then the results. Sizes are here, and not in the
// source, so that a new one compiles nothing. So are the formula's numbers.
//
// kSummedAxes has a bit for each axis of the batch that the sinks sum over.
template <class Accumulator, int kMaps, int kBuffers, int kBatchRank, int kNumbers,
          int kTileMapBuffer, uint32_t kSummedAxes>
struct Arguments : TensorMaps<kMaps> {
  using Acc = Accumulator;
  static constexpr int kRank = kBatchRank, kTileMap = kTileMapBuffer;  // The second may be -1.
  static constexpr uint32_t kSummed = kSummedAxes;

  char* buffers[kBuffers];
  int64_t rows, columns, goes_upward, split_tiles, tile_stride, summands, part_summands;
  int64_t work_tiles, blocks, k, list_entries, list_pitch;
  Extent section, row_blocks, splits, parts, extents[kRank];
  // In elements: for each axis of the batch, for rows, and for columns or, in a result, partials. A
  // buffer that has a tensor map has two indices in its batch's strides, as their halves.
  int64_t strides[kBuffers][kRank + 2];
  Acc numbers[kNumbers];
};

// Some rows against one split of the columns, for one member of the batch or for one part of those
// that are summed together. Neighbouring numbers share the columns of a `section` of members, which
// then stay in the cache.
template <class Arguments, int kBlockRows, int kTileColumns>
class WorkTile {
 public:
  using Acc = typename Arguments::Acc;
  const Arguments& arguments;
  const uint32_t serial;
  int first_row, split, part = 0;
  static constexpr bool kHasTileMap = Arguments::kTileMap >= 0, kSums = Arguments::kSummed != 0;
  using Tiles = Conditional<kHasTileMap, MappedTiles<kTileColumns>, EveryTile<kTileColumns>>;

  // A block takes every so many, and so may stay on its multiprocessor.
  template <class Use>
  JAX_OPS_DEVICE static void each(const Arguments& arguments, Use use) {
    const uint32_t count = arguments.work_tiles, step = arguments.blocks;
    for (uint32_t number = vendor::block_index(); number < count; number += step)
      use(WorkTile(arguments, number));
  }

  // Moves on to the next of the members that are summed, if there is one.
  JAX_OPS_DEVICE bool advance() {
    if (!kSums || ++summand_ == end_) return false;
    place<true>(summand_);
    return true;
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
      const int stride = arguments.tile_stride;
      return {first, count, stride == 1 ? 1 : stride % count};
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
    const int partial = part * arguments.splits.value + split;
    return first_row + row < rows() ? at<T>(buffer, first_row + row, partial) : nullptr;
  }

  JAX_OPS_DEVICE WorkTile(const Arguments& arguments, uint32_t number)
      : arguments(arguments), serial(number) {
    const uint32_t in_section = kHasTileMap ? arguments.section.take_digit(number) : 0;
    const uint32_t block = arguments.row_blocks.take_digit(number);
    const uint32_t last = arguments.row_blocks.value - 1;
    first_row = (arguments.goes_upward ? last - block : block) * kBlockRows;
    split = arguments.splits.take_digit(number);
    if constexpr (kSums) {
      part = arguments.parts.take_digit(number);
      summand_ = part * int(arguments.part_summands);
      end_ = min<int>(summand_ + arguments.part_summands, arguments.summands);
      place<true>(summand_);
    }
    place<false>(kHasTileMap ? number * arguments.section.value + in_section : number);
  }

 private:
  static constexpr int kRank = Arguments::kRank;

  // Sets the member's index along the axes that are summed, or along the others.
  template <bool kIsSummed>
  JAX_OPS_DEVICE void place(uint32_t number) {
    unrolled<kRank>([&](int i) {
      const int axis = kRank - 1 - i;
      if ((Arguments::kSummed >> axis & 1) == kIsSummed)
        member_[axis] = axis ? arguments.extents[axis].take_digit(number) : number;
    });
  }

  uint32_t member_[kRank];
  int summand_ = 0, end_ = 0;
};

}  // namespace jax_ops::pairs
