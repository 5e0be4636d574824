// The epilogue for any steps, masks and reductions. The tile stays in registers, and a rolled loop
// takes it through the steps, so that each kind of step is compiled once.
#pragma once

#include "gpu/device/scalar_math.h"
#include "ops/matmul/best_lists.h"

namespace jax_ops::matmul {

// Calls `change` on each kPart columns in turn. Registers cannot be indexed, so the loop works on
// the first columns and moves the rest along.
template <int kPart, class Acc, int kRows, int kColumns, class Change>
JAX_OPS_DEVICE void by_rotation(Acc (&values)[kRows][kColumns], Change change) {
  JAX_OPS_ROLLED
  for (int turn = 0; turn < kColumns / kPart; ++turn) {
    Acc part[kRows][kPart];
    gpu::unrolled<kRows>(
        [&](int r) { gpu::unrolled<kPart>([&](int c) { part[r][c] = values[r][c]; }); });
    change(part);
    gpu::unrolled<kRows>([&](int r) {
      gpu::unrolled<kColumns - kPart>([&](int c) { values[r][c] = values[r][c + kPart]; });
      gpu::unrolled<kPart>([&](int c) { values[r][kColumns - kPart + c] = part[r][c]; });
    });
  }
}

// A main loop that has a faster way to store a tile gives a `FastStore` that returns true.
struct NoFastStore {
  template <class Values>
  JAX_OPS_DEVICE bool operator()(const Values&, const Item&, int) const {
    return false;
  }
};

template <class Acc, class Layout, int kColumns, class FastStore = NoFastStore>
class GeneralEpilogue {
  static constexpr int kRows = 2;
  static constexpr bool kFindsBest = kColumns <= 32;  // A wider tile leaves no registers for it.
  using Math = gpu::ScalarMath<Acc>;
  using Values = Acc[kRows][kColumns];
  using Tile = Share<Layout, kRows, kColumns>;

 public:
  JAX_OPS_DEVICE GeneralEpilogue(const Product& product, const Item& item,
                                 FastStore fast_store = {})
      : product_(product), item_(item), fast_store_(fast_store), lists_(product, item) {}

  JAX_OPS_DEVICE void add(Values& values, int first_column) {
    const Tile tile(product(), item_.group, item_.first_row, first_column);
    JAX_OPS_ROLLED
    for (uint32_t left = product().steps_of(false); left; left &= left - 1)
      apply(lowest_bit(left), values, tile);

    LeftOut left_out[kRows];
    gpu::unrolled<kRows>([&](int r) {
      left_out[r] = find_left_out(tile, r);
      reducers_[r].add(
          product().wanted, values[r], kColumns - left_out[r].count,
          [&](int c) { return tile.column(c); },
          [&](Acc identity) { left_out[r].replace(values[r], identity); });
      if (kFindsBest && product().best.k) left_out[r].replace(values[r], -Math::kInfinity);
    });
    if constexpr (kFindsBest) {
      if (product().best.k) lists_.add(product(), tile, values);
    }
    if (!product().product) return;

    JAX_OPS_ROLLED
    for (uint32_t left = product().steps_of(true); left; left &= left - 1)
      normalize(lowest_bit(left), values, tile);
    if (product().has(kExponential))
      gpu::unrolled<kRows>([&](int r) { left_out[r].replace(values[r], 0); });
    if (fast_store_(values, item_, first_column)) return;
    visit_float<sizeof(Acc)>(product().product.dtype, [&](auto element) {
      tile.template store<decltype(element)>(values, product().product);
    });
  }

  JAX_OPS_DEVICE void finish() {
    if constexpr (kFindsBest) {
      if (product().best.k) lists_.finish(product(), item_);
    }
    if (!product().wanted) return;
    gpu::unrolled<kRows>([&](int r) {
      const int row = item_.first_row + Layout::template row<kRows>(r);
      RowReducer<Math>& merged = reducers_[r];
      constexpr int kNear = Layout::kRowLanes[0], kFar = Layout::kRowLanes[1];
      JAX_OPS_ROLLED
      for (int distance = kNear; distance <= kFar; distance *= 2)
        merged.merge_with(product().wanted,
                          [&](auto own) { return gpu::from_lane(own, distance); });
      if (Layout::first_column() != 0 || row >= product().space.rows) return;
      merged.finish([&](Field field, auto value) {
        product().store(field, item_.group, item_.split, row, value);
      });
    });
  }

 private:
  JAX_OPS_DEVICE const Product& product() const { return gpu::vendor::first_argument(product_); }

  JAX_OPS_DEVICE static int lowest_bit(uint32_t word) {
    return gpu::vendor::bit_width(word & -word) - 1;
  }

  struct LeftOut {
    uint32_t bits[(kColumns + 31) / 32];
    int count;

    JAX_OPS_DEVICE void replace(Acc (&row)[kColumns], Acc value) {
      if (count == 0) return;
      for (uint32_t& word : bits)
        gpu::vendor::obscure(word);  // Or every test is kept for the next call.
      gpu::unrolled<kColumns>([&](int c) { row[c] = bits[c / 32] >> c % 32 & 1 ? value : row[c]; });
    }
  };

  JAX_OPS_DEVICE LeftOut find_left_out(const Tile& tile, int r) const {
    LeftOut found{};
    const auto find = [&](auto is_out) {
      gpu::unrolled<kColumns>(
          [&](int c) { found.bits[c / 32] |= uint32_t{is_out(tile.offset(c))} << c % 32; });
    };
    const int end = tile.end(), one = tile.left_out(r);
    if (tile.has_edges(end, one)) find([&](int offset) { return offset >= end || offset == one; });
    if (product().where_bits) {
      tile.read_bits(
          [&](int c, bool counts) { found.bits[c / 32] |= uint32_t{!counts} << c % 32; });
    } else if (product().where) {
      const char* mask = tile.start(product().where, r);
      const int64_t stride = gpu::vendor::per_thread(product().where.column_stride);
      find([&](int offset) { return (offset < end ? mask[offset * stride] : 0) == 0; });
    }
    for (uint32_t word : found.bits) found.count += gpu::vendor::count_ones(word);
    return found;
  }

  template <int kCount, class Function>
  JAX_OPS_DEVICE static void map(Acc (&values)[kRows][kCount], Function function) {
    gpu::unrolled<kRows>([&](int r) {
      gpu::unrolled<kCount>([&](int c) { values[r][c] = function(values[r][c]); });
    });
  }

  JAX_OPS_DEVICE void apply(int step, Values& values, const Tile& tile) const {
    if (step == kActivation) return activate(values);
    const MatrixView& view = product().terms[step];
    if (multiplies(step)) return broadcast(view, values, tile, [](Acc& x, Acc term) { x *= term; });
    if (view.row_stride == 0 || view.column_stride == 0) {
      return broadcast(view, values, tile, [](Acc& x, Acc term) { x += term; });
    }
    visit_float<sizeof(Acc)>(
        view.dtype, [&](auto element) { tile.template add_to<decltype(element)>(values, view); });
  }

  JAX_OPS_DEVICE void normalize(int step, Values& values, const Tile& tile) const {
    const MatrixView& view = product().terms[step];
    if (step == kExponential) return exponentiate(values, tile);
    if (multiplies(step)) return broadcast(view, values, tile, [](Acc& x, Acc term) { x *= term; });
    broadcast(view, values, tile, [](Acc& x, Acc term) { x += term; });
  }

  JAX_OPS_DEVICE void exponentiate(Values& values, const Tile& tile) const {
    const auto with = [&](auto times_slope) {
      gpu::unrolled<kRows>([&](int r) {
        const Acc shift = tile.template of_row<Acc>(product().terms[kExponential], r);
        gpu::unrolled<kColumns>([&](int c) {
          values[r][c] = times_slope(Math::exp(values[r][c] + shift), values[r][c]);
        });
      });
    };
    if (!product().has(kGain)) return with([](Acc exponential, Acc) { return exponential; });
    const Acc inverse = Math::divide(1, tile.template of_row<Acc>(product().terms[kGain], 0));
    with([&](Acc exponential, Acc x) { return exponential * (1 - x * inverse * (x * inverse)); });
  }

  // For an array of one column, or else of one row.
  template <class Combine>
  JAX_OPS_DEVICE static void broadcast(const MatrixView& view, Values& values, const Tile& tile,
                                       Combine combine) {
    if (view.column_stride == 0) {
      gpu::unrolled<kRows>([&](int r) {
        const Acc term = tile.template of_row<Acc>(view, r);
        gpu::unrolled<kColumns>([&](int c) { combine(values[r][c], term); });
      });
    } else {
      tile.template read_row<Acc>(view, [&](int c, Acc term) {
        gpu::unrolled<kRows>([&](int r) { combine(values[r][c], term); });
      });
    }
  }

  // Only the usual functions are unrolled over the whole tile, and float64's are too large for it.
  JAX_OPS_DEVICE void activate(Values& values) const {
    const Unary chosen = product().activation;
    if (chosen == Unary::kRelu) return map(values, Relu<Math>{});
    if constexpr (sizeof(Acc) == 4) {
      if (chosen == Unary::kGelu) return map(values, Gelu<Math>{});
      if (chosen == Unary::kTanh) return map(values, Tanh<Math>{});
    }
    by_rotation<min(kColumns, 16)>(values, [&](auto& part) {
      visit_unary<Math>(product().activation, [&](auto function) {
        by_rotation<sizeof(Acc) == 8 ? 1 : 2>(part, [&](auto& few) { map(few, function); });
      });
    });
  }

  const Product& product_;
  const Item& item_;
  FastStore fast_store_;
  BestLists<Acc, Layout, kRows, kColumns> lists_;
  RowReducer<Math> reducers_[kRows] = {RowReducer<Math>::identity(), RowReducer<Math>::identity()};
};

}  // namespace jax_ops::matmul
