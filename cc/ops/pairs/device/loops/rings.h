// Rings of buffers in shared memory, which some warps fill and others empty.
#pragma once

#include "gpu/device/fragment.h"
#include "gpu/device/tma.h"

namespace jax_ops::pairs {

using namespace gpu;

// A place in a ring, and how many times round it has been.
template <int kPlaces>
struct Turn {
  uint32_t place = 0, round = 0;

  // For at most kPlaces steps.
  JAX_OPS_DEVICE Turn operator+(uint32_t steps) const {
    return place + steps < kPlaces ? Turn{place + steps, round}
                                   : Turn{place + steps - kPlaces, round + 1};
  }

  JAX_OPS_DEVICE void operator++() { *this = *this + 1; }
};

// The barriers of a ring that kWriters threads fill and kReaders empty.
template <int kPlaces, int kWriters, int kReaders>
struct Ring {
  hopper::Barrier filled[kPlaces], emptied[kPlaces];

  JAX_OPS_DEVICE void init() {
    unrolled<kPlaces>([&](int i) { filled[i].init(kWriters), emptied[i].init(kReaders); });
  }

  JAX_OPS_DEVICE hopper::Barrier& acquire(Turn<kPlaces> turn) {
    emptied[turn.place].wait(turn.round - 1);
    return filled[turn.place];
  }

  JAX_OPS_DEVICE void await(Turn<kPlaces> turn) { filled[turn.place].wait(turn.round); }
  JAX_OPS_DEVICE void release(Turn<kPlaces> turn) { emptied[turn.place].arrive(); }
};

// Only wgmma reads boxes, and a warp waits for that as one. So one of its threads releases them.
template <int kPlaces, int kWarps>
struct BoxRing : Ring<kPlaces, 1, kWarps> {
  JAX_OPS_DEVICE void release(Turn<kPlaces> turn) { this->emptied[turn.place].arrive_for_warp(); }
};

}  // namespace jax_ops::pairs
