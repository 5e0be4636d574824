// The one kernel over pairs: a main loop, a formula, and some sinks.
//
// jax_ops/_src/pairs/printer.py writes the formula. It has a `Row` and a `Column`, for what depends
// on one side, and `pair`, which makes a pair's `Weights` from those and its dot products.
//
// A loop says which pairs of a tile each thread has: `kRows` rows, and `kColumns` columns of each,
// where `Layout` puts them. Four threads share a row. The loop stages the `Column`s in shared
// memory, and multiplies.
//
// A sink is given each pair by `add`, then `end_tile`, and at last `finish`. If it has a second
// product, the kernel reaches that by `each_product`, and says when it runs.
#pragma once

#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/device/scalar_math.h"
#include "ops/pairs/device/operations.h"
#include "ops/pairs/device/products.h"

namespace jax_ops::pairs {

template <class To>
struct ConvertNumber {
  template <class From>
  JAX_OPS_DEVICE static To of(From from) {
    return static_cast<To>(from);
  }
};

template <class Acc, class Integer>
using NumberMath =
    Arithmetic<ScalarMath<Acc>, Integer, Conditional<sizeof(Integer) == 8, uint64_t, uint32_t>,
               ConvertNumber, 8 * sizeof(Integer)>;

// A column's fields in shared memory. The larger ones take an odd number of 16-byte packs, so that
// the four threads of a row read from different banks.
template <class Fields, bool kNeedsPack = (sizeof(Fields) + 15) / 16 % 2 == 0>
struct alignas(sizeof(Fields) <= 4   ? 4
               : sizeof(Fields) <= 8 ? 8
                                     : 16) Padded : Fields {};
template <class Fields>
struct alignas(16) Padded<Fields, true> : Fields {
  uint32_t padding[4];
};

// How much of a tile's work has a second copy, for the tiles that have no edge. With no branch
// between the formula and the sinks, the compiler can interleave them.
enum class Copy { kNone, kFormula, kWithSinks };

// The columns that a thread has of one tile.
template <class Formula, class Loop>
struct Tile {
  using Column = typename Formula::Column;
  const Column* staged;
  int first;

  JAX_OPS_DEVICE Tile(const Column* all, int first_of_all)
      : staged(all + Loop::Layout::first_column()),
        first(first_of_all + Loop::Layout::first_column()) {}

  JAX_OPS_DEVICE int column(int c) const { return first + Loop::Layout::offset(c); }

  // Calls `use(r, c, column)`. Columns come in pairs of neighbours, which small ones load together.
  template <class Use>
  JAX_OPS_DEVICE void each_pair(Use use) const {
    struct alignas(min<int>(2 * alignof(Column), 16)) Neighbours {
      Column of[2];
    };
    unrolled<Loop::kColumns / 2>([&](int two) {
      vendor::keep_order();
      const auto loaded =
          *reinterpret_cast<const Neighbours*>(staged + Loop::Layout::offset(2 * two));
      unrolled<2>(
          [&](int i) { unrolled<Loop::kRows>([&](int r) { use(r, 2 * two + i, loaded.of[i]); }); });
    });
  }
};

template <class Formula, class Loop, class... Sinks>
class Kernel : Sinks... {
 public:
  using Work = typename Loop::Work;

  JAX_OPS_DEVICE static void run(const typename Formula::Arguments& arguments) {
    Loop::run(arguments, [](Loop& loop, Work work) {
      Kernel kernel(work);
      do {
        kernel.reduce(loop);
      } while (work.advance());
      (static_cast<Sinks&>(kernel).finish(work), ...);
    });
  }

 private:
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;
  using Dots = typename Formula::Dots;
  using Matrices = typename Formula::Matrices;
  using OwnTile = Tile<Formula, Loop>;
  using Column = typename Formula::Column;
  struct Products {
    float of[max(Dots::kCount + Matrices::kCount, 1)][kRows][kColumns];
  };

  JAX_OPS_DEVICE explicit Kernel(const Work& work) : Sinks(work)..., work_(work) {}

  JAX_OPS_DEVICE void reduce(Loop& loop) {
    unrolled<kRows>([&](int r) { rows_[r] = Formula::row(work_, row(r)); });
    auto tiles = work_.tiles();
    loop.begin(work_);
    if (tiles.is_empty()) return loop.release_rows();
    if constexpr (Loop::kOverlaps) {
      reduce_overlapping(loop, tiles);
    } else {
      do {
        const TilePlace place = tiles.take();
        Products products = dots<0>(loop, place, [] {});
        if (tiles.is_empty()) loop.release_rows();
        weigh(loop, place, products, [&] {
          each_product([](auto& product) { product.pack(); });
          start_second_products(loop);
          await_second_products(loop);
        });
      } while (!tiles.is_empty());
    }
  }

  // Each tile's second products run while the next tile's formula is worked out.
  JAX_OPS_DEVICE void reduce_overlapping(Loop& loop, typename Work::Tiles tiles) {
    TilePlace place = tiles.take();
    Products products = dots<0>(loop, place, [] {});
    for (bool has_started = false;; has_started = true) {
      if (tiles.is_empty()) loop.release_rows();
      weigh(loop, place, products, [] {});
      await_second_products(loop, has_started);
      each_product([](auto& product) { product.pack(); });
      if (tiles.is_empty()) break;
      place = tiles.take();
      products = dots<1>(loop, place, [&] { start_second_products(loop); });
    }
    start_second_products(loop);
    await_second_products(loop);
  }

  // A tile's first products. `meanwhile` starts kPending more groups, which go on after this.
  template <int kPending, class Meanwhile>
  JAX_OPS_DEVICE Products dots(Loop& loop, TilePlace place, Meanwhile meanwhile) const {
    Products products;
    loop.start_dots(products.of);
    meanwhile();
    Matrices::each([&](auto matrix) {
      const auto rows = Fragment<int, kRows>::generate([&](int r) { return row(r); });
      matrix.load(work_, rows, place.first_column, products.of[matrix.kNumber]);
    });
    loop.template await_dots<kPending>(products.of);
    return products;
  }

  // Gives a tile's weights to the sinks, and calls `then` with no branch before it.
  template <class Then>
  JAX_OPS_DEVICE void weigh(Loop& loop, TilePlace place, Products& products, Then then) {
    const int first = place.first_column;
    const Column* staged = loop.stage(work_, first);
    JAX_OPS_ROLLED
    for (int part = 0; part < Loop::kTileColumns; part += 4 * kColumns) {
      if (part > 0 && first + part >= work_.columns()) break;
      const OwnTile tile(staged + part, first + part);
      Dots::each([&](auto dot) { settle(dot, tile, products.of[dot.kNumber]); });
      const auto end_tile = [&]() __attribute__((always_inline)) {
        (static_cast<Sinks&>(*this).end_tile(work_, tile), ...);
        then();
      };
      const bool has_edge =
          first + part + 4 * kColumns > work_.columns() || (Work::kHasTileMap && place.is_masked);
      if (Formula::kCopy != Copy::kNone && !has_edge) {
        add<false>(tile, products);
        if (Formula::kCopy == Copy::kWithSinks) end_tile();
      } else {
        add<true>(tile, products);
        if (Formula::kCopy == Copy::kWithSinks) end_tile();
      }
      if (Formula::kCopy != Copy::kWithSinks) end_tile();
    }
    loop.release_columns();
  }

  template <class Use>
  JAX_OPS_DEVICE void each_product(Use use) {
    (static_cast<Sinks&>(*this).each_product(use), ...);
  }

  JAX_OPS_DEVICE void start_second_products(Loop& loop) {
    each_product([&](auto& product) { product.rescale(); });
    each_product([&](auto& product) { product.start(loop); });
    loop.commit_values();
  }

  JAX_OPS_DEVICE void await_second_products(Loop& loop, bool has_started = true) {
    loop.await_values(has_started);
    each_product([&](auto& product) { product.pin(); });
  }

  // Past the last row or column the last repeats, and its results are dropped.
  JAX_OPS_DEVICE int row(int r) const {
    return min(work_.first_row + Loop::Layout::template row<kRows>(r), work_.rows() - 1);
  }

  JAX_OPS_DEVICE int column(const OwnTile& tile, int c) const {
    return min(tile.column(c), work_.columns() - 1);
  }

  template <bool kHasEdge>
  JAX_OPS_DEVICE void add(const OwnTile& tile, const Products& products) {
    const int end = work_.columns() - tile.first;
    tile.each_pair([&](int r, int c, const Column& staged) {
      const auto dot = [&](int number) { return products.of[number][r][c]; };
      const int j = kHasEdge ? column(tile, c) : tile.column(c);
      const auto weights = Formula::pair(work_, rows_[r], staged, dot, row(r), j);
      const bool counts = kHasEdge ? weights.counts & (Loop::Layout::offset(c) < end)
                                   : Work::kHasTileMap || weights.counts;
      (static_cast<Sinks&>(*this).add(work_, r, c, weights, counts), ...);
    });
  }

  // Turns a distance's dot products into the distances. Those in doubt are found again four columns
  // at a time, so that even if all are, the loads are shared as in a matrix product.
  template <class Dot>
  JAX_OPS_DEVICE void settle(Dot, const OwnTile& tile, float (&values)[kRows][kColumns]) const {
    if constexpr (Dot::kIsDistance) {
      const Index<Dot::kNumber> which;
      const auto is_sure = [&](int r, int c, const Column& staged) {
        return Formula::is_sure(which, work_, rows_[r], staged, values[r][c]);
      };
      bool all_are_sure = true;
      tile.each_pair([&](int r, int c, const Column& staged) {
        values[r][c] = Formula::estimate(which, work_, rows_[r], staged, values[r][c]);
        all_are_sure &= is_sure(r, c, staged);
      });
      if (__builtin_expect(all_are_sure, 1)) return;
      uint32_t doubtful[kRows] = {}, of_any_row = 0;
      tile.each_pair([&](int r, int c, const Column& staged) {
        doubtful[r] |= uint32_t{!is_sure(r, c, staged)} << c;
      });
      unrolled<kRows>([&](int r) { of_any_row |= doubtful[r]; });
      JAX_OPS_ROLLED
      for (int first = 0; first < kColumns; first += 4) {
        if (!(of_any_row >> first & 15)) continue;
        float exact[kRows][4];
        Dot::exact(work_, Fragment<int, kRows>::generate([&](int r) { return row(r); }),
                   Fragment<int, 4>::generate([&](int i) { return column(tile, first + i); }),
                   exact);
        unrolled<kRows>([&](int r) {
          const uint32_t replaced = doubtful[r] & 15u << first;
          unrolled<kColumns>(
              [&](int c) { values[r][c] = replaced >> c & 1 ? exact[r][c % 4] : values[r][c]; });
        });
      }
    }
  }

  const Work& work_;
  typename Formula::Row rows_[kRows];
};

}  // namespace jax_ops::pairs
