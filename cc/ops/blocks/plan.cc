#include "ops/blocks/plan.h"

#include "core/buffer.h"

namespace jax_ops::blocks {
namespace {

// Each doubles the cells that a tile looks in.
constexpr int kMostCutAxes = 5;

// The tile is shaped like a window as far as it can be, from the last axis, and then like the view.
Tiling shape_tile(const Windows& windows) {
  Tiling tiling{};
  int left = kThreadBits;
  const auto grow = [&](auto limit) {
    for (int axis = windows.rank - 1; axis >= 0; --axis) {
      for (int& bits = tiling.along[axis].thread_bits;
           left > 0 && 1 << bits < limit(windows.axes[axis]); --left)
        ++bits;
    }
  };
  const int64_t lanes = min<int64_t>(windows.axes[windows.rank - 1].extent, 8);  // A sector or so.
  for (int& bits = tiling.along[windows.rank - 1].thread_bits; 1 << bits < lanes; --left) ++bits;
  grow([](const Axis& axis) { return min(axis.block, axis.extent); });
  grow([](const Axis& axis) { return axis.extent; });
  tiling.along[windows.rank - 1].thread_bits += left;

  const auto room = [&](int axis) {
    const int64_t threads = 1 << tiling.along[axis].thread_bits;
    const auto steps = [&](int64_t length) {
      return min<int64_t>(ceil_div(length, threads), kThreadElements);
    };
    return std::pair(steps(min(windows.axes[axis].block, windows.axes[axis].extent)),
                     steps(windows.axes[axis].extent));
  };
  for (int axis = 0, field = 0; axis < windows.rank; ++axis) {
    if (room(axis) >= room(tiling.step_axis)) tiling.step_axis = axis;
    Tiling::Along& along = tiling.along[axis];
    along.extent = 1 << along.thread_bits, along.field = field;
    if (along.thread_bits) field += along.thread_bits + 1, tiling.guards |= 1u << (field - 1);
  }
  tiling.along[tiling.step_axis].extent *= kThreadElements;
  return tiling;
}

}  // namespace

Tiling plan(const Update& update) {
  Tiling tiling = shape_tile(update);
  const auto in_view = [&](int axis) {
    return ceil_div(update.axes[axis].extent, tiling.along[axis].extent);
  };
  const auto in_window = [&](int axis) {
    return min(ceil_div(update.axes[axis].block - 1, tiling.along[axis].extent) + 1, in_view(axis));
  };
  int64_t all = 1, touched = update.count, cells = 1;
  for (int axis = update.rank - 1; axis >= 0; --axis) {
    all *= in_view(axis), touched *= in_window(axis);
    const int64_t count = ceil_div(update.axes[axis].extent, update.cells[axis]);
    tiling.along[axis].cell_stride = count > 1 ? cells : 0, cells *= count;
  }
  tiling.follows_windows = !update.starts_at_zero && touched < all;
  tiling.blocks = tiling.follows_windows ? touched : all;
  require(tiling.blocks < INT32_MAX && update.count < INT32_MAX - kThreads,
          "too many windows for one launch");
  for (int axis = 0; axis < update.rank; ++axis)
    tiling.along[axis].tiles =
        Divisor::of(tiling.follows_windows ? in_window(axis) : in_view(axis));
  return tiling;
}

std::vector<int64_t> cell_extents(const std::vector<int64_t>& shape,
                                  const std::vector<int64_t>& block, int64_t windows) {
  Windows view{static_cast<int>(shape.size())};
  require(view.rank <= kMaxRank && block.size() == shape.size(), "bad rank");
  for (int axis = 0; axis < view.rank; ++axis) view.axes[axis] = {shape[axis], 0, block[axis]};
  const Tiling tiling = shape_tile(view);
  std::vector<int64_t> cells(view.rank);
  for (int axis = 0; axis < view.rank; ++axis)
    cells[axis] = round_up(block[axis], tiling.along[axis].extent);

  // A block looks through this many windows sooner than XLA sorts them.
  const int64_t most = windows > 32 ? windows : 1;
  for (;;) {
    int64_t total = 1;
    int cut_axes = 0, fewest = -1, most_cut = 0;
    const auto count = [&](int axis) { return ceil_div(shape[axis], cells[axis]); };
    for (int axis = 0; axis < view.rank; ++axis) {
      total *= count(axis), cut_axes += count(axis) > 1;
      if (count(axis) > 1 && (fewest < 0 || count(axis) < count(fewest))) fewest = axis;
      if (count(axis) > count(most_cut)) most_cut = axis;
    }
    if (total <= most && cut_axes <= kMostCutAxes) return cells;
    cells[cut_axes > kMostCutAxes ? fewest : most_cut] *= 2;
  }
}

}  // namespace jax_ops::blocks
