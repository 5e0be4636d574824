// The k best elements of each row, as a GPU's epilogue gathers them.
//
// Each row has a bound that k of its elements have reached, and one comparison with it rejects most
// tiles. What passes is appended to the thread's own list in the workspace, which costs a store
// and no wait. Now and then the four threads of a row raise the bound, and drop what is below it.
#pragma once

#include "core/ranked.h"
#include "core/reducers.h"
#include "gpu/device/matrix.h"
#include "gpu/device/scalar_math.h"

namespace jax_ops::gpu {

template <class Acc, class Layout, int kRows, int kColumns>
class BestLists {
  using Math = ScalarMath<Acc>;
  using Entry = Ranked<Acc>;
  using Key = typename Entry::Key;

 public:
  // The block's rows from number `rows` on do not exist.
  JAX_OPS_DEVICE BestLists(const BestSpace& best, int64_t rows) {
    unrolled<kRows>([&](int r) {
      const bool exists = Layout::template row<kRows>(r) < rows;
      rows_[r] = {exists ? Entry::unfilled() : Entry{Math::kInfinity * 0, -1},
                  list_of(best, r).first};
    });
  }

  // What is left out must be -inf. The tile gives the number of each `column(c)`. An element counts
  // if `each_column(use)` calls `use(c, true)` for it, and `counts(r, c)` agrees.
  template <class Tile>
  JAX_OPS_DEVICE void add(const BestSpace& best, const Tile& tile,
                          const Acc (&values)[kRows][kColumns]) {
    if (tiles_ == 0 && best.k <= 4 * kGroups)
      unrolled<kRows>([&](int r) { guess_bound(best.k, values[r], rows_[r].bound); });
    const uint32_t room =
        vendor::block_index() * best.block_entries + (best.crowded() + 1) * best.pitch;
    bool is_crowded = false;
    unrolled<kRows>([&](int r) {
      offer(best, tile, r, values[r]);
      is_crowded |= rows_[r].end >= room && rows_[r].bound.index >= 0;
    });
    // At set times besides, so that the warps of a block seldom wait for each other.
    ++tiles_;
    const bool is_due = tiles_ > 2 && (tiles_ & (tiles_ - 1)) == 0;
    if (!vendor::any_lane(is_crowded) && !is_due) return;
    each_row([&](int r, Row& row) { shrink(best, list_of(best, r), row); });
  }

  // `results_of(row)` gives the `BestRow` of one of the block's rows.
  template <class ResultsOf>
  JAX_OPS_DEVICE void finish(const BestSpace& best, int64_t rows, ResultsOf results_of) {
    each_row([&](int r, Row& row) {
      const List list = list_of(best, r);
      shrink(best, list, row);
      const int number = Layout::template row<kRows>(r);
      const bool writes = Layout::first_column() == 0 && number < rows;
      const BestRow<Acc> results = results_of(number);

      // Each thread's best is on top of its heap, and the best of the four comes next.
      Heap<List, true> heap{list, list.count(row)};
      heap.build();
      JAX_OPS_ROLLED
      for (int place = 0; place < best.k; ++place) {
        Entry own = Entry::unfilled();
        if (heap.size) own = list.get(0);
        const Entry next = merge_row<Layout>(own);
        if (writes) results.set(place, next);
        if (heap.size && own.index == next.index) heap.pop();
      }
    });
  }

 private:
  struct Row {
    Entry bound;   // A row past the last has one that nothing reaches.
    uint32_t end;  // Of the list, in the workspace.
  };

  // The lists of a block's threads are interleaved, so that a pass over them is coalesced.
  struct List {
    Entry* entries;
    uint32_t first, pitch;

    JAX_OPS_DEVICE int count(const Row& row) const { return (row.end - first) / pitch; }
    JAX_OPS_DEVICE Entry get(uint32_t i) const { return entries[first + i * pitch]; }
    JAX_OPS_DEVICE void set(uint32_t i, Entry entry) const { entries[first + i * pitch] = entry; }
  };

  JAX_OPS_DEVICE static List list_of(const BestSpace& best, int r) {
    constexpr unsigned kNear = Layout::kRowLanes[0];
    const unsigned own = 4 * Layout::template row<kRows>(r) + vendor::thread_index() / kNear % 4;
    return {static_cast<Entry*>(best.lists), vendor::block_index() * best.block_entries + own,
            best.pitch};
  }

  // The loop is rolled, so the rows take turns in the first place.
  template <class Use>
  JAX_OPS_DEVICE void each_row(Use use) {
    JAX_OPS_ROLLED
    for (int r = 0; r < kRows; ++r) {
      use(r, rows_[0]);
      const auto [bound, end] = rows_[0];  // By fields, since a copy of padding goes by the stack.
      unrolled<kRows - 1>(
          [&](int i) { rows_[i].bound = rows_[i + 1].bound, rows_[i].end = rows_[i + 1].end; });
      rows_[kRows - 1].bound = bound, rows_[kRows - 1].end = end;
    }
  }

  static constexpr int kGroup = min(kColumns / 4, 8), kGroups = kColumns / kGroup;
  using Tops = Fragment<Acc, kGroups>;

  JAX_OPS_DEVICE static Tops tops_of(const Acc (&values)[kColumns]) {
    return Tops::generate([&](int g) {
      Acc top = values[g * kGroup];
      unrolled<kGroup - 1>([&](int i) { top = Math::max_or_nan(top, values[g * kGroup + i + 1]); });
      return top;
    });
  }

  // A value that each thread's groups reach k / 4 times keeps most of the first tile off the lists.
  JAX_OPS_DEVICE static void guess_bound(int k, const Acc (&values)[kColumns], Entry& bound) {
    const Tops tops = tops_of(values);
    Acc own = -Math::kInfinity;
    unrolled<kGroups>([&](int g) {
      int reaching = 0;
      unrolled<kGroups>([&](int other) { reaching += tops[other] >= tops[g]; });
      if (4 * reaching >= k) own = max(own, tops[g]);
    });
    const Acc least = -merge_row<Layout>(Entry{-own, 0}).value;
    if (bound.index >= 0) bound.value = least;
  }

  template <class Tile>
  JAX_OPS_DEVICE void offer(const BestSpace& best, const Tile& tile, int r,
                            const Acc (&values)[kColumns]) {
    const Tops tops = tops_of(values);
    Acc top = tops[0];
    unrolled<kGroups - 1>([&](int g) { top = Math::max_or_nan(top, tops[g + 1]); });
    const Entry bound = rows_[r].bound;
    if (top < bound.value) return;
    const bool only_ties = top <= bound.value || bound.value != bound.value;
    if (only_ties && tile.column(0) > bound.index) return;

    // Adding 0 makes a copy. A store of the sum itself would tie it to a pair of registers.
    const auto append = [&](Acc value, int c) {
      static_cast<Entry*>(best.lists)[rows_[r].end] = {value + 0, tile.column(c)};
      rows_[r].end += best.pitch;
    };
    const Acc threshold = max(bound.value, -Math::kLargest);
    unrolled<kGroups>([&](int g) {
      if (tops[g] < threshold) return;
      unrolled<kGroup>([&](int i) {
        const int c = g * kGroup + i;
        if (!(values[c] < threshold)) append(values[c], c);
      });
    });

    // An element that is -inf still ranks above a place that stays unfilled.
    if (bound.value != -Math::kInfinity) return;
    using Bits = Conditional<(kColumns > 32), uint64_t, uint32_t>;
    Bits lowest = 0;
    tile.each_column(
        [&](int c, bool counts) { lowest |= Bits{counts && values[c] < threshold} << c; });
    JAX_OPS_ROLLED
    for (int c = 0; lowest; ++c, lowest >>= 1) {
      if (lowest & 1 && tile.counts(r, c)) append(-Math::kInfinity, c);
    }
  }

  struct LargestKey {
    Key key;
    JAX_OPS_DEVICE void merge(const LargestKey& other) {
      if (other.key > key) key = other.key;
    }
  };

  // Loads several entries before it uses any, since each load takes long.
  template <class Use>
  JAX_OPS_DEVICE static void each_entry(const List& list, int count, Use use) {
    constexpr int kAtOnce = 64 / sizeof(Entry);
    JAX_OPS_ROLLED
    for (int first = 0; first < count; first += kAtOnce) {
      Entry entries[kAtOnce];
      unrolled<kAtOnce>([&](int i) { entries[i] = list.get(min(first + i, count - 1)); });
      unrolled<kAtOnce>([&](int i) {
        if (first + i < count) use(entries[i]);
      });
    }
  }

  // Bisects for a bound that at least k entries reach, and at most `best.kept()`.
  JAX_OPS_DEVICE static void shrink(const BestSpace& best, const List& list, Row& row) {
    const int count = list.count(row);
    const bool is_long = merge_row<Layout>(Sums<int, 1>{{count}}).of[0] > best.kept();
    Key low = row.bound.key(), high = 0, pivot = ~Key{0};  // The first pass finds the greatest.
    JAX_OPS_ROLLED
    for (bool searches = is_long; vendor::any_lane(searches);) {
      // How many keys reach the pivot, and its neighbours on either side, the upper one inverted.
      Sums<int, 1> reaching{};
      LargestKey above{}, below{};
      each_entry(list, searches ? count : 0, [&](const Entry& entry) {
        const Key key = entry.key();
        const bool reaches = key >= pivot;
        reaching.of[0] += reaches, above.merge({reaches ? ~key : 0}),
            below.merge({reaches ? 0 : +key});
      });
      const int reach = merge_row<Layout>(reaching).of[0];
      const bool is_enough = reach >= best.k;
      const Key neighbour = merge_row<Layout>(LargestKey{is_enough ? +above.key : +below.key}).key;
      if (!searches) continue;
      if (is_enough) low = ~neighbour;
      if (!is_enough) high = neighbour;
      searches = !is_enough || reach > best.kept();
      if (high <= low) searches = false;
      pivot = high - (high - low) / 2;
    }
    if (!is_long) return;
    int kept = 0;
    each_entry(list, count, [&](const Entry& entry) {
      if (entry.key() >= low) list.set(kept++, entry);
    });
    row = {Entry::of(low), list.first + kept * list.pitch};
  }

  Row rows_[kRows];
  int tiles_ = 0;
};

}  // namespace jax_ops::gpu
