// A strip is what stays in cache between a kernel's passes: part of a wide row, one row, or several
// narrow ones. Kernels work on its vectors, and leave dtypes and the ragged end to this file.
#pragma once

#include "core/reducers.h"
#include "core/rows.h"
#include "cpu/simd.h"

namespace jax_ops::cpu::JAX_OPS_ISA {

constexpr int kStripVectors = (32 << 10) / kVectorBytes;
constexpr int kMaxStripRows = 32;

template <class Acc>
using StripBuffer = Vector<Acc>[kStripVectors];

template <class T>
using PerRow = T[kMaxStripRows];

// One vector of a strip.
struct Cell {
  int row;
  int across;  // Its place in the row, and so in a parameter's buffer.
  int index;   // Its place in the strip's buffer.
};

// An array's rows in one group. Those of an array that the call lacks are null.
struct GroupRows {
  char* first;
  int64_t stride;
  DType dtype;

  JAX_OPS_INLINE GroupRows(const RowView& view, const RowSpace& space, uint32_t group)
      : first(view ? view.at(space, group, 0) : nullptr),
        stride(view.row_stride),
        dtype(view.dtype) {}

  JAX_OPS_INLINE explicit operator bool() const { return first != nullptr; }

  template <class T>
  JAX_OPS_INLINE T load(int64_t row) const {
    return first ? *reinterpret_cast<const T*>(first + row * stride) : T{};
  }

  template <class T>
  JAX_OPS_INLINE void store(int64_t row, T value) const {
    if (first) *reinterpret_cast<T*>(first + row * stride) = value;
  }
};

template <class Acc>
class Strip {
 public:
  using V = Vector<Acc>;
  static constexpr int kColumns = kStripVectors * kLanes<Acc>;

  // Narrow rows go several at a time, so that their reductions overlap.
  JAX_OPS_INLINE static int rows_for(int64_t width) {
    return clamp<int64_t>(kStripVectors / 8 / ceil_div(width, kLanes<Acc>), 1, kMaxStripRows);
  }

  JAX_OPS_INLINE Strip(int64_t row, int rows, int64_t column, int64_t width)
      : row_(row),
        column_(column),
        rows_(rows),
        columns_(min<int64_t>(width - column, kColumns)),
        whole_(columns_ / kLanes<Acc>),
        rest_(columns_ % kLanes<Acc>) {}

  JAX_OPS_INLINE int columns() const { return columns_; }
  JAX_OPS_INLINE int64_t row_of(Cell cell) const { return row_ + cell.row; }
  JAX_OPS_INLINE int64_t column_of(Cell cell) const { return column_ + cell.across * kLanes<Acc>; }
  JAX_OPS_INLINE Strip one_row() const { return {0, 1, column_, column_ + columns_}; }

  template <class Use>
  JAX_OPS_INLINE void for_each(Use use) const {
    each_cell([&](Cell cell, int) { use(cell); });
  }

  // Calls `use(cell, vector)`. Lanes past the row's end are 0.
  template <class Use>
  JAX_OPS_INLINE void read(const GroupRows& array, Use use) const {
    each_stored(array, [&](auto blank, Cell cell, const char* at, int count) {
      use(cell, decltype(blank)::load(at, count).widen());
    });
  }

  // The same, for an array of a type that is known.
  template <class T, class Use>
  JAX_OPS_INLINE void read_as(const GroupRows& array, Use use) const {
    using S = Stored<T, Acc>;
    each_cell(
        [&](Cell cell, int count) { use(cell, S::load(address<S>(array, cell), count).widen()); });
  }

  // Calls `use(cell, address, count)` for an array of bytes.
  template <class Use>
  JAX_OPS_INLINE void each_byte_vector(const GroupRows& array, Use use) const {
    each_cell([&](Cell cell, int count) {
      use(cell, address<Stored<uint8_t, Acc>>(array, cell), count);
    });
  }

  // Calls `use(row, largest)` with the largest number that `term(cell)` gives in each row.
  template <class Term, class Use>
  JAX_OPS_INLINE void largest(Term term, Use use) const {
    constexpr Acc kLowest = -__builtin_huge_valf();
    const int whole = whole_, vectors = whole + (rest_ > 0);
    for (int row = 0; row < rows_; ++row) {
      V even = kLowest - V{}, odd = even;
      const auto at = [&](int i) -> V { return term(Cell{row, i, row * vectors + i}); };
      for (int i = 0; i < whole; i += 2) {
        const V a = at(i), b = at(min(i + 1, whole - 1));
        even = a > even ? a : even, odd = b > odd ? b : odd;
      }
      even = odd > even ? odd : even;
      const V last = rest_ > 0 ? at(whole) : even;
      Acc top = kLowest;
      for (int lane = 0; lane < kLanes<Acc>; ++lane)
        top = max<Acc>(max<Acc>(top, even[lane]), lane < rest_ ? last[lane] : top);
      use(row, top);
    }
  }

  // Stores `make(cell)`, if the call has the array.
  template <class Make>
  JAX_OPS_INLINE void write(const GroupRows& array, Make make) const {
    if (!array) return;
    each_stored(array, [&](auto blank, Cell cell, char* at, int count) {
      decltype(blank)::round(make(cell)).store(at, count);
    });
  }

  // Rounds the buffer to the array's dtype, and stores it too if the call has the array.
  JAX_OPS_INLINE void round(V* buffer, const GroupRows& array) const {
    each_stored(array, [&](auto blank, Cell cell, char* at, int count) {
      const auto rounded = decltype(blank)::round(buffer[cell.index]);
      if (array) rounded.store(at, count);
      buffer[cell.index] = rounded.widen();
    });
  }

  // `read`, `read` and `round` in one loop, for a + b where all three arrays have one dtype.
  JAX_OPS_INLINE void add_and_round(const GroupRows& a, const GroupRows& b, V* buffer,
                                    const GroupRows& sum) const {
    each_stored(a, [&, b, sum](auto blank, Cell cell, const char* at, int count) {
      using S = decltype(blank);
      const auto rounded =
          S::round(S::load(at, count).widen() + S::load(address<S>(b, cell), count).widen());
      if (sum) rounded.store(address<S>(sum, cell), count);
      buffer[cell.index] = rounded.widen();
    });
  }

  // Adds `term(cell)`, over all the rows, to one row of accumulators unless that is null.
  template <class Term>
  JAX_OPS_INLINE void accumulate(Acc* sums, Term term) const {
    if (!sums) return;
    const int rows = rows_, vectors = whole_ + (rest_ > 0);
    one_row().each_cell([&](Cell top, int count) {
      char* at = reinterpret_cast<char*>(sums + column_) + top.across * sizeof(V);
      V sum = term(top);
      for (int row = 1; row < rows; ++row)
        sum += term(Cell{row, top.across, row * vectors + top.across});
      store_bytes(at, load_bytes<V>(at, count * sizeof(Acc)) + sum, count * sizeof(Acc));
    });
  }

  // Calls `use(row, sums)` with each row's sums of the kCount vectors that `terms(cell)` gives.
  template <int kCount, class Terms, class Use>
  JAX_OPS_INLINE void sum(Terms terms, Use use) const {
    V lane{};
    for (int index = 0; index < kLanes<Acc>; ++index) lane[index] = index;
    const int whole = whole_, vectors = whole + (rest_ > 0);
    for (int row = 0; row < rows_; ++row) {
      const auto at = [&](int i) -> Sums<V, kCount> {
        return terms(Cell{row, i, row * vectors + i});
      };
      Sums<V, kCount> total{};
      int i = 0;
      if (whole >= 8) {  // Four chains, so that the additions do not all wait for each other.
        Sums<V, kCount> a{}, b{}, c{};
        for (; i + 4 <= whole; i += 4)
          total.merge(at(i)), a.merge(at(i + 1)), b.merge(at(i + 2)), c.merge(at(i + 3));
        total.merge(a), b.merge(c), total.merge(b);
      }
      for (; i < whole; ++i) total.merge(at(i));
      if (rest_ > 0) {
        const Sums<V, kCount> last = at(i);
        for (int k = 0; k < kCount; ++k) total.of[k] += lane < Acc(rest_) ? last.of[k] : V{};
      }
      Sums<Acc, kCount> sums;
      for (int k = 0; k < kCount; ++k) sums.of[k] = sum_lanes<Acc, kLanes<Acc>>(total.of[k]);
      use(row, sums);
    }
  }

  // Fills the buffer with `base`, plus the strip's columns of a parameter if there is one.
  JAX_OPS_INLINE void load_parameter(const GroupRows& parameter, Acc base, V* buffer) const {
    if (!parameter) return one_row().for_each([&](Cell cell) { buffer[cell.index] = V{} + base; });
    one_row().read(parameter, [&](Cell cell, V value) { buffer[cell.index] = value + base; });
  }

 private:
  template <class Use>
  JAX_OPS_INLINE void each_cell(Use use) const {
    const int whole = whole_, rest = rest_;
    for (int row = 0, rows = rows_, index = 0; row < rows; ++row) {
      for (int i = 0; i < whole; ++i) use(Cell{row, i, index++}, kLanes<Acc>);
      if (rest > 0) use(Cell{row, whole, index++}, rest);
    }
  }

  template <class S>
  JAX_OPS_INLINE char* address(const GroupRows& array, Cell cell) const {
    const int64_t across = column_ * (sizeof(S) / kLanes<Acc>)+cell.across * sizeof(S);
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(array.first) +
                                   (row_ + cell.row) * array.stride + across);
  }

  template <class Use>
  JAX_OPS_INLINE void each_stored(const GroupRows array, Use use) const {
    visit_float<sizeof(Acc)>(array.dtype, [&](auto element) {
      using S = Stored<decltype(element), Acc>;
      each_cell([&](Cell cell, int count) { use(S{}, cell, address<S>(array, cell), count); });
    });
  }

  int64_t row_, column_;
  int rows_, columns_, whole_, rest_;
};

}  // namespace jax_ops::cpu::JAX_OPS_ISA
