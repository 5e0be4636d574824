// A thread's place in a strip of columns. A block's lanes lie across the strip, and its other
// threads share the rows.
#pragma once

#include "core/reducers.h"
#include "gpu/device/pack.h"
#include "gpu/tile/collectives.h"
#include "ops/norm/plan.h"

namespace jax_ops::norm {

using namespace gpu;

template <class Accumulator, int kColumns>
class Strip {
 public:
  using Acc = Accumulator;
  using Value = Fragment<Acc, kColumns>;

  JAX_OPS_DEVICE Strip(const RowSpace& space, const Strips& strips)
      : rows_(space.rows), lanes_(strips.lanes.value), down_(strips.lanes.divide(strips.threads)) {
    first_row_ = vendor::thread_index(), group_ = vendor::block_index();
    lane_ = strips.lanes.take_digit(first_row_);
    column_ = (int64_t{strips.per_group.take_digit(group_)} * lanes_ + lane_) * kColumns;
    exists_ = (1u << clamp<int64_t>(space.width - column_, 0, kColumns)) - 1;
  }

  JAX_OPS_DEVICE static Value inverse_sqrt(const Value& variance, Acc epsilon) {
    return Value::generate(
        [&](int i) { return vendor::inverse_sqrt(max(variance[i], Acc{0}) + epsilon); });
  }

  JAX_OPS_DEVICE static Value finite_or_zero(const Value& value) {
    return Value::generate([&](int i) { return is_finite(value[i]) ? value[i] : 0; });
  }

 protected:
  template <int kCount, int kAtOnce, class Terms>
  JAX_OPS_DEVICE Sums<Value, kCount> sum_rows(Terms terms) const {
    using Total = Sums<Value, kCount>;
    Total total{};
    int row = first_row_;
    JAX_OPS_ROLLED
    for (; kAtOnce > 1 && row + (kAtOnce - 1) * down_ < rows_; row += kAtOnce * down_)
      unrolled<kAtOnce>([&](int i) { total.merge(terms(row + i * down_)); });
    JAX_OPS_ROLLED
    for (; row < rows_; row += down_) total.merge(terms(row));

    JAX_OPS_ROLLED
    for (int distance = lanes_; distance < vendor::lanes(); distance *= 2)
      merge_with_lane(total, distance);
    const int span_bits = vendor::bit_width(max(lanes_, vendor::lanes()) - 1);
    const int parts = lanes_ * down_ >> span_bits, part = vendor::thread_index() >> span_bits;
    if (parts == 1) return total;
    Total* shared = reinterpret_cast<Total*>(vendor::shared_memory()) + lane_;
    vendor::sync_block();
    if (vendor::thread_index() - (part << span_bits) < lanes_) shared[part * lanes_] = total;
    vendor::sync_block();
    total = shared[0];
    JAX_OPS_ROLLED
    for (int other = 1; other < parts; ++other) total.merge(shared[other * lanes_]);
    return total;
  }

  // Lanes past the last column read the first, which saves them a branch.
  JAX_OPS_DEVICE int64_t readable_column() const { return exists_ ? column_ : 0; }

  JAX_OPS_DEVICE int lanes_to_a_part() const { return min(lanes_, kMostColumnsToAPart / kColumns); }

  // Within a group's parts of a parameter's gradient.
  JAX_OPS_DEVICE int64_t place_of_part(int64_t column, int row) const {
    return (column >> vendor::bit_width(lanes_to_a_part() * kColumns - 1)) * rows_ + row;
  }

  int rows_, lanes_, down_;
  uint32_t first_row_, lane_, group_, exists_;
  int64_t column_;
};

}  // namespace jax_ops::norm
