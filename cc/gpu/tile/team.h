// A thread's place in its team, and the team's reductions.
#pragma once

#include "core/reducers.h"
#include "gpu/tile/collectives.h"
#include "gpu/tile/place.h"

namespace jax_ops::gpu {

template <class Tile, bool kSegments = true>
struct Team : Place<Tile, kSegments>, Collectives<kSegments> {
  JAX_OPS_DEVICE Team(const RowSpace& space, const TeamLayout& layout, const RowView& leader)
      : Place<Tile, kSegments>(space, layout, leader), Collectives<kSegments>(layout) {}
};

}  // namespace jax_ops::gpu
