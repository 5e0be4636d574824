// A thread's packs of one row, in shared memory. See `plan_hold`.
//
// Rows on their way take no registers, and one kernel serves any width. Each
// thread reads back only what it copied, which takes no barrier.
#pragma once

#include "gpu/tile/place.h"

namespace jax_ops::gpu {

// A place in it has the thread's first pack. The others follow at a distance that the plan sets.
template <class Wide>
using HeldTile = Tile<float, 16 / sizeof(Wide), 1, Edges::kWholePacks>;

// One of a thread's packs.
struct Slot {
  int number, offset;  // In elements, from the first.
  bool exists;

  template <class Tile>
  JAX_OPS_DEVICE Row<Tile> row() const {
    return {exists ? Row<Tile>::kWhole : 0};
  }

  // The window, moved to this pack.
  template <class Tile, class T, Edges kEdges, int kMaxBytes>
  JAX_OPS_DEVICE auto in(Window<Tile, T, kEdges, kMaxBytes> window) const {
    window.at += offset * int{sizeof(T)};
    return window;
  }
};

template <class T, class Tile>
struct Held {
  using Stored = Pack<T, float, Tile::kPack>;
  int first;  // A warp's packs are together, so their distance is a constant.

  JAX_OPS_DEVICE char* at(const Slot& slot) const {
    return vendor::shared_memory() + (first + slot.number * vendor::lanes() * Stored::kBytes);
  }
  JAX_OPS_DEVICE Stored load(const Slot& slot) const { return Stored::load(at(slot)); }
};

template <class Tile>
class HeldRow {
 public:
  JAX_OPS_DEVICE HeldRow(const Place<Tile>& place, int width, int packs)
      : place_(place),
        packs_(packs),
        stride_(place.layout().threads.value * place.layout().segments.value * Tile::kPack),
        end_(place.row(0).elements ? width - static_cast<int>(place.column(0)) : 0),
        shared_offset_(place.layout().stages_offset) {}

  // Starts to copy an array's row, which is there after `await_packs`. Past its end is `padding`.
  template <class T>
  JAX_OPS_DEVICE Held<T, Tile> fetch(const RowView& view, float padding) {
    using Stored = typename Held<T, Tile>::Stored;
    const int thread = vendor::thread_index(), lane = thread & (vendor::lanes() - 1);
    const Held<T, Tile> held{shared_offset_ + Stored::kBytes * ((thread - lane) * packs_ + lane)};
    shared_offset_ += Stored::kBytes * packs_ * vendor::block_threads();
    const auto from = place_.template window<T>(view);
    const auto copy = [&](const Slot& slot) {
      copy_pack<Stored::kBytes>(held.at(slot), slot.in(from).at);
    };
    if (slot(packs_ - 1).exists) {
      each(copy);
    } else {
      each([&](const Slot& slot) {
        slot.exists ? copy(slot) : Stored::repeat(narrow<T>(padding)).store(held.at(slot));
      });
    }
    return held;
  }

  template <class Use>
  JAX_OPS_DEVICE void each(Use use) const {
    JAX_OPS_ROLLED
    for (int pair = 0; pair < packs_; pair += 2) unrolled<2>([&](int i) { use(slot(pair + i)); });
  }

  JAX_OPS_DEVICE Slot slot(int number) const {
    return {number, number * stride_, number * stride_ < end_};
  }

 private:
  const Place<Tile>& place_;
  int packs_, stride_, end_, shared_offset_;
};

}  // namespace jax_ops::gpu
