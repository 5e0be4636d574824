// A kernel's one argument, and a block's share of the work. jax_ops/_src/pairs/gpu.py fills it in.
#pragma once

#include "core/tensor_map.h"
#include "gpu/device/pack.h"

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
template <class Accumulator, int kMaps, int kBuffers, int kBatchRank, int kNumbers>
struct Arguments : TensorMaps<kMaps> {
  using Acc = Accumulator;
  static constexpr int kRank = kBatchRank;

  char* buffers[kBuffers];
  int64_t rows, columns, row_blocks, splits, split_tiles, tile_stride, work_tiles, blocks;
  int64_t k, list_entries, list_pitch;
  int64_t extents[kRank];
  // In elements: for each axis of the batch, for rows, and for columns or, in a result, splits. A
  // buffer that has a tensor map counts its batch in matrices.
  int64_t strides[kBuffers][kRank + 2];
  Acc numbers[kNumbers];
};

// The first column of each of a split's tiles. For the k best the stride scrambles them, or columns
// that are sorted from worst to best would each beat all before them.
template <int kTileColumns>
struct Tiles {
  int first, count, stride, left = count, place = 0;

  JAX_OPS_DEVICE Tiles begin() const { return *this; }
  JAX_OPS_DEVICE int end() const { return 0; }
  JAX_OPS_DEVICE bool operator!=(int) const { return left > 0; }
  JAX_OPS_DEVICE int operator*() const { return (first + place) * kTileColumns; }

  JAX_OPS_DEVICE void operator++() {
    --left, place += stride;
    place -= place < count ? 0 : count;
  }
};

// Some rows of one member of the batch, against one split of the columns. Neighbouring numbers
// share their columns, which then stay in the cache.
template <class Arguments, int kBlockRows, int kTileColumns>
class WorkTile {
 public:
  using Acc = typename Arguments::Acc;
  const Arguments& arguments;
  int first_row, split;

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

  JAX_OPS_DEVICE Tiles<kTileColumns> tiles() const {
    const int share = arguments.split_tiles, first = split * share;
    const int count = min(share, (columns() + kTileColumns - 1) / kTileColumns - first);
    return {first, count, int(arguments.tile_stride) % count};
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

 private:
  static constexpr int kRank = Arguments::kRank;

  JAX_OPS_DEVICE WorkTile(const Arguments& arguments, uint32_t number) : arguments(arguments) {
    const auto take = [&](uint32_t extent) {
      const uint32_t digit = number % extent;
      number /= extent;
      return digit;
    };
    first_row = take(arguments.row_blocks) * kBlockRows;
    split = take(arguments.splits);
    unrolled<kRank - 1>(
        [&](int i) { member_[kRank - 1 - i] = take(arguments.extents[kRank - 1 - i]); });
    member_[0] = number;
  }

  uint32_t member_[kRank];
};

}  // namespace jax_ops::pairs
