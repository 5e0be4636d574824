// Columns whose inputs are read from memory once, and then from shared memory. All the arrays have
// type T and lie alike, in rows of whole packs.
#pragma once

#include "ops/norm/strip.h"

namespace jax_ops::norm {

template <class T>
class HeldColumns : public Strip<float, 16 / sizeof(T)> {
  static constexpr int kColumns = 16 / sizeof(T);
  using Base = Strip<float, kColumns>;
  using Stored = Pack<T, float, kColumns>;
  using Float = Pack<float, float, 1>;
  using Floats = Pack<float, float, kColumns>;
  using Base::rows_, Base::lanes_, Base::down_, Base::first_row_, Base::lane_, Base::group_,
      Base::exists_, Base::column_;

 public:
  using typename Base::Value;

  // Starts the copies, which the first sum waits for.
  JAX_OPS_DEVICE HeldColumns(const RowSpace& space, const Strips& strips, const RowView& first,
                             const RowView& second)
      : Base(space, strips),
        pitch_(first.row_stride),
        held_(strips.held_offset + 16 * lane_),
        parameters_(strips.parameters_offset),
        offset_(group_ * first.group_strides[0] + this->readable_column() * sizeof(T)) {
    each([&](int row) {
      copy_pack(held(0, row), at(first, row));
      if (second) copy_pack(held(1, row), at(second, row));
    });
  }

  template <int kNumber>
  JAX_OPS_DEVICE void hold_parameter(const RowView& view) const {
    JAX_OPS_ROLLED
    for (int row = vendor::thread_index(); row < rows_; row += lanes_ * down_) {
      char* to = held_parameter(kNumber, row);
      view ? copy_pack<4>(to, reinterpret_cast<char*>(floats(view) + row)) : Float{}.store(to);
    }
  }

  template <class Use>
  JAX_OPS_DEVICE void each(Use use) const {
    JAX_OPS_ROLLED
    for (int row = first_row_; row < rows_; row += down_) use(row);
  }

  template <int kCount, class Terms>
  JAX_OPS_DEVICE Sums<Value, kCount> sum(Terms terms) const {
    await_packs(), vendor::sync_block();
    return this->template sum_rows<kCount, 4>(terms);
  }

  template <int kNumber>
  JAX_OPS_DEVICE Value load_input(const RowView&, int row) const {
    return Stored::load(held(kNumber, row)).widen();
  }

  JAX_OPS_DEVICE Value load(const RowView& view, int row) const {
    return Stored::load(at(view, row)).widen();
  }

  JAX_OPS_DEVICE void store(const RowView& view, int row, const Value& value) const {
    if (exists_) vendor::store_once(at(view, row), Stored::round(value));
  }

  JAX_OPS_DEVICE Value rounded(Value value, DType) const { return Stored::round(value).widen(); }

  template <int kNumber>
  JAX_OPS_DEVICE float parameter(const RowView&, int row) const {
    return Float::load(held_parameter(kNumber, row)).first();
  }

  JAX_OPS_DEVICE Value statistic(const RowView& view) const {
    if (!view) return {};
    return Floats::load(reinterpret_cast<char*>(floats(view) + this->readable_column())).widen();
  }

  JAX_OPS_DEVICE void store_once(const RowView& view, const Value& value) const {
    if (view && exists_ && first_row_ == 0)
      Floats::round(value).store(reinterpret_cast<char*>(floats(view) + column_));
  }

  // The thread's sum takes the place of its input, until `sum_across`.
  template <int kNumber>
  JAX_OPS_DEVICE void store_across(const RowView& view, int row, const Value& value) const {
    if (view) Float::repeat(exists_ ? value.sum() : 0).store(held(0, row) + 4 * kNumber);
  }

  JAX_OPS_DEVICE void sum_across(const Backward& norm) const {
    if (!norm.d_weight && !norm.d_bias && !norm.d_x_bias) return;
    vendor::sync_block();
    const int lanes = this->lanes_to_a_part();
    const int64_t first_column = column_ - lane_ * kColumns;
    JAX_OPS_ROLLED
    for (int first = 0; first < lanes_ && first_column + first * kColumns < norm.space.width;
         first += lanes) {
      JAX_OPS_ROLLED
      for (int row = vendor::thread_index(); row < rows_; row += lanes_ * down_) {
        const char* part = held(0, row) + 16 * (first - static_cast<int>(lane_));
        Fragment<float, 4> sums{};
        // Neighbouring rows start at different lanes, and so in different banks.
        JAX_OPS_ROLLED
        for (int i = 0; i < lanes; ++i)
          sums += Pack<float, float, 4>::load(part + 16 * ((i + row) & (lanes - 1))).widen();
        const int64_t place = this->place_of_part(first_column + first * kColumns, row);
        if (norm.d_weight) floats(norm.d_weight)[place] = sums[0];
        if (norm.d_bias) floats(norm.d_bias)[place] = sums[1];
        if (norm.d_x_bias) floats(norm.d_x_bias)[place] = sums[2];
      }
    }
  }

 private:
  JAX_OPS_DEVICE char* held(int number, int row) const {
    return vendor::shared_memory() + (held_ + (number * rows_ + row) * 16 * lanes_);
  }

  JAX_OPS_DEVICE char* held_parameter(int number, int row) const {
    return vendor::shared_memory() + (parameters_ + 4 * (number * rows_ + row));
  }

  JAX_OPS_DEVICE char* at(const RowView& view, uint32_t row) const {
    return view.data + (offset_ + uint64_t{row} * pitch_);
  }

  JAX_OPS_DEVICE float* floats(const RowView& view) const {
    return reinterpret_cast<float*>(view.data + group_ * view.group_strides[0]);
  }

  uint32_t pitch_;
  int held_, parameters_;
  int64_t offset_;
};

}  // namespace jax_ops::norm
