// Windows on the CPU, by runs along the last axis.
#include <algorithm>
#include <cstring>

#include "core/buffer.h"
#include "ops/blocks/kernels.h"

namespace jax_ops::blocks {
namespace {

// Below this many elements, a task costs more to hand to a thread than to run.
constexpr int64_t kTaskElements = 1 << 16, kMostSlabs = 16;

// The indices of the view that a task looks at.
struct Box {
  int64_t begin[kMaxRank], end[kMaxRank];

  explicit Box(const Windows& windows) {
    for (int axis = 0; axis < windows.rank; ++axis)
      begin[axis] = 0, end[axis] = windows.axes[axis].extent;
  }
};

// Calls `use(place in the array, place in the blocks, length)` for each run of a window in a box.
template <class Use>
void each_run(const Windows& windows, int64_t window, const Box& box, Use use) {
  int64_t lengths[kMaxRank], done[kMaxRank], in_array = 0,
                                             in_blocks = window * windows.block_elements;
  for (int axis = 0; axis < windows.rank; ++axis) {
    const Axis& view = windows.axes[axis];
    const int64_t offset = windows.offset(window, axis), begin = max(offset, box.begin[axis]);
    lengths[axis] = min(offset + view.block, box.end[axis]) - begin, done[axis] = 0;
    if (lengths[axis] <= 0) return;
    in_array += begin * view.stride, in_blocks += (begin - offset) * view.block_stride;
  }
  for (int axis = 0; axis >= 0;) {
    use(in_array, in_blocks, lengths[windows.rank - 1]);
    for (axis = windows.rank - 2; axis >= 0; --axis) {
      const Axis& view = windows.axes[axis];
      in_array += view.stride, in_blocks += view.block_stride;
      if (++done[axis] < lengths[axis]) break;
      in_array -= lengths[axis] * view.stride, in_blocks -= lengths[axis] * view.block_stride,
          done[axis] = 0;
    }
  }
}

template <class T>
void load_as(const Load& load, cpu::Pool& pool) {
  const T *array = reinterpret_cast<const T*>(load.array.data),
          fill = load.fill ? *reinterpret_cast<const T*>(load.fill) : T{};
  T* blocks = reinterpret_cast<T*>(load.blocks.data);
  const int64_t stride = load.axes[load.rank - 1].stride,
                per_task = ceil_div(kTaskElements, load.block_elements);
  const Box view(load);
  pool.for_each(ceil_div(load.count, per_task), [&](int64_t task) {
    const int64_t end = min((task + 1) * per_task, load.count);
    int64_t written = task * per_task * load.block_elements;
    for (int64_t window = task * per_task; window < end; ++window) {
      each_run(load, window, view, [&](int64_t from, int64_t to, int64_t length) {
        std::fill(blocks + written, blocks + to, fill), written = to + length;
        if (stride == 1) return void(std::copy_n(array + from, length, blocks + to));
        for (int64_t i = 0; i < length; ++i) blocks[to + i] = array[from + i * stride];
      });
    }
    std::fill(blocks + written, blocks + end * load.block_elements, fill);
  });
}

// Each task owns a slab of the view, and takes the windows in order.
template <class T, class Change>
void update_as(const Update& update, cpu::Pool& pool, Change change) {
  int cut = 0;
  while (cut < update.rank - 1 && update.axes[cut].extent < kMostSlabs) ++cut;
  const int64_t extent = update.axes[cut].extent, stride = update.axes[update.rank - 1].stride;
  // Every task looks at every window, which small ones cannot pay for many times.
  const int64_t most = min(extent, clamp<int64_t>(update.block_elements / 8, 1, kMostSlabs));
  const int64_t slabs =
      clamp<int64_t>(update.count * update.block_elements / kTaskElements, 1, most);
  pool.for_each(slabs, [&](int64_t slab) {
    Box box(update);
    box.begin[cut] = extent * slab / slabs, box.end[cut] = extent * (slab + 1) / slabs;
    for (int64_t window = 0; window < update.count; ++window) {
      each_run(update, window, box, [&](int64_t to, int64_t from, int64_t length) {
        T* __restrict target = reinterpret_cast<T*>(update.array.data) + to;
        const T* __restrict source = reinterpret_cast<const T*>(update.blocks.data) + from;
        for (int64_t i = 0; stride == 1 && i < length; ++i) change(target[i], source[i]);
        for (int64_t i = 0; stride != 1 && i < length; ++i) change(target[i * stride], source[i]);
      });
    }
  });
}

}  // namespace

void run(const Load& load, cpu::Pool& pool) {
  cpu::prefer_huge_pages(load.blocks.data,
                         load.count * load.block_elements * size_of(load.array.dtype));
  visit_bits(size_of(load.array.dtype), [&](auto bits) { load_as<decltype(bits)>(load, pool); });
}

void run(const Update& update, cpu::Pool& pool) {
  if (update.starts_at_zero) {
    const int64_t bytes =
                      update.axes[0].extent * update.axes[0].stride * size_of(update.array.dtype),
                  piece = 2 << 20;
    cpu::prefer_huge_pages(update.array.data, bytes);
    pool.for_each(ceil_div(bytes, piece), [&](int64_t i) {
      std::memset(update.array.data + i * piece, 0, min(piece, bytes - i * piece));
    });
  }
  if (!update.adds) {
    return visit_bits(size_of(update.array.dtype), [&](auto bits) {
      update_as<decltype(bits)>(update, pool, [](auto& to, auto from) { to = from; });
    });
  }
  visit_addend<true>(update.array.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, Sum<T>>) {
      update_as<T>(update, pool, [](T& to, T from) { to = to + from; });
    } else {
      require(false, "16-bit floats are widened first");
    }
  });
}

}  // namespace jax_ops::blocks
