// Columns that are read from the cache in every pass.
#pragma once

#include "gpu/tile/seldom.h"
#include "ops/norm/strip.h"

namespace jax_ops::norm {

// With a known T, all the arrays have it and rows are whole packs.
template <class T, class Acc>
class Columns : public Strip<Acc, kThreadColumns> {
  static constexpr bool kIsGeneral = std::is_same_v<T, AnyFloat>;
  using Base = Strip<Acc, kThreadColumns>;
  using Base::rows_, Base::down_, Base::first_row_, Base::lane_, Base::group_, Base::exists_,
      Base::column_;

 public:
  using typename Base::Value;

  JAX_OPS_DEVICE Columns(const RowSpace& space, const Strips& strips)
      : Base(space, strips), space_(space) {}

  // Rows past the last repeat it, so that every lane takes part in `store_across`.
  template <class Use>
  JAX_OPS_DEVICE void each(Use use) {
    JAX_OPS_ROLLED
    for (int top = 0; top < rows_; top += down_) {
      is_row_ = top + static_cast<int>(first_row_) < rows_;
      use(min<int>(top + first_row_, rows_ - 1));
    }
  }

  template <int kCount, class Terms>
  JAX_OPS_DEVICE Sums<Value, kCount> sum(Terms terms) const {
    return this->template sum_rows<kCount, kIsGeneral ? 1 : 8 / kCount>(terms);
  }

  template <int>
  JAX_OPS_DEVICE Value load_input(const RowView& view, int row) const {
    return load(view, row);
  }

  JAX_OPS_DEVICE Value load(const RowView& view, int row) const {
    Value value;
    visit(view.dtype, [&](auto element) { value = load_as<decltype(element)>(view, row); });
    return value;
  }

  JAX_OPS_DEVICE void store(const RowView& view, int row, const Value& value) const {
    if (is_row_)
      visit(view.dtype, [&](auto element) { store_as<decltype(element)>(view, row, value); });
  }

  JAX_OPS_DEVICE Value rounded(Value value, DType dtype) const {
    visit(dtype, [&](auto element) { value = Stored<decltype(element)>::round(value).widen(); });
    return value;
  }

  template <int>
  JAX_OPS_DEVICE Acc parameter(const RowView& view, int row) const {
    return view ? *reinterpret_cast<const Acc*>(at(view, row)) : 0;
  }

  JAX_OPS_DEVICE Value statistic(const RowView& view) const {
    return view ? load_as<Acc>(view, 0) : Value{};
  }

  JAX_OPS_DEVICE void store_once(const RowView& view, const Value& value) const {
    if (view && first_row_ == 0) store_as<Acc>(view, 0, value);
  }

  template <int>
  JAX_OPS_DEVICE void store_across(const RowView& view, int row, const Value& value) const {
    if (!view) return;
    const int lanes = this->lanes_to_a_part();
    const auto own = kIsGeneral
                         ? Value::generate([&](int i) { return exists_ >> i & 1 ? value[i] : 0; })
                         : value;
    const Acc sum = merge_lanes(Sums<Acc, 1>{{exists_ ? own.sum() : 0}}, lanes).of[0];
    if (is_row_ && exists_ && (lane_ & (lanes - 1)) == 0)
      reinterpret_cast<Acc*>(at(view, 0))[this->place_of_part(column_, row)] = sum;
  }

 private:
  template <class Element>
  using Stored = Pack<Element, Acc, kThreadColumns>;

  template <class Visitor>
  JAX_OPS_DEVICE static void visit(DType dtype, Visitor visitor) {
    if constexpr (kIsGeneral) {
      visit_float<sizeof(Acc)>(dtype, visitor);
    } else {
      visitor(T{});
    }
  }

  // The typed kernels take calls with one axis of groups, and so need no loop for the offset.
  JAX_OPS_DEVICE char* at(const RowView& view, int row) const {
    if constexpr (kIsGeneral) return seldom_read(view).at(space_, group_, row);
    return view.data + group_ * view.group_strides[0] + row * view.row_stride;
  }

  template <class Element>
  JAX_OPS_DEVICE bool is_whole(const char* place) const {
    return exists_ == (1u << kThreadColumns) - 1 &&
           reinterpret_cast<uintptr_t>(place) % alignof(Stored<Element>) == 0;
  }

  template <class Element>
  JAX_OPS_DEVICE Value load_as(const RowView& view, int row) const {
    if (!kIsGeneral)
      return Stored<Element>::load(at(view, row) + this->readable_column() * sizeof(Element))
          .widen();
    const char* place = at(view, row) + column_ * sizeof(Element);
    return (is_whole<Element>(place) ? Stored<Element>::load(place)
                                     : Stored<Element>::load(place, exists_))
        .widen();
  }

  template <class Element>
  JAX_OPS_DEVICE void store_as(const RowView& view, int row, const Value& value) const {
    char* place = at(view, row) + column_ * sizeof(Element);
    const auto stored = Stored<Element>::round(value);
    if (kIsGeneral ? is_whole<Element>(place) : exists_ != 0) return stored.store(place);
    if (kIsGeneral) stored.store(place, exists_);
  }

  const RowSpace& space_;
  bool is_row_ = true;
};

}  // namespace jax_ops::norm
