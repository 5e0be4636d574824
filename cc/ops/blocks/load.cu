// Loads windows. A thread writes whole packs of the blocks, and reads wherever they come from.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "core/buffer.h"
#include "gpu/tile/tile.h"
#include "ops/blocks/kernels.h"

namespace jax_ops::blocks {

using namespace gpu;

constexpr int kPacksAtOnce = 4;

struct Packs {
  Divisor along[kMaxRank];  // In a block.
  uint32_t count;
  int64_t first_window;
};

template <class T, int kCount>
JAX_OPS_KERNEL(kThreads)
void load_windows(const JAX_OPS_IN_PLACE Load load, const JAX_OPS_IN_PLACE Packs packs,
                  const Divisor per_window) {
  struct alignas(sizeof(T) * kCount) Pack {
    T of[kCount];
  };
  const uint32_t first = vendor::block_index() * kPacksAtOnce * kThreads + vendor::thread_index();
  const int last_axis = load.rank - 1;
  uint32_t left[kPacksAtOnce];
  int64_t window[kPacksAtOnce], column[kPacksAtOnce], place[kPacksAtOnce];
  unrolled<kPacksAtOnce>([&](int i) {
    uint32_t number = min(first + i * kThreads, packs.count - 1);
    left[i] = per_window.take_digit(number), window[i] = packs.first_window + number, place[i] = 0;
    column[i] = load.offset(window[i], last_axis) +
                int64_t{packs.along[last_axis].take_digit(left[i])} * kCount;
  });
  JAX_OPS_ROLLED
  for (int axis = last_axis - 1; axis >= 0; --axis) {
    unrolled<kPacksAtOnce>([&](int i) {
      const int64_t index = load.offset(window[i], axis) + packs.along[axis].take_digit(left[i]);
      place[i] += index * load.axes[axis].stride;
      if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(load.axes[axis].extent))
        column[i] = -kCount;
    });
  }

  const T fill = load.fill ? *reinterpret_cast<const T*>(load.fill) : T{};
  const int64_t extent = load.axes[last_axis].extent, stride = load.axes[last_axis].stride;
  Pack loaded[kPacksAtOnce];
  unrolled<kPacksAtOnce>([&](int i) {
    const T* from = reinterpret_cast<const T*>(load.array) + (place[i] + column[i] * stride);
    if (kCount > 1 && stride == 1 && column[i] >= 0 && column[i] + kCount <= extent) {
      if (reinterpret_cast<uintptr_t>(from) % sizeof(Pack) == 0)
        return void(loaded[i] = *reinterpret_cast<const Pack*>(from));
      return unrolled<kCount>([&](int e) { loaded[i].of[e] = from[e]; });
    }
    const int begin = clamp<int64_t>(-column[i], 0, kCount),
              end = clamp<int64_t>(extent - column[i], 0, kCount);
    const int64_t step = vendor::per_thread(stride);
    unrolled<kCount>([&](int e) {
      loaded[i].of[e] = fill;
      if (begin <= e && e < end) loaded[i].of[e] = from[e * step];
    });
  });
  Pack* to = reinterpret_cast<Pack*>(load.blocks) + packs.first_window * per_window.value + first;
  unrolled<kPacksAtOnce>([&](int i) {
    if (first + i * kThreads < packs.count) to[i * kThreads] = loaded[i];
  });
}

void launch(const Load& load, Stream stream) {
  visit_bits(size_of(load.dtype), [&](auto bits) {
    using T = decltype(bits);
    constexpr int kWide = min<int>(16 / sizeof(T), 8);
    const bool is_wide = load.axes[load.rank - 1].block % kWide == 0;
    const int64_t per_window = load.block_elements / (is_wide ? kWide : 1),
                  limit = INT32_MAX - kPacksAtOnce * kThreads;
    require(per_window <= limit, "the block is too large");
    Packs packs{};
    for (int axis = 0; axis < load.rank; ++axis)
      packs.along[axis] =
          Divisor::of(load.axes[axis].block / (is_wide && axis == load.rank - 1 ? kWide : 1));
    for (; packs.first_window < load.count; packs.first_window += limit / per_window) {
      packs.count = min(load.count - packs.first_window, limit / per_window) * per_window;
      vendor::launch(is_wide ? load_windows<T, kWide> : load_windows<T, 1>,
                     {ceil_div(packs.count, kPacksAtOnce * kThreads), kThreads}, stream, load,
                     packs, Divisor::of(per_window));
    }
  });
}

}  // namespace jax_ops::blocks
