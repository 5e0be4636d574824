// Adds or stores windows, as plan.h describes.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "gpu/tile/window.h"
#include "ops/blocks/kernels.h"

namespace jax_ops::blocks {

using namespace gpu;

// Where a window meets the tile.
struct alignas(16) Overlap {
  int64_t source;  // In the blocks, of the tile's corner.
  // The first and the last thread along each axis, packed, so that two subtractions test them all.
  uint16_t first, last;
  uint16_t step_begin, step_end;
};

struct Shared {
  Overlap overlaps[kThreads];
  int64_t corner[kMaxRank];
  int starts[32], ends[32];  // The ranges of `order` to look through.
  int ranges, is_anothers;
};

// A thread's elements lie along the step axis, and its window advances from one to the next.
using Steps = Tile<float, 1, 1, Edges::kWholePacks>;

template <class T>
using Element = Pack<T, float, 1>;

// `which` has a bit for each, here and below. The others load as 0.
template <class T>
JAX_OPS_DEVICE auto load_each(Window<Steps, T> from, uint32_t which) {
  return Fragment<T, kThreadElements>::generate([&](int i) {
    const T element = from.load({which & 1u << i ? 1u : 0u}, 0).first();
    return from.advance(), element;
  });
}

template <class T, class Make>
JAX_OPS_DEVICE void store_each(Window<Steps, T> to, uint32_t which, Make make) {
  unrolled<kThreadElements>([&](int i) {
    to.store({which & 1u << i ? 1u : 0u}, 0, Element<T>::repeat(make(i))), to.advance();
  });
}

class Gather {
 public:
  JAX_OPS_DEVICE Gather(const Update& update, const Tiling& tiling)
      : update_(update),
        tiling_(tiling),
        shared_(*reinterpret_cast<Shared*>(vendor::shared_memory())) {
    uint32_t window = vendor::block_index(), thread = vendor::thread_index();
    JAX_OPS_ROLLED
    for (int axis = update.rank - 1; tiling.follows_windows && axis >= 0; --axis)
      tiling.along[axis].tiles.take_digit(window);
    owner_ = tiling.follows_windows ? window : 0;

    // The low bits of a thread's number say, for each axis that is cut, whether it looks a cell
    // back.
    int64_t cell = 0;
    int cut_axes = 0;
    bool has_cell = true;
    uint32_t number = vendor::block_index();
    JAX_OPS_ROLLED
    for (int axis = update.rank - 1; axis >= 0; --axis) {
      const Tiling::Along& along = tiling.along[axis];
      const Axis& view = update.axes[axis];
      int64_t corner = int64_t{along.tiles.take_digit(number)} * along.extent;
      if (tiling.follows_windows) {
        const int64_t offset = update.offset(owner_, axis);
        corner += max<int64_t>(offset, 0) & -along.extent;
        is_needed_ &= corner < min(offset + view.block, view.extent) && offset < view.extent;
      }
      if (vendor::thread_index() < 32) {
        if (vendor::thread_index() == 0) shared_.corner[axis] = corner;
        if (along.cell_stride) {
          const int64_t own = corner / update.cells[axis];
          const bool looks_back = vendor::thread_index() >> cut_axes++ & 1;
          has_cell &=
              !looks_back || (own > 0 && corner - own * update.cells[axis] < view.block - 1);
          cell += (own - looks_back) * along.cell_stride;
        }
      }
      const int place = thread & ((1 << along.thread_bits) - 1);
      thread >>= along.thread_bits;
      packed_ |= place << along.field;
      source_ += place * view.block_stride, target_ += (corner + place) * view.stride;
      is_inside_ &= corner + place < view.extent;
      if (axis == tiling.step_axis)
        step_place_ = place, step_end_ = clamp<int64_t>(view.extent - corner, 0, along.extent);
    }
    if (!is_needed_) return;
    if (const int range = vendor::thread_index(); range < 32) {
      has_cell &= range < 1 << cut_axes;
      shared_.starts[range] = has_cell && update.order ? update.cell_starts[cell] : 0;
      shared_.ends[range] = !has_cell      ? 0
                            : update.order ? update.cell_starts[cell + 1]
                                           : update.count;
      if (range == 0) shared_.ranges = 1 << cut_axes, shared_.is_anothers = false;
    }
    vendor::sync_block();
  }

  // Calls `use(covered, source)` for each window that covers some of the thread's elements. The
  // first of them would be at `source` in the blocks. False if the tile is not this block's.
  template <class Use>
  JAX_OPS_DEVICE bool each_window(Use use) {
    if (!is_needed_) return false;
    int total = 0;
    for (int range = 0; range < shared_.ranges; ++range)
      total += shared_.ends[range] - shared_.starts[range];
    JAX_OPS_ROLLED
    for (int first = 0; first < total; first += kThreads) {
      if (first > 0) vendor::sync_block();
      if (first + vendor::thread_index() < total) stage(first + vendor::thread_index());
      vendor::sync_block();
      if (shared_.is_anothers) return false;
      JAX_OPS_ROLLED
      for (int i = 0; i < min(total - first, +kThreads); ++i) {
        const Overlap overlap = shared_.overlaps[i];
        if (overlap.step_end == 0) continue;
        const uint32_t guards = tiling_.guards;
        const uint32_t within =
            ((packed_ | guards) - overlap.first) & ((overlap.last | guards) - packed_);
        const uint32_t covered = below(overlap.step_end) & ~below(overlap.step_begin);
        if ((within & guards) == guards && covered) use(covered, overlap.source + source_);
      }
    }
    return true;
  }

  // Those of the thread's elements that the view has.
  JAX_OPS_DEVICE uint32_t inside() const { return is_inside_ ? below(step_end_) : 0; }

  template <class T>
  JAX_OPS_DEVICE Window<Steps, T> in_blocks(int64_t source) const {
    return window<T>(update_.blocks, source, update_.axes[tiling_.step_axis].block_stride);
  }

  template <class T>
  JAX_OPS_DEVICE Window<Steps, T> in_array() const {
    return window<T>(update_.array, target_, update_.axes[tiling_.step_axis].stride);
  }

 private:
  JAX_OPS_DEVICE int step_bits() const { return tiling_.along[tiling_.step_axis].thread_bits; }

  // A bit for each of the thread's elements before this place in the tile.
  JAX_OPS_DEVICE uint32_t below(int place) const {
    return (1u << ((place - step_place_ + (1 << step_bits()) - 1) >> step_bits())) - 1;
  }

  template <class T>
  JAX_OPS_DEVICE Window<Steps, T> window(const RowView& view, int64_t first, int64_t stride) const {
    const int64_t step = vendor::per_thread((stride << step_bits()) * int{sizeof(T)});
    return {{view, step, view.data + first * int{sizeof(T)}}};
  }

  JAX_OPS_DEVICE void stage(int number) const {
    int range = 0;
    for (; number >= shared_.ends[range] - shared_.starts[range]; ++range)
      number -= shared_.ends[range] - shared_.starts[range];
    const int window = update_.order ? update_.order[shared_.starts[range] + number] : number;
    int64_t source = window * update_.block_elements;
    uint32_t first = 0, last = 0, step_begin = 0, step_end = 0;
    bool meets = true;
    JAX_OPS_ROLLED
    for (int axis = 0; axis < update_.rank; ++axis) {
      const Tiling::Along& along = tiling_.along[axis];
      const Axis& view = update_.axes[axis];
      const int64_t corner = shared_.corner[axis], offset = update_.offset(window, axis) - corner;
      const int begin = clamp<int64_t>(offset, 0, along.extent);
      const int end =
          clamp<int64_t>(min(offset + view.block, view.extent - corner), 0, along.extent);
      meets &= begin < end, source -= offset * view.block_stride;
      const bool is_step = axis == tiling_.step_axis;
      first |= (is_step ? 0 : begin) << along.field;
      last |= (is_step ? (1 << along.thread_bits) - 1 : max(end - 1, 0)) << along.field;
      if (is_step) step_begin = begin, step_end = end;
    }
    if (meets && window < owner_) shared_.is_anothers = true;
    shared_.overlaps[vendor::thread_index()] = {source, uint16_t(first), uint16_t(last),
                                                uint16_t(step_begin),
                                                uint16_t(meets ? step_end : 0)};
  }

  const Update& update_;
  const Tiling& tiling_;
  Shared& shared_;
  int owner_, step_place_ = 0, step_end_ = 0;
  uint32_t packed_ = 0;
  int64_t source_ = 0, target_ = 0;
  bool is_needed_ = true, is_inside_ = true;
};

template <class T>
JAX_OPS_DEVICE Sum<T> to_sum(T element) {
  if constexpr (std::is_same_v<T, Sum<T>>) {
    return element;
  } else {
    return widen<float>(element);
  }
}

template <class T>
JAX_OPS_KERNEL(kThreads)
void add_windows(const JAX_OPS_IN_PLACE Update update, const JAX_OPS_IN_PLACE Tiling tiling) {
  Gather tile(update, tiling);
  Sum<T> sums[kThreadElements] = {};
  uint32_t touched = 0;
  const auto add = [&](const auto& terms) {
    unrolled<kThreadElements>([&](int i) { sums[i] = sums[i] + to_sum(terms[i]); });
  };
  const bool is_own = tile.each_window([&](uint32_t covered, int64_t source) {
    add(load_each(tile.in_blocks<T>(source), covered)), touched |= covered;
  });
  if (!is_own) return;
  if (!update.starts_at_zero) add(load_each(tile.in_array<T>(), touched));
  store_each(tile.in_array<T>(), update.starts_at_zero ? tile.inside() : touched, [&](int i) {
    if constexpr (std::is_same_v<T, Sum<T>>) {
      return sums[i];
    } else {
      return narrow<T>(sums[i]);
    }
  });
}

// A thread's first element lies less than this many windows before the one that covers it.
constexpr int64_t kLead = kThreads * kThreadElements;

// The last window has the greatest place in the blocks, so only the winner is read.
template <class T, class Index>
JAX_OPS_KERNEL(kThreads)
void store_windows(const JAX_OPS_IN_PLACE Update update, const JAX_OPS_IN_PLACE Tiling tiling) {
  using Bits = std::make_unsigned_t<Index>;
  constexpr int kSign = 8 * sizeof(Index) - 1;
  Gather tile(update, tiling);
  const Index lead = kLead * update.block_elements;
  auto winners = Fragment<Index, kThreadElements>::generate([](int) { return -1; });
  uint32_t touched = 0;
  const bool is_own = tile.each_window([&](uint32_t covered, Index source) {
    // An element that is not covered gets the sign bit, and loses.
    unrolled<kThreadElements>([&](int i) {
      const Bits sign = Bits{~covered} << (kSign - i) & Bits{1} << kSign;
      winners[i] = max<Index>(winners[i], (source + lead) | sign);
    });
    touched |= covered;
  });
  if (!is_own) return;
  auto blocks = tile.in_blocks<T>(-lead);
  const auto values = Fragment<T, kThreadElements>::generate([&](int i) {
    const T value = winners[i] >= 0 ? reinterpret_cast<const T*>(blocks.at)[winners[i]] : T{};
    return blocks.advance(), value;
  });
  store_each(tile.in_array<T>(), update.starts_at_zero ? tile.inside() : touched,
             [&](int i) { return values[i]; });
}

void launch(const Update& update, Stream stream) {
  using Kernel = void (*)(Update, Tiling);
  const bool is_small = (update.count + kLead) * update.block_elements < INT32_MAX;
  const Kernel kernel =
      update.adds ? visit_addend<build::kGpuHasFloat64>(
                        update.array.dtype,
                        [](auto element) -> Kernel { return add_windows<decltype(element)>; })
                  : visit_bits(size_of(update.array.dtype), [&](auto bits) -> Kernel {
                      return is_small ? store_windows<decltype(bits), int>
                                      : store_windows<decltype(bits), int64_t>;
                    });
  const Tiling tiling = plan(update);
  vendor::launch(kernel, {tiling.blocks, kThreads, sizeof(Shared)}, stream, update, tiling);
}

}  // namespace jax_ops::blocks
