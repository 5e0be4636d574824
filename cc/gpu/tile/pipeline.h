// Keeps a team's next rows on their way into shared memory while it works on the current one.
//
// Where the registers are full of parameters, too few threads are resident to keep the memory busy
// with loads of their own. Each thread reads back only what it copied, which takes no barrier.
// Without asynchronous copies, the rows are read straight from memory.
#pragma once

#include "gpu/tile/team.h"

namespace jax_ops::gpu {

// A thread's kCount places in each stage. A warp's are together, so their offsets are constants.
template <int kCount>
class Stages {
 public:
  // They start at `shared_offset`, which moves past them.
  JAX_OPS_DEVICE Stages(int bytes, int& shared_offset) {
    const unsigned thread = vendor::thread_index(), lane = thread % vendor::lanes();
    offset_ = shared_offset + ((thread - lane) * kStages * kCount + lane) * bytes;
    shared_offset += kStages * kCount * vendor::block_threads() * bytes;
  }

  template <class T>
  JAX_OPS_DEVICE char* place(int stage, int index) const {
    return vendor::shared_memory() +
           (offset_ + (stage * kCount + index) * vendor::lanes() * int{sizeof(T)});
  }

 private:
  int offset_;
};

template <class Tile>
struct Step {
  Row<Tile> row;
  int stage, number;
};

template <class Tile, class T>
class Input {
 public:
  using Stored = typename Window<Tile, T>::Stored;

  JAX_OPS_DEVICE Input(const Window<Tile, T>& window, int& shared_offset)
      : window_(window),
        stages_(window ? Tile::kPack * size_of(window.view.dtype) : 0, shared_offset) {}

  JAX_OPS_DEVICE explicit operator bool() const { return static_cast<bool>(window_); }
  JAX_OPS_DEVICE void advance() { window_.advance(); }

  JAX_OPS_DEVICE void fetch(const Step<Tile>& step, bool is_last) const {
    window_.visit([&](const auto& typed) { fetch(typed, step, is_last); });
  }

  JAX_OPS_DEVICE PerPack<Tile, Stored> load(const Step<Tile>& step) const {
    if (!vendor::has_async_copy()) return window_.load(step.row);
    PerPack<Tile, Stored> packs;
    window_.visit([&](const auto& typed) {
      using P = typename std::decay_t<decltype(typed)>::Stored;
      const auto place = [&](int pack) { return stages_.template place<P>(step.stage, pack); };
      unrolled<Tile::kPacks>([&](int pack) {
        P loaded = P::load(place(pack));
        // A copy cannot start inside a pack, so it brought the end of the row before.
        if (pack == 0 && step.row.is_cut(0)) loaded.keep_only(step.row.mask(0));
        if constexpr (std::is_same_v<P, Stored>) {
          packs[pack] = loaded;
        } else {
          packs[pack] = loaded.widen();
        }
      });
    });
    return packs;
  }

 private:
  template <class Typed>
  JAX_OPS_DEVICE void fetch(const Typed& from, const Step<Tile>& step, bool is_last) const {
    using P = typename Typed::Stored;
    const Row<Tile>& row = step.row;
    const auto place = [&](int pack) { return stages_.template place<P>(step.stage, pack); };
    if (!from.is_aligned()) {
      const auto packs = from.gather(row);
      return unrolled<Tile::kPacks>([&](int pack) { packs[pack].store(place(pack)); });
    }
    const auto copy = [&](auto length) {
      unrolled<Tile::kPacks>([&](int pack) {
        vendor::copy_async<P::kBytes>(place(pack), from.address(pack),
                                      length(pack) * (P::kBytes / Tile::kPack));
      });
    };
    if (!row.cuts_a_pack()) return copy([&](int pack) { return row.has(pack) ? Tile::kPack : 0; });
    if (!is_last && from.view.row_stride != 0)
      return copy([&](int pack) { return vendor::bit_width(row.mask(pack)); });
    // The array may end within a pack, and memory checkers take even a short copy to read all of
    // it.
    JAX_OPS_ROLLED
    for (int pack = 0; pack < Tile::kPacks; ++pack)
      P::load(from.address(pack), row.mask(pack)).store(place(pack));
  }

  Window<Tile, T> window_;
  Stages<Tile::kPacks> stages_;
};

// Takes a team through its rows: `while (walk.has_step()) { await, load, release }`.
template <class Tile>
class Walk {
 public:
  JAX_OPS_DEVICE explicit Walk(const Team<Tile>& team)
      : team_(team), shared_offset_(team.layout().stages_offset) {}

  template <class T>
  JAX_OPS_DEVICE Input<Tile, T> input(const RowView& view) {
    return {team_.template window<T>(view), shared_offset_};
  }

  template <class... Inputs>
  JAX_OPS_DEVICE void start(Inputs&... inputs) const {
    if (!vendor::has_async_copy()) return;
    JAX_OPS_ROLLED
    for (int step = 0; step < kStages; ++step) fetch(step, step, inputs...);
  }

  JAX_OPS_DEVICE bool has_step() const { return step_ < team_.layout().steps; }

  JAX_OPS_DEVICE Row<Tile> next_row() const { return team_.row(step_ + 1); }

  // Waits until the inputs can be loaded.
  JAX_OPS_DEVICE Step<Tile> await() const {
    if (vendor::has_async_copy()) vendor::wait_copies<kStages - 1>();
    Row<Tile> row = team_.row(step_);
    // Or the tests of its bits are hoisted out of the loop, into more registers than there are.
    vendor::obscure(row.elements);
    return {row, stage_, step_};
  }

  // The inputs have been loaded, so their stage goes to a later row.
  template <class... Inputs>
  JAX_OPS_DEVICE void release(Inputs&... inputs) {
    vendor::has_async_copy() ? fetch(step_ + kStages, stage_, inputs...) : advance(inputs...);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    ++step_;
  }

 private:
  template <class... Inputs>
  JAX_OPS_DEVICE void fetch(int step, int stage, Inputs&... inputs) const {
    if (step < team_.layout().steps) {
      const Step<Tile> next{team_.row(step), stage, step};
      const bool is_last = !team_.row(step + 1).elements;
      const auto fetch_one = [&](auto& input) {
        if (input) input.fetch(next, is_last), input.advance();
      };
      (fetch_one(inputs), ...);
    }
    vendor::commit_copies();
  }

  const Team<Tile>& team_;
  int shared_offset_;
  int step_ = 0, stage_ = 0;
};

}  // namespace jax_ops::gpu
