// How a product is dealt out to blocks or threads.
#pragma once

#include <numeric>

#include "core/buffer.h"
#include "ops/matmul/arguments.h"

namespace jax_ops::matmul {

// The tiles of columns that one split has. There is at least one.
struct TileRange {
  int begin, end;

  JAX_OPS_SHARED TileRange(const Product& product, int split, int tile_columns) {
    const auto tiles = static_cast<uint32_t>(ceil_div(product.space.width, tile_columns));
    const uint32_t share = tiles / product.splits, longer = tiles % product.splits;
    begin = split * share + min<uint32_t>(split, longer);
    end = begin + share + (static_cast<uint32_t>(split) < longer);
  }

  // From `begin`, this visits every tile and then gives -1.
  JAX_OPS_SHARED int after(const Product& product, int tile) const {
    tile += product.tile_stride;
    tile -= tile < end ? 0 : end - begin;
    return tile == begin ? -1 : tile;
  }
};

// The rows and the split that one turn of a block is for. Neighbouring numbers share their columns,
// and all the splits of one band of rows come before the next band, so that it stays in cache.
struct Item {
  uint32_t group;
  int split, first_row;

  JAX_OPS_SHARED Item(const Product& product, uint32_t number, int tile_rows) {
    const auto blocks = static_cast<uint32_t>(ceil_div(product.space.rows, tile_rows));
    const uint32_t band = product.band_rows / tile_rows, splits = product.splits;
    group = number / (blocks * splits);
    number %= blocks * splits;
    const uint32_t first = number / (band * splits) * band, height = min(band, blocks - first);
    number -= first * splits;
    first_row = (first + number % height) * tile_rows;
    split = number / height;
  }
};

// For the k best, steps of the golden ratio scramble the tiles, or columns that are sorted from
// worst to best would each beat all before them. The stride suits both lengths that a split can
// have.
inline int tile_stride(const Product& product, int tile_columns) {
  const int64_t share = ceil_div(product.space.width, tile_columns) / product.splits;
  int64_t stride = product.best.k ? max<int64_t>(share * 0.618, 1) : 1;
  while (std::gcd(stride, share * (share + 1)) != 1) --stride;
  return stride;
}

// The product as a kernel with such tiles takes it. A block has one list for each quarter of a row.
inline Product deal(Product product, int tile_rows, int tile_columns, int columns_at_once,
                    int64_t most_blocks) {
  const RowSpace& space = product.space;
  const int64_t items = space.groups * product.splits * ceil_div(space.rows, tile_rows);
  require(items < INT32_MAX, "too many rows and batches for one launch");
  if (Best& best = product.best; best.k) {
    best.pitch = 4 * min<int64_t>(tile_rows, space.rows);
    best.block_entries = (best.crowded() + columns_at_once / 4) * best.pitch;
    const int64_t entries = best.list_bytes / (2 * size_of(accumulator_of(product.rows.dtype)));
    most_blocks = min(most_blocks, min<int64_t>(entries, INT32_MAX) / best.block_entries);
    require(most_blocks > 0, "the workspace is too small");
  }
  product.items = items;
  product.blocks = min(items, most_blocks);
  product.tile_stride = tile_stride(product, tile_columns);
  return product;
}

}  // namespace jax_ops::matmul
