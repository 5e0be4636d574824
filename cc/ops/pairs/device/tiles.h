// The tiles of columns that a block visits.
#pragma once

#include "gpu/device/vendor.h"

namespace jax_ops::pairs {

struct TilePlace {
  int first_column;
  bool is_masked;  // Whether the mask must be worked out for each pair.
};

// All those of a split. For the k best the stride scrambles them, or columns that are sorted from
// worst to best would each beat all before them.
template <int kTileColumns>
struct EveryTile {
  int first, count, stride, left = count, place = 0;

  JAX_OPS_DEVICE bool is_empty() const { return left <= 0; }
  JAX_OPS_DEVICE TilePlace front() const { return {(first + place) * kTileColumns, true}; }

  JAX_OPS_DEVICE TilePlace take() {
    const TilePlace taken = front();
    --left, place += stride;
    place -= place < count ? 0 : count;
    return taken;
  }
};

// Those that a row of the tile map lists. It has two bits for each tile: the low one if some pair
// may count, and the high one too if all do. jax_ops/_src/pairs/tile_map.py makes it.
template <int kTileColumns>
class MappedTiles {
 public:
  JAX_OPS_DEVICE MappedTiles(const uint32_t* words, int first, int count)
      : words_(words), tile_(first), end_(first + count) {
    seek();
  }

  JAX_OPS_DEVICE bool is_empty() const { return tile_ >= end_; }
  JAX_OPS_DEVICE TilePlace front() const { return {int(tile_ * kTileColumns), !(bits_ & 2)}; }

  JAX_OPS_DEVICE TilePlace take() {
    const TilePlace taken = front();
    ++tile_, bits_ >>= 2;
    if (!(bits_ & 1)) seek();
    return taken;
  }

 private:
  JAX_OPS_DEVICE void seek() {
    for (; tile_ < end_; tile_ = (tile_ | 15) + 1) {
      bits_ = words_[tile_ / 16] >> tile_ % 16 * 2;
      if (!bits_) continue;
      const int skipped = gpu::vendor::bit_width(bits_ & -bits_) / 2;
      tile_ += skipped, bits_ >>= 2 * skipped;
      return;
    }
  }

  const uint32_t* words_;
  uint32_t tile_, end_, bits_ = 0;
};

}  // namespace jax_ops::pairs
