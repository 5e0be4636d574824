// One thread's window on an array: its columns, in the row that its team has reached.
#pragma once

#include "core/rows.h"
#include "gpu/device/pack.h"
#include "gpu/tile/tile.h"

namespace jax_ops::gpu {

// Which of a thread's elements exist in a row.
template <class Tile>
struct Row {
  static_assert(Tile::kElements <= 32);
  static constexpr uint32_t kWhole = (1u << Tile::kPack) - 1;
  uint32_t elements;  // A bit for each. None is set past the team's last row.

  JAX_OPS_DEVICE uint32_t mask(int pack) const { return elements >> pack * Tile::kPack & kWhole; }
  JAX_OPS_DEVICE bool has(int pack) const { return elements & kWhole << pack * Tile::kPack; }

  JAX_OPS_DEVICE bool is_whole(int pack) const {
    if (Tile::kEdges == Edges::kWholePacks) return has(pack);
    return (~elements & kWhole << pack * Tile::kPack) == 0;
  }

  JAX_OPS_DEVICE bool is_cut(int pack) const {
    return __builtin_expect(has(pack) && !is_whole(pack), 0);
  }

  JAX_OPS_DEVICE bool cuts_a_pack() const {
    if (Tile::kEdges == Edges::kWholePacks) return false;
    constexpr uint32_t kFirstOfEachPack = static_cast<uint32_t>(UINT32_MAX / kWhole);
    return __builtin_expect((elements & kFirstOfEachPack) * kWhole != elements, 0);
  }

  // With zeros for the elements that a cut pack lacks.
  JAX_OPS_DEVICE Values<Tile> masked(int pack, const Values<Tile>& values) const {
    return is_cut(pack) ? selected(pack, values) : values;
  }

  // With zeros for every missing element. It takes no branch, but an instruction for each element.
  JAX_OPS_DEVICE Values<Tile> selected(int pack, const Values<Tile>& values) const {
    return Values<Tile>::generate([&](int i) { return mask(pack) & 1u << i ? values[i] : 0; });
  }
};

// Where a thread's part of an array is.
struct Cursor {
  const RowView& view;  // A kernel parameter: what is read from it takes no register.
  int64_t bytes_per_step;
  char* at;

  // False if the call has no such array.
  JAX_OPS_DEVICE explicit operator bool() const { return static_cast<bool>(view); }
  JAX_OPS_DEVICE void advance() { at += bytes_per_step; }
};

template <class... Cursors>
JAX_OPS_DEVICE void advance(Cursors&... cursors) {
  (cursors.advance(), ...);
}

// For an array that is used too seldom to keep registers for.
template <class Window>
JAX_OPS_DEVICE Window at_step(Window window, int number) {
  window.at += number * window.bytes_per_step;
  return window;
}

template <class Tile, class T, Edges kEdges = Tile::kEdges, int kMaxBytes = 16 / Tile::kPack>
struct Window : Cursor {
  using Stored = Pack<T, typename Tile::Acc, Tile::kPack>;
  int threads;

  // The offset is unsigned, or its sign would take a register and instructions of its own.
  JAX_OPS_DEVICE char* address(int pack) const {
    return at + static_cast<uint32_t>(pack * threads * int{Tile::kPack * sizeof(T)});
  }

  JAX_OPS_DEVICE bool is_aligned() const {
    return kEdges != Edges::kUnaligned ||
           reinterpret_cast<uintptr_t>(at) % min(Stored::kBytes, 16) == 0;
  }

  // Of a pack that is aligned and not cut. Missing elements load as 0, here and below.
  JAX_OPS_DEVICE Stored load(const Row<Tile>& row, int pack) const {
    return row.has(pack) ? Stored::load(address(pack)) : Stored{};
  }

  // Of a whole pack, in an array that the call may lack.
  JAX_OPS_DEVICE Stored load_or_zero(int pack) const {
    return *this ? Stored::load(address(pack)) : Stored{};
  }

  // One branch for all the packs, so that their loads are in flight together.
  JAX_OPS_DEVICE PerPack<Tile, Stored> load(const Row<Tile>& row) const {
    if (!is_aligned() || row.cuts_a_pack()) return gather(row);
    return PerPack<Tile, Stored>::generate([&](int pack) { return load(row, pack); });
  }

  // Of whole packs that are read once, and so should not push the parameters out of the cache.
  JAX_OPS_DEVICE PerPack<Tile, Stored> stream(const Row<Tile>& row) const {
    return PerPack<Tile, Stored>::generate([&](int pack) {
      return row.has(pack) ? vendor::load_once<Stored>(address(pack)) : Stored{};
    });
  }

  JAX_OPS_DEVICE PerPack<Tile, Stored> gather(const Row<Tile>& row) const {
    return PerPack<Tile, Stored>::generate(
        [&](int pack) { return Stored::load(address(pack), row.mask(pack)); });
  }

  JAX_OPS_DEVICE Stored round(const Values<Tile>& values) const { return Stored::round(values); }

  JAX_OPS_DEVICE void store(const Row<Tile>& row, int pack, const Stored& stored) const {
    if (is_aligned() && row.is_whole(pack)) vendor::store_once(address(pack), stored);
    if (!is_aligned() || row.is_cut(pack)) stored.store(address(pack), row.mask(pack));
  }

  JAX_OPS_DEVICE void store(const Row<Tile>& row, int pack, const Values<Tile>& values) const {
    store(row, pack, round(values));
  }

  // Calls `visitor` with the window, as one that knows its type.
  template <class Visitor>
  JAX_OPS_DEVICE void visit(Visitor visitor) const {
    visitor(*this);
  }
};

// With a type of at most kMaxBytes that is found at run time. What it loads is already widened.
template <class Tile, Edges kEdges, int kMaxBytes>
struct Window<Tile, AnyFloat, kEdges, kMaxBytes> : Cursor {
  using Stored = Values<Tile>;
  int threads;

  template <class T>
  JAX_OPS_DEVICE Window<Tile, T, kEdges> as(T = {}) const {
    return {{view, bytes_per_step, at}, threads};
  }

  template <class Visitor>
  JAX_OPS_DEVICE void visit(Visitor visitor) const {
    visit_float<kMaxBytes>(view.dtype, [&](auto element) { visitor(as(element)); });
  }

  JAX_OPS_DEVICE PerPack<Tile> load(const Row<Tile>& row) const {
    PerPack<Tile> values;
    visit([&](const auto& typed) {
      const auto packs = typed.load(row);
      unrolled<Tile::kPacks>([&](int pack) { values[pack] = packs[pack].widen(); });
    });
    return values;
  }

  JAX_OPS_DEVICE void store(const Row<Tile>& row, int pack, const Values<Tile>& values) const {
    visit([&](const auto& typed) { typed.store(row, pack, values); });
  }

  JAX_OPS_DEVICE Stored round(Values<Tile> values) const {
    visit([&](const auto& typed) { values = typed.round(values).widen(); });
    return values;
  }
};

// A window on one value per row.
template <class T>
struct ScalarWindow : Cursor {
  bool is_writer;  // True in one thread of those that share the row.

  template <class Tile>
  JAX_OPS_DEVICE T load(const Row<Tile>& row) const {
    return *this && row.elements ? *reinterpret_cast<const T*>(at) : T{};
  }

  template <class Tile>
  JAX_OPS_DEVICE void store(const Row<Tile>& row, const T& value) const {
    if (*this && row.elements && is_writer) *reinterpret_cast<T*>(at) = value;
  }
};

}  // namespace jax_ops::gpu
