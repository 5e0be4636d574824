#include "ops/elementwise/tiling.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace jax_ops::elementwise {
namespace {

// Four to an octave, each also shortened until the mode's tiles barely overlap, and the whole mode.
std::vector<int> lengths_for(int64_t extent, int most) {
  std::set<int> lengths;
  for (int length = 1; length < min<int64_t>(extent, most + 1);
       length += max<int>(ceil_power_of_two(length + 1) / 8, 1)) {
    lengths.insert({length, static_cast<int>(ceil_div(extent, ceil_div(extent, length)))});
  }
  if (extent <= most) lengths.insert(extent);
  return {lengths.begin(), lengths.end()};
}

// Tries every way for each array in turn to lengthen its runs.
class Search {
 public:
  Search(const Modes& modes, int most_elements, const std::function<double(const Tile&)>& cost)
      : modes_(modes), most_elements_(most_elements), cost_(cost) {
    for (int array = 0; array < modes.arrays; ++array) orders_[array] = modes.order(array);
    for (int mode = 0; mode < modes.rank; ++mode) {
      const Mode& own = modes.of[mode];
      lengths_[mode] = lengths_for(own.extent, own.strides[kScales] ? 1 : most_elements);
    }
  }

  Tile run() {
    Tile tile{};
    tile.extents.fill(1), tile.elements = 1;
    // Leaving out the shortest runs saves most of the search, and they are seldom all that fits.
    for (int shortest : {4, 1}) {
      shortest_run_ = shortest;
      if (std::isinf(best_cost_)) lengthen(tile, 0, 0, 1);
    }
    require(!std::isinf(best_cost_), "no tile fits this device");
    return best_;
  }

 private:
  // The array's first `place` modes are whole, and make a run of `run` elements.
  void lengthen(const Tile& tile, int array, size_t place, int run) {
    if (array == modes_.arrays) return consider(tile);
    if (place == orders_[array].size()) return lengthen(tile, array + 1, 0, 1);
    const int mode = orders_[array][place], others = tile.elements / tile.extents[mode];
    for (int length : lengths_[mode]) {
      if (length < tile.extents[mode]) continue;
      if (int64_t{others} * length > most_elements_) break;
      Tile longer = tile;
      longer.extents[mode] = length, longer.elements = others * length;
      if (length == modes_.of[mode].extent) {
        lengthen(longer, array, place + 1, run * length);
      } else if (run * length >= shortest_run_ || lengths_[mode].size() == 1) {
        lengthen(longer, array + 1, 0, 1);
      }
    }
  }

  void consider(Tile tile) {
    double tiles = 1;
    for (int mode = 0; mode < modes_.rank; ++mode)
      tiles *= ceil_div(modes_.of[mode].extent, tile.extents[mode]);
    for (int array = 0; array < modes_.arrays; ++array)
      tile.runs[array] = runs_of(modes_, orders_[array], tile, array);
    const double cost = tiles * cost_(tile);
    if (cost < best_cost_) best_cost_ = cost, best_ = tile;
  }

  const Modes& modes_;
  int most_elements_, shortest_run_;
  const std::function<double(const Tile&)>& cost_;
  std::vector<int> orders_[kTiledArrays], lengths_[kMaxModes];
  double best_cost_ = INFINITY;
  Tile best_;
};

}  // namespace

Runs runs_of(const Modes& modes, const std::vector<int>& order, const Tile& tile, int array,
             int64_t enough) {
  Runs runs{0, modes.element_bytes[array], 1, 0};
  int64_t offsets = 64;
  bool is_in_run = true;
  for (int mode : order) {
    const int64_t length = tile.extents[mode], extent = modes.of[mode].extent;
    const int64_t stride = modes.of[mode].strides[array];
    if (is_in_run) {
      ++runs.modes, runs.bytes *= length, is_in_run = length == extent && runs.bytes < enough;
      if (!is_in_run) offsets |= length * stride | extent * stride;
    } else {
      runs.count *= length, offsets |= stride;
    }
  }
  runs.alignment = offsets & -offsets;
  return runs;
}

Tile choose_tile(const Modes& modes, int most_elements,
                 const std::function<double(const Tile&)>& cost) {
  return Search(modes, most_elements, cost).run();
}

// The modes that continue some array's runs go fastest, so that tiles which share a line of cache
// run at about the same time.
Grid Grid::of(const Modes& modes, const Tile& tile) {
  const auto gap = [&](int mode) {
    int64_t least = INT64_MAX;
    for (int array = 0; array < modes.arrays; ++array) {
      const int64_t step = modes.of[mode].strides[array] * tile.extents[mode];
      if (step) least = min(least, array == kResult ? step / 2 : step);
    }
    return least;
  };
  std::vector<int> order = modes.order(kResult);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return gap(a) < gap(b); });

  Grid grid{0, 1};
  for (int number : order) {
    const Mode& mode = modes.of[number];
    const int64_t step = tile.extents[number], tiles = ceil_div(mode.extent, step);
    if (tiles == 1) continue;
    require(grid.rank < kMaxRank && tiles * grid.tiles < INT32_MAX, "too many tiles");
    Axis& axis = grid.axes[grid.rank++];
    axis = {Divisor::of(tiles), static_cast<uint32_t>(step), mode.extent - step};
    std::copy_n(mode.strides, kArrays, axis.strides);
    grid.tiles *= tiles;
  }
  return grid;
}

}  // namespace jax_ops::elementwise
