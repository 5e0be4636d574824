// A thread's place in its team: its rows and its windows. See team_layout.h.
#pragma once

#include "gpu/tile/window.h"

namespace jax_ops::gpu {

// kSegments says whether a row may be cut into segments.
template <class Tile, bool kSegments = true>
class Place {
 public:
  using Acc = typename Tile::Acc;

  // Packs are aligned in `leader`, and so in every array of its shape. A thread's first pack starts
  // before the row, where that is what it takes.
  JAX_OPS_DEVICE Place(const RowSpace& space, const TeamLayout& layout, const RowView& leader,
                       uint32_t thread = vendor::thread_index())
      : space_(space), layout_(layout) {
    group_ = thread;
    thread_ = layout.threads.take_digit(group_);
    group_ += vendor::block_index() * layout.teams_per_block;
    segment_ = kSegments ? layout.segments.take_digit(group_) : 0;
    slot_ = layout.slots.take_digit(group_);
    // The last block may have more teams than there is work for.
    steps_ = group_ < space.groups ? layout.steps - (slot_ >= layout.slots_in_last_step) : 0;

    const int columns = threads() * Tile::kElements;
    int64_t start = int64_t{segment_} * columns;
    if (Tile::kEdges != Edges::kWholePacks) {
      const auto bytes = static_cast<uint32_t>(leader.offset(space, group_, slot_));
      start -= bytes / size_of(leader.dtype) % Tile::kPack;
    }
    column_ = start + thread_ * Tile::kPack;
    const bool has_whole_row = !kSegments || layout.is_clustered || layout.segments.value == 1;
    count_ = static_cast<int>(
        has_whole_row ? space.width : min(start + columns, space.width) - max<int64_t>(start, 0));

    const int left = kSegments ? clamp<int64_t>(space.width - column_, 0, columns)
                               : static_cast<int>(space.width - column_);
    elements_ = 0;
    unrolled<Tile::kPacks>([&](int pack) {
      const int count = left - pack * threads() * Tile::kPack;
      const uint32_t mask = Tile::kEdges == Edges::kWholePacks
                                ? (count > 0 ? Row<Tile>::kWhole : 0)
                                : (1u << clamp(count, 0, Tile::kPack)) - 1;
      elements_ |= mask << pack * Tile::kPack;
    });
    if (Tile::kEdges != Edges::kWholePacks && column_ < 0) elements_ &= ~0u << -column_;
  }

  JAX_OPS_DEVICE const TeamLayout& layout() const { return layout_; }

  // Teams that share a warp take their steps together, so some idle in the last.
  JAX_OPS_DEVICE Row<Tile> row(int step) const { return {step < steps_ ? elements_ : 0}; }

  // How many elements a reduction covers: the row's, or between two passes the segment's.
  JAX_OPS_DEVICE Acc count() const { return count_; }

  template <class T>
  JAX_OPS_DEVICE Window<Tile, T> window(const RowView& view) const {
    const int bytes = std::is_same_v<T, AnyFloat> ? size_of(view.dtype) : sizeof(T);
    return {cursor(view, column_ * bytes), threads()};
  }

  // Parameters do not set the size of a pack or where it starts, and may be of any float type.
  template <Edges kEdges = Edges::kUnaligned>
  JAX_OPS_DEVICE Window<Tile, AnyFloat, kEdges, sizeof(Acc)> parameter(const RowView& view) const {
    return {cursor(view, column_ * size_of(view.dtype)), threads()};
  }

  // A parameter's values plus `base`, or `base` alone if there is none.
  JAX_OPS_DEVICE PerPack<Tile> load_parameter(const RowView& view, Acc base) const {
    const auto values = view ? parameter(view).load(row(0)) : PerPack<Tile>{};
    return PerPack<Tile>::generate([&](int pack) { return values[pack] + base; });
  }

  JAX_OPS_DEVICE void store_parameter(const RowView& view, const PerPack<Tile>& values) const {
    if (!view) return;
    parameter(view).visit([&](const auto& typed) {
      unrolled<Tile::kPacks>([&](int pack) { typed.store(row(0), pack, values[pack]); });
    });
  }

  // Of the first element of one of the thread's packs.
  JAX_OPS_DEVICE int64_t column(int pack) const { return column_ + pack * threads() * Tile::kPack; }

  template <class T = Acc>
  JAX_OPS_DEVICE ScalarWindow<T> scalars(const RowView& view) const {
    return {cursor(view, 0), thread_ == 0 && segment_ == 0};
  }

  // This segment's partial result in the first of two passes, and the whole row's in the second.
  template <class Reducer>
  JAX_OPS_DEVICE ScalarWindow<Reducer> partials(const Split& split) const {
    const int64_t own = split.pass == Pass::kMeasure ? segment_ * sizeof(Reducer) : 0;
    return {cursor(split.partials, own), thread_ == 0};
  }

 private:
  JAX_OPS_DEVICE int threads() const { return layout_.threads.value; }

  JAX_OPS_DEVICE Cursor cursor(const RowView& view, int64_t bytes) const {
    return {view, vendor::per_thread(layout_.slots.value * view.row_stride),
            view.data + (view.offset(space_, group_, slot_) + bytes)};
  }

  const RowSpace& space_;
  const TeamLayout& layout_;
  uint32_t thread_, segment_, slot_, group_;
  int steps_;
  int64_t column_;
  uint32_t elements_;
  int count_;
};

}  // namespace jax_ops::gpu
