// One thread's share of a tile of the product, and of the arrays that broadcast against it.
#pragma once

#include "gpu/device/matrix.h"
#include "ops/matmul/schedule.h"

namespace jax_ops::matmul {

template <class Layout, int kRows, int kColumns>
class Share {
 public:
  JAX_OPS_DEVICE Share(const Product& product, uint32_t group, int first_row, int first_column)
      : product_(product),
        group_(group),
        first_row_(first_row),
        own_(first_column + Layout::first_column()) {}

  JAX_OPS_DEVICE static constexpr int offset(int c) { return Layout::offset(c); }

  JAX_OPS_DEVICE int row(int r) const { return first_row_ + Layout::template row<kRows>(r); }
  JAX_OPS_DEVICE int column(int c) const { return own_ + offset(c); }

  // The offset at which the columns that count end.
  JAX_OPS_DEVICE int end() const { return product_.width() - own_; }

  // The offset of the element that row `r` leaves out. It is negative if the tile has none.
  JAX_OPS_DEVICE int left_out(int r) const {
    if (!product_.left_out) return -1;
    const uint32_t distance = of_row<uint32_t>(product_.left_out, r) - own_;
    return distance < 4 * kColumns ? static_cast<int>(distance) : -1;
  }

  JAX_OPS_DEVICE static bool has_edges(int end, int left_out) {
    return end <= offset(kColumns - 1) || left_out >= 0;
  }

  // For a column that is only known at run time. It does not look at `where_bits`.
  JAX_OPS_DEVICE bool counts(int r, int c) const {
    if (offset(c) >= end() || offset(c) == left_out(r)) return false;
    return !product_.where || start(product_.where, r)[offset(c) * product_.where.column_stride];
  }

  // From an array that has one column.
  template <class T>
  JAX_OPS_DEVICE T of_row(const MatrixView& view, int r) const {
    return *reinterpret_cast<const T*>(start(view, r));
  }

  // The address of the thread's first element in row `r`. Past the last row it repeats.
  JAX_OPS_DEVICE char* start(const MatrixView& view, int r) const {
    const int clamped = min<int>(row(r), product_.space.rows - 1);
    return view.at(product_.space, group_, clamped) + own_ * view.column_stride;
  }

  // Calls `use(c, element)` for an array that has one row.
  template <class T, class Use>
  JAX_OPS_DEVICE void read_row(const MatrixView& view, Use use) const {
    struct alignas(2 * sizeof(T)) Pair {
      T of[2];
    };
    const T* first = reinterpret_cast<const T*>(view.at(product_.space, group_, 0)) + own_;
    gpu::unrolled<kColumns / 2>([&](int pair) {
      const auto loaded = *reinterpret_cast<const Pair*>(first + offset(2 * pair));
      use(2 * pair, loaded.of[0]), use(2 * pair + 1, loaded.of[1]);
    });
  }

  // Calls `use(c, counts)` for each column, from `where_bits`.
  template <class Use>
  JAX_OPS_DEVICE void read_bits(Use use) const {
    struct alignas(min(kColumns / 2, 16)) Words {
      uint32_t of[kColumns / 8];
    };
    const char* first = product_.where_bits.at(product_.space, group_, 0);
    Words words = *reinterpret_cast<const Words*>(
        first + static_cast<uint32_t>(own_ - Layout::first_column()) / 8);
    for (uint32_t& word : words.of) word >>= Layout::first_column();
    gpu::unrolled<kColumns>(
        [&](int c) { use(c, (words.of[offset(c) / 32] >> offset(c) % 32 & 1) != 0); });
  }

  // As `read_bits`, whether or not there are any.
  template <class Use>
  JAX_OPS_DEVICE void each_column(Use use) const {
    product_.where_bits ? read_bits(use) : gpu::unrolled<kColumns>([&](int c) { use(c, true); });
  }

  template <class T, class Acc>
  JAX_OPS_DEVICE void add_to(Acc (&values)[kRows][kColumns], const MatrixView& view) const {
    using Pair = gpu::Pack<T, Acc, 2>;
    each_element<T>(
        view,
        [&](int r, int c, const char* from, bool exists) {
          const auto terms = (exists ? Pair::load(from) : Pair{}).widen();
          values[r][c] += terms[0], values[r][c + 1] += terms[1];
        },
        [&](int r, int c, const char* from, bool exists) {
          values[r][c] += Pair::load(from, exists).widen()[0];
        });
  }

  template <class T, class Acc>
  JAX_OPS_DEVICE void store(const Acc (&values)[kRows][kColumns], const MatrixView& view) const {
    using Pair = gpu::Pack<T, Acc, 2>;
    each_element<T>(
        view,
        [&](int r, int c, char* to, bool exists) {
          if (exists) Pair::round({values[r][c], values[r][c + 1]}).store(to);
        },
        [&](int r, int c, char* to, bool exists) {
          Pair::round({values[r][c], 0}).store(to, exists);
        });
  }

 private:
  // By pairs of neighbours where the array's rows allow it, and else one by one.
  template <class T, class UsePair, class UseOne>
  JAX_OPS_DEVICE void each_element(const MatrixView& view, UsePair use_pair, UseOne use_one) const {
    const bool has_pairs = view.column_stride == sizeof(T) && product_.space.width % 2 == 0;
    gpu::unrolled<kRows>([&](int r) {
      char* place = start(view, r);
      const int last = row(r) < product_.space.rows ? product_.space.width - own_ : 0;
      if (has_pairs) {
        gpu::unrolled<kColumns / 2>([&](int pair) {
          use_pair(r, 2 * pair, place + offset(2 * pair) * sizeof(T), offset(2 * pair) < last);
        });
      } else {
        const int64_t stride = gpu::vendor::per_thread(view.column_stride);
        gpu::unrolled<kColumns>(
            [&](int c) { use_one(r, c, place + offset(c) * stride, offset(c) < last); });
      }
    });
  }

  const Product& product_;
  uint32_t group_;
  int first_row_, own_;
};

}  // namespace jax_ops::matmul
