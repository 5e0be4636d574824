// Merges reducers across lanes, warps and the blocks of a cluster. Every thread gets the result,
// and the order of the merges is fixed, so the bits are the same in every run.
#pragma once

#include "gpu/device/lanes.h"
#include "gpu/tile/team_layout.h"

namespace jax_ops::gpu {

// Within each run of `lanes` lanes, a power of two. The whole warp takes part.
template <class Reducer>
JAX_OPS_DEVICE Reducer merge_lanes(Reducer state, int lanes) {
  JAX_OPS_ROLLED
  for (int distance = 1; distance < lanes; distance *= 2) merge_with_lane(state, distance);
  return state;
}

template <class Reducer>
JAX_OPS_DEVICE Reducer merge_warp(Reducer state) {
  JAX_OPS_UNROLL
  for (int distance = 1; distance < vendor::lanes(); distance *= 2)
    merge_with_lane(state, distance);
  return state;
}

// Every lane of a warp gets the merge of an array in shared memory. Loads do not wait for each
// other as shuffles do, so each lane takes several parts, and only as many lanes merge as that
// needs.
template <class Reducer>
JAX_OPS_DEVICE Reducer merge_array(const Reducer* parts, const Exchange& exchange) {
  struct alignas(16) Share {
    Reducer of[kPartsPerLane];
  };
  const int lanes = exchange.lanes, lane = vendor::thread_index() & (lanes - 1);
  // Per thread, or AMD's compiler keeps each test below in scalar registers.
  const int count = vendor::per_thread(exchange.parts) - lane * kPartsPerLane;
  const Share share = reinterpret_cast<const Share*>(parts)[lane];
  Reducer state = count > 0 ? share.of[0] : Reducer::identity();
  JAX_OPS_UNROLL
  for (int i = 1; i < kPartsPerLane; ++i) {
    if (i < count) state.merge(share.of[i]);
  }
  return merge_lanes(state, lanes);
}

// A team's reductions. Its warps leave their parts in two buffers in turn, so one wait each is
// enough: a warp that writes for round n + 2 has every part of round n + 1, whose writers had all
// finished reading round n.
template <bool kSegments>
class Collectives {
 public:
  JAX_OPS_DEVICE explicit Collectives(const TeamLayout& layout) : layout_(layout) {
    if (!is_clustered()) return;
    if (vendor::thread_index() < 2) mailboxes()[vendor::thread_index()].open();
    vendor::sync_cluster();
  }

  template <class Reducer>
  JAX_OPS_DEVICE Reducer merge(Reducer state) {
    static_assert(sizeof(Reducer) <= kMaxReducerBytes);
    const int threads = layout_.threads.value;
    if (threads < vendor::lanes()) return merge_lanes(state, threads);
    state = merge_warp(state);
    if (layout_.in_block.parts > 1) state = merge_block(state);
    if (is_clustered()) state = merge_cluster(state);
    ++round_;
    return state;
  }

 private:
  template <class Reducer>
  JAX_OPS_DEVICE Reducer* buffer(const Exchange& exchange) const {
    const int offset = exchange.offset + round_ % 2 * exchange.buffer_bytes;
    return reinterpret_cast<Reducer*>(vendor::shared_memory() + offset);
  }

  template <class Reducer>
  JAX_OPS_DEVICE Reducer merge_block(const Reducer& state) const {
    const unsigned thread = vendor::thread_index(), lanes = vendor::lanes();
    Reducer* parts = buffer<Reducer>(layout_.in_block);
    if (thread % lanes == 0) parts[thread / lanes] = state;
    vendor::sync_block();
    return merge_array(parts, layout_.in_block);
  }

  // Every warp writes to every block, or only the first if the block has merged already.
  template <class Reducer>
  JAX_OPS_DEVICE Reducer merge_cluster(const Reducer& state) const {
    const unsigned thread = vendor::thread_index(), lanes = vendor::lanes();
    const unsigned warp = thread / lanes, peer = thread % lanes;
    const unsigned senders = layout_.in_block.parts > 1 ? 1 : layout_.threads.value / lanes;
    Reducer* parts = buffer<Reducer>(layout_.in_cluster);
    vendor::Mailbox& mailbox = mailboxes()[round_ % 2];
    if (thread == 0) mailbox.expect(layout_.in_cluster.parts * sizeof(Reducer));
    if (warp < senders && peer < layout_.segments.value) {
      mailbox.send(peer, parts + vendor::cluster_rank() * senders + warp, state);
    }
    mailbox.wait(round_ / 2);
    return merge_array(parts, layout_.in_cluster);
  }

  JAX_OPS_DEVICE bool is_clustered() const {
    return kSegments && vendor::kHasClusters && layout_.is_clustered;
  }

  JAX_OPS_DEVICE static vendor::Mailbox* mailboxes() {
    return reinterpret_cast<vendor::Mailbox*>(vendor::shared_memory());
  }

  const TeamLayout& layout_;
  unsigned round_ = 0;
};

}  // namespace jax_ops::gpu
