// Adds or stores windows, as plan.h describes.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "gpu/tile/pack.h"
#include "ops/blocks/kernels.h"

namespace jax_ops::blocks {

using namespace gpu;

// Where a window meets the tile.
struct alignas(16) Overlap {
  int64_t source;  // In the blocks, of the tile's corner.
  // The first and the last thread along each axis, packed, so that two subtractions test them all.
  uint16_t first, last;
  uint16_t step_begin, step_length;
};

struct Shared {
  Overlap overlaps[kThreads];
  int64_t corner[kMaxRank];
  int starts[32], ends[32];  // The ranges of `order` to look through.
  int ranges, is_anothers;
};

class Tile {
 public:
  JAX_OPS_DEVICE Tile(const Update& update, const Tiling& tiling)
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
        step_place_ = place, steps_left_ = min<int64_t>(view.extent - corner - place, INT32_MAX);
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

  // Calls `use(covers, source)` for each window that meets the thread's elements, with `covers(i)`
  // for each of them and `source(i)` its place in the blocks. False if the tile is not this
  // block's.
  template <class Use>
  JAX_OPS_DEVICE bool each_window(Use use) {
    if (!is_needed_) return false;
    int total = 0;
    for (int range = 0; range < shared_.ranges; ++range)
      total += shared_.ends[range] - shared_.starts[range];
    const int step = step_threads();
    const int64_t source_step =
        vendor::per_thread(step * update_.axes[tiling_.step_axis].block_stride);
    JAX_OPS_ROLLED
    for (int first = 0; first < total; first += kThreads) {
      if (first > 0) vendor::sync_block();
      if (first + vendor::thread_index() < total) stage(first + vendor::thread_index());
      vendor::sync_block();
      if (shared_.is_anothers) return false;
      JAX_OPS_ROLLED
      for (int i = 0; i < min(total - first, +kThreads); ++i) {
        const Overlap overlap = shared_.overlaps[i];
        const uint32_t guards = tiling_.guards;
        const uint32_t within =
            ((packed_ | guards) - overlap.first) & ((overlap.last | guards) - packed_);
        if ((within & guards) != guards || overlap.step_length == 0) continue;
        const uint32_t from_begin = step_place_ - overlap.step_begin;
        use([&](int element) { return from_begin + element * step < overlap.step_length; },
            [&](int element) { return overlap.source + source_ + element * source_step; });
      }
    }
    return true;
  }

  // Calls `use(i, element)` for each of the thread's elements that the view has.
  template <class T, class Use>
  JAX_OPS_DEVICE void each_element(Use use) const {
    const int step = step_threads();
    const int64_t stride = vendor::per_thread(step * update_.axes[tiling_.step_axis].stride);
    unrolled<kThreadElements>([&](int i) {
      if (is_inside_ && i * step < steps_left_)
        use(i, reinterpret_cast<T*>(update_.array)[target_ + i * stride]);
    });
  }

 private:
  JAX_OPS_DEVICE int step_threads() const {
    return 1 << tiling_.along[tiling_.step_axis].thread_bits;
  }

  JAX_OPS_DEVICE void stage(int number) const {
    int range = 0;
    for (; number >= shared_.ends[range] - shared_.starts[range]; ++range)
      number -= shared_.ends[range] - shared_.starts[range];
    const int window = update_.order ? update_.order[shared_.starts[range] + number] : number;
    int64_t source = window * update_.block_elements;
    uint32_t first = 0, last = 0, step_begin = 0, step_length = 0;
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
      if (is_step) step_begin = begin, step_length = end - begin;
    }
    if (meets && window < owner_) shared_.is_anothers = true;
    shared_.overlaps[vendor::thread_index()] = {source, uint16_t(first), uint16_t(last),
                                                uint16_t(step_begin),
                                                uint16_t(meets ? step_length : 0)};
  }

  const Update& update_;
  const Tiling& tiling_;
  Shared& shared_;
  int owner_, step_place_ = 0, steps_left_ = 0;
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
  Tile tile(update, tiling);
  Sum<T> sums[kThreadElements] = {};
  uint32_t touched = update.starts_at_zero ? ~0u : 0;
  const bool is_own = tile.each_window([&](auto covers, auto source) {
    T terms[kThreadElements] = {};
    unrolled<kThreadElements>([&](int i) {
      if (covers(i))
        terms[i] = reinterpret_cast<const T*>(update.blocks)[source(i)], touched |= 1u << i;
    });
    unrolled<kThreadElements>([&](int i) { sums[i] = sums[i] + to_sum(terms[i]); });
  });
  if (!is_own) return;
  tile.each_element<T>([&](int i, const T& element) {
    if (!update.starts_at_zero && touched >> i & 1) sums[i] = to_sum(element) + sums[i];
  });
  tile.each_element<T>([&](int i, T& element) {
    if (!(touched >> i & 1)) return;
    if constexpr (std::is_same_v<T, Sum<T>>) {
      element = sums[i];
    } else {
      element = narrow<T>(sums[i]);
    }
  });
}

// The last window has the greatest place in the blocks, so only the winner is read.
template <class T>
JAX_OPS_KERNEL(kThreads)
void store_windows(const JAX_OPS_IN_PLACE Update update, const JAX_OPS_IN_PLACE Tiling tiling) {
  Tile tile(update, tiling);
  auto winners = Fragment<int64_t, kThreadElements>::generate([](int) { return -1; });
  const bool is_own = tile.each_window([&](auto covers, auto source) {
    unrolled<kThreadElements>([&](int i) {
      if (covers(i)) winners[i] = max(winners[i], source(i));
    });
  });
  if (!is_own) return;
  if constexpr (sizeof(T) > 8) {  // Too wide to hold them all in registers.
    return tile.each_element<T>([&](int i, T& element) {
      if (winners[i] >= 0) element = reinterpret_cast<const T*>(update.blocks)[winners[i]];
      if (winners[i] < 0 && update.starts_at_zero) element = T{};
    });
  }
  T values[kThreadElements] = {};
  unrolled<kThreadElements>([&](int i) {
    if (winners[i] >= 0) values[i] = reinterpret_cast<const T*>(update.blocks)[winners[i]];
  });
  tile.each_element<T>([&](int i, T& element) {
    if (winners[i] >= 0 || update.starts_at_zero) element = values[i];
  });
}

void launch(const Update& update, Stream stream) {
  using Kernel = void (*)(Update, Tiling);
  const Kernel kernel =
      update.adds
          ? visit_addend<build::kGpuHasFloat64>(
                update.dtype, [](auto element) -> Kernel { return add_windows<decltype(element)>; })
          : visit_bits(size_of(update.dtype),
                       [](auto bits) -> Kernel { return store_windows<decltype(bits)>; });
  const Tiling tiling = plan(update);
  vendor::launch(kernel, {tiling.blocks, kThreads, sizeof(Shared)}, stream, update, tiling);
}

}  // namespace jax_ops::blocks
