// Loads windows. A thread writes whole packs of the blocks, and reads wherever they come from.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "core/buffer.h"
#include "gpu/tile/window.h"
#include "ops/blocks/kernels.h"

namespace jax_ops::blocks {

using namespace gpu;

constexpr int kLoadThreads = 256, kPacksAtOnce = 4, kPiece = kLoadThreads * kPacksAtOnce;

// Blocks come in crews, which each sort a sample of the pieces by where they are in the array, and
// take turns at them. All crews then move through the array at about the same pace, and find in the
// cache what their windows share.
struct Packs {
  Divisor along[kMaxRank];  // In a block.
  Divisor per_window;
  uint32_t count;
  int64_t first_window;
  Divisor crews;
  uint32_t crew_blocks, crew_pieces;
  int key_shift;
};

struct Turns {
  uint32_t keys[kLoadThreads], pieces[kLoadThreads];

  JAX_OPS_DEVICE void sort(const Load& load, const Packs& packs, uint32_t crew) {
    const uint32_t turn = vendor::thread_index(), piece = crew + turn * packs.crews.value;
    const uint32_t first = min<uint64_t>(uint64_t{piece} * kPiece, packs.count - 1);
    const int64_t window = packs.first_window + packs.per_window.divide(first);
    int64_t source = 0;
    JAX_OPS_ROLLED
    for (int axis = 0; axis < load.rank; ++axis)
      source += max<int64_t>(load.offset(window, axis), 0) * load.axes[axis].stride;
    const uint32_t key = keys[turn] = (source >> packs.key_shift) * kLoadThreads + turn;
    vendor::sync_block();
    int rank = 0;
    for (uint32_t other = 0; other < packs.crew_pieces; ++other) rank += keys[other] < key;
    if (turn < packs.crew_pieces) pieces[rank] = piece;
    vendor::sync_block();
  }
};

// Index is unsigned, so what wraps around is outside.
template <class T, int kCount, class Index>
JAX_OPS_DEVICE void load_piece(const Load& load, const Packs& packs, uint32_t first) {
  using Run = Tile<float, kCount, 1, kCount == 1 ? Edges::kWholePacks : Edges::kUnaligned>;
  using Stored = Pack<T, float, kCount>;
  using Signed = std::make_signed_t<Index>;
  const int last_axis = load.rank - 1;
  uint32_t left[kPacksAtOnce], window[kPacksAtOnce] = {};
  Index column[kPacksAtOnce], place[kPacksAtOnce];
  const auto index_along = [&](int axis, int i, int unit) -> Index {
    const Index within = packs.along[axis].take_digit(left[i]) * unit;
    if (sizeof(Index) == 8) return load.offset(packs.first_window + window[i], axis) + within;
    return reinterpret_cast<const int*>(load.offsets)[window[i] * load.rank + axis] + within;
  };
  unrolled<kPacksAtOnce>([&](int i) {
    window[i] = min(first + i * kLoadThreads, packs.count - 1);
    left[i] = packs.per_window.take_digit(window[i]);
    column[i] = index_along(last_axis, i, kCount);
    place[i] = column[i] * (kCount > 1 ? 1 : load.axes[last_axis].stride);
  });
  JAX_OPS_ROLLED
  for (int axis = last_axis - 1; axis >= 0; --axis) {
    unrolled<kPacksAtOnce>([&](int i) {
      const Index index = index_along(axis, i, 1);
      place[i] += index * load.axes[axis].stride;
      if (index >= static_cast<Index>(load.axes[axis].extent))
        column[i] = static_cast<Index>(-kCount);
    });
  }

  const Signed extent = load.axes[last_axis].extent;
  Row<Run> inside[kPacksAtOnce];
  Stored loaded[kPacksAtOnce];
  unrolled<kPacksAtOnce>([&](int i) {
    const Signed start = clamp<Signed>(column[i], -kCount, extent);
    const auto below = [&](Signed limit) {
      return (1u << clamp<Signed>(limit - start, 0, kCount)) - 1;
    };
    inside[i] = {below(extent) & ~below(0)};
    const Window<Run, T> from{
        {load.array, 0, load.array.data + int64_t{static_cast<Signed>(place[i])} * int{sizeof(T)}}};
    loaded[i] = from.load(inside[i])[0];
  });
  if (load.fill) {
    const Stored fill = Stored::repeat(*reinterpret_cast<const T*>(load.fill));
    unrolled<kPacksAtOnce>([&](int i) { loaded[i].keep_only(inside[i].elements, fill); });
  }
  char* to = load.blocks.data + packs.first_window * load.blocks.row_stride +
             int64_t{first} * Stored::kBytes;
  unrolled<kPacksAtOnce>([&](int i) {
    if (first + i * kLoadThreads < packs.count)
      vendor::store_once(to + i * kLoadThreads * Stored::kBytes, loaded[i]);
  });
}

template <class T, int kCount, class Index>
JAX_OPS_KERNEL(vendor::kMaxBlockThreads)
void load_windows(const JAX_OPS_IN_PLACE Load load, const JAX_OPS_IN_PLACE Packs packs) {
  Turns& turns = *reinterpret_cast<Turns*>(vendor::shared_memory());
  uint32_t turn = vendor::block_index();
  const uint32_t crew = packs.crews.take_digit(turn);
  if (packs.crew_pieces > 1) turns.sort(load, packs, crew);
  JAX_OPS_ROLLED
  for (; turn < packs.crew_pieces; turn += packs.crew_blocks) {
    const uint32_t first = (packs.crew_pieces > 1 ? turns.pieces[turn] : crew) * kPiece;
    if (first < packs.count)
      load_piece<T, kCount, Index>(vendor::first_argument(load), packs,
                                   first + vendor::thread_index());
  }
}

// One thin wave of blocks, since more would spread over more of the array. Sorting pays where the
// array is larger than the cache, and the windows overlap.
void form_crews(Packs& packs, const Load& load, int64_t span) {
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t pieces = ceil_div(packs.count, kPiece);
  const int64_t wave = 3 * current_device().multiprocessors;
  const bool sorts = span * size_of(load.array.dtype) > kCachedBytes && pieces > 4 * wave &&
                     load.count * load.block_elements > 2 * span;
  const int64_t fewest = ceil_div(pieces, kLoadThreads);
  packs.crew_blocks = sorts ? max<int64_t>(wave / fewest, 1) : 1;
  const int64_t crews = sorts ? max(fewest, wave / packs.crew_blocks) : pieces;
  packs.crews = Divisor::of(crews), packs.crew_pieces = ceil_div(pieces, crews);
  while (span >> packs.key_shift > 1 << 16) ++packs.key_shift;
}

void launch(const Load& load, Stream stream) {
  int64_t span = 1, longest = 0;
  for (int axis = 0; axis < load.rank; ++axis) {
    span += (load.axes[axis].extent - 1) * load.axes[axis].stride;
    longest = max(longest, max(load.axes[axis].extent, load.axes[axis].block));
  }
  const int64_t most =
      max(max(span, longest), load.count * max<int64_t>(load.rank, load.block_elements));
  const bool is_small = !load.has_wide_offsets && most < 1 << 30;
  visit_bits(size_of(load.array.dtype), [&](auto bits) {
    using T = decltype(bits);
    constexpr int kWide = min<int>(16 / sizeof(T), 8);
    const Axis& last = load.axes[load.rank - 1];
    const bool is_wide = last.block % kWide == 0 && last.stride == 1;
    const int64_t per_window = load.block_elements / (is_wide ? kWide : 1),
                  limit = INT32_MAX - kPiece;
    require(per_window <= limit, "the block is too large");
    Packs packs{{}, Divisor::of(per_window)};
    for (int axis = 0; axis < load.rank; ++axis)
      packs.along[axis] =
          Divisor::of(load.axes[axis].block / (is_wide && axis == load.rank - 1 ? kWide : 1));
    const auto kernel = !is_wide   ? load_windows<T, 1, uint64_t>
                        : is_small ? load_windows<T, kWide, uint32_t>
                                   : load_windows<T, kWide, uint64_t>;
    for (; packs.first_window < load.count; packs.first_window += limit / per_window) {
      packs.count = min(load.count - packs.first_window, limit / per_window) * per_window;
      form_crews(packs, load, span);
      vendor::launch(kernel, {packs.crews.value * packs.crew_blocks, kLoadThreads, sizeof(Turns)},
                     stream, load, packs);
    }
  });
}

}  // namespace jax_ops::blocks
