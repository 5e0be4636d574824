// The tile: a box of modes that each array holds in long runs. The GPU and the CPU choose theirs
// alike, with their own costs.
#pragma once

#include <array>
#include <functional>

#include "core/divisor.h"
#include "ops/elementwise/modes.h"

namespace jax_ops::elementwise {

// How a tile lies in one array.
struct Runs {
  int modes;  // How many of the array's modes, from its fastest, a run spans.
  int64_t bytes, count;
  int alignment;  // Of every run of every tile, up to 64.
};

struct Tile {
  std::array<int, kMaxModes> extents;
  int elements;
  Runs runs[kTiledArrays];
};

// `order` is the array's. A run takes no further mode once it has `enough` bytes.
Runs runs_of(const Modes& modes, const std::vector<int>& order, const Tile& tile, int array,
             int64_t enough = INT64_MAX);

// `cost` is that of one tile, and infinite for one that will not do. Scales never vary in a tile.
Tile choose_tile(const Modes& modes, int most_elements,
                 const std::function<double(const Tile&)>& cost);

// Where the tiles are. The last along a mode is moved back to end with it, and so no tile has an
// edge. What two tiles share, both write, with the same bits.
struct Grid {
  static constexpr int kMaxRank = 22;
  static constexpr uint32_t kBand = 4;

  struct Axis {
    Divisor tiles;
    uint32_t step;
    int64_t last_start, strides[kArrays];
  };

  int rank;
  uint32_t tiles;
  Axis axes[kMaxRank];
  // The first `banded` axes are taken kBand tiles at a time, up to the end of the next axis.
  int banded;

  static Grid of(const Modes& modes, const Tile& tile);

  JAX_OPS_SHARED int64_t offset(int array, uint32_t tile) const {
    if (banded) tile = unbanded(tile);
    int64_t bytes = 0;
    JAX_OPS_ROLLED
    for (int i = 0; i < rank; ++i) {
      const int64_t start = int64_t{axes[i].tiles.take_digit(tile)} * axes[i].step;
      bytes += min(start, axes[i].last_start) * axes[i].strides[array];
    }
    return bytes;
  }

 private:
  JAX_OPS_SHARED uint32_t unbanded(uint32_t tile) const {
    const uint32_t counts[] = {axes[0].tiles.value, banded > 1 ? axes[1].tiles.value : 1};
    uint32_t size = counts[0] * counts[1] * axes[banded].tiles.value, left = tile % size;
    uint32_t firsts[2], widths[2];
    tile -= left;
    JAX_OPS_UNROLL
    for (int i = 0; i < 2; ++i) {
      size /= counts[i], firsts[i] = left / size / kBand * kBand;
      left -= firsts[i] * size, widths[i] = min(+kBand, counts[i] - firsts[i]), size *= widths[i];
    }
    const uint32_t rest = left / widths[0];
    return tile + firsts[0] + left % widths[0] +
           counts[0] * (firsts[1] + rest % widths[1] + counts[1] * (rest / widths[1]));
  }
};

}  // namespace jax_ops::elementwise
