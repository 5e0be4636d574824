// The main loop for a formula with no matrix product, whose differences are taken on the FMA units.
#pragma once

#include "gpu/device/matrix.h"
#include "ops/pairs/device/arguments.h"

namespace jax_ops::pairs {

// The block's first threads each work out one of a tile's columns.
template <class Formula, int kTileColumns, class Work>
JAX_OPS_DEVICE const typename Formula::Column* stage_columns(char* to, const Work& work,
                                                             int first) {
  auto* const staged = reinterpret_cast<typename Formula::Column*>(to);
  const int own = vendor::thread_index();
  // Loading before the barrier overlaps the wait for the other warps.
  const auto column = Formula::column(work, min(first + own % kTileColumns, work.columns() - 1));
  vendor::sync_block();
  if (own < kTileColumns) staged[own] = column;
  vendor::sync_block();
  return staged;
}

// Of a loop whose products have ended when their calls return, and whose barriers are the block's.
struct SynchronousLoop {
  static constexpr bool kOverlaps = false;

  template <int kPending, class Products>
  JAX_OPS_DEVICE void await_dots(Products&) const {}
  JAX_OPS_DEVICE void commit_values() const {}
  JAX_OPS_DEVICE void await_values(bool) const {}
  JAX_OPS_DEVICE static void pin(float&) {}
  JAX_OPS_DEVICE void release_rows() const {}
  JAX_OPS_DEVICE void release_columns() const {}
};

template <class Formula, int kThreadRows, int kThreadColumns, int kStagedColumns, int kLeastBlocks>
struct DirectLoop : SynchronousLoop {
  static constexpr int kThreads = 256, kBlocks = kLeastBlocks, kTileColumns = kStagedColumns;
  static constexpr int kSharedBytes = kTileColumns * sizeof(typename Formula::Column);
  static constexpr int kRows = kThreadRows, kColumns = kThreadColumns;
  using Layout = QuadLayout;
  using Work = WorkTile<typename Formula::Arguments, kThreads / 4 * kRows, kTileColumns>;

  template <class Reduce>
  JAX_OPS_DEVICE static void run(const typename Formula::Arguments& arguments, Reduce reduce) {
    DirectLoop loop;
    Work::each(arguments, [&](const Work& work) { reduce(loop, work); });
  }

  JAX_OPS_DEVICE const auto* stage(const Work& work, int first) const {
    return stage_columns<Formula, kTileColumns>(vendor::shared_memory(), work, first);
  }

  JAX_OPS_DEVICE void begin(const Work&) const {}

  template <class Products>
  JAX_OPS_DEVICE void start_dots(Products&) const {}
};

}  // namespace jax_ops::pairs
