// How a GPU's blocks share out an update.
//
// A block owns a tile of the view and gathers the windows that touch it, in a fixed order, so there
// are no atomics. Cells are whole tiles and at least a window wide: those windows start in the
// tile's own cell, or in the one before it along some axes.
#pragma once

#include <vector>

#include "core/divisor.h"
#include "ops/blocks/arguments.h"

namespace jax_ops::blocks {

constexpr int kThreadBits = 7, kThreads = 1 << kThreadBits, kThreadElements = 16;

struct Tiling {
  struct Along {
    int thread_bits, extent;  // Of the tile.
    int field;                // Where a word of packed places has this axis's, under a guard bit.
    Divisor tiles;            // In the view, or if `follows_windows` those that a window can touch.
    int64_t cell_stride;      // 0 if there is one cell.
  };

  Along along[kMaxRank];
  int step_axis;  // A thread's elements lie along it.
  uint32_t guards;
  // Where the windows are few, blocks go only to the tiles that each can touch. Of those that meet
  // at a tile, the first window's does the work.
  bool follows_windows;
  int64_t blocks;
};

Tiling plan(const Update& update);

// From the shapes alone, since XLA sorts the windows. There are no more cells than windows.
std::vector<int64_t> cell_extents(const std::vector<int64_t>& shape,
                                  const std::vector<int64_t>& block, int64_t windows);

}  // namespace jax_ops::blocks
