// How the CPU takes a tile: each operand is turned into the result's order in a buffer, the
// formula runs along the buffers, and the result is copied out. An array whose tile is one run
// in that order needs no buffer, and neither does a plain move.
#pragma once

#include "ops/elementwise/tiling.h"

namespace jax_ops::elementwise {

constexpr int kBufferBytes = 64 << 10;

// A copy of a tile between two layouts, as many small matrices.
struct Copy {
  struct Offsets {
    int64_t from, to;
  };

  int element_bytes;
  // If both sides begin with the same modes, a matrix is one run of this many bytes. Otherwise the
  // source has rows at `source_rows`, and they become the columns of rows at `target_rows`.
  int64_t run_bytes;
  std::vector<int64_t> source_rows, target_rows;
  bool is_source_dense, is_target_dense;  // Whether each row starts where the one before ends.
  std::vector<Offsets> matrices;

  bool is_one_run() const { return source_rows.empty() && matrices.size() == 1; }
};

struct CpuPlan {
  Grid grid;
  int elements;
  Copy copies[kTiledArrays];
};

// `element_bytes` is the most that any array or the arithmetic has, or 0 for a plain move.
const CpuPlan& cpu_plan(const Modes& modes, int element_bytes);

}  // namespace jax_ops::elementwise
