// The compile-time shape of one thread's share of a row.
#pragma once

#include <type_traits>

#include "gpu/device/fragment.h"
#include "gpu/tile/team_layout.h"

namespace jax_ops::gpu {

// In place of an element type that is only known at run time, and found by a uniform branch.
struct AnyFloat {};

// A thread holds kPacks packs of kPack neighbouring elements. A pack of the widest array is 16
// bytes, and neighbouring threads hold neighbouring packs.
template <class Accumulator, int kPackElements, int kThreadPacks, Edges kEdgeCases>
struct Tile {
  using Acc = Accumulator;
  static constexpr int kPack = kPackElements;
  static constexpr int kPacks = kThreadPacks;
  static constexpr int kElements = kPack * kPacks;
  static constexpr Edges kEdges = kEdgeCases;
};

// One pack's values, in the accumulator's type.
template <class Tile>
using Values = Fragment<typename Tile::Acc, Tile::kPack>;

// Something for each of a thread's packs.
template <class Tile, class T = Values<Tile>>
using PerPack = Fragment<T, Tile::kPacks>;

}  // namespace jax_ops::gpu
