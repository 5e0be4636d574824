// Norms over an axis that others follow. A block's lanes lie across a strip of columns, and its
// other threads share the rows.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "core/buffer.h"
#include "gpu/tile/collectives.h"
#include "gpu/tile/pack.h"
#include "gpu/tile/seldom.h"
#include "ops/norm/down_columns.h"
#include "ops/norm/kernels.h"

namespace jax_ops::norm {

using namespace gpu;

constexpr int kThreads = 256;

struct Strips {
  Divisor lanes, per_group;
};

// With a known T, all the arrays have it and rows are whole packs.
template <class T, class Accumulator>
class Columns {
  static constexpr bool kIsGeneral = std::is_same_v<T, AnyFloat>;

 public:
  using Acc = Accumulator;
  using Value = Fragment<Acc, kThreadColumns>;

  JAX_OPS_DEVICE Columns(const RowSpace& space, const Strips& strips)
      : space_(space), lanes_(strips.lanes.value), down_(strips.lanes.divide(kThreads)) {
    first_row_ = vendor::thread_index(), group_ = vendor::block_index();
    lane_ = strips.lanes.take_digit(first_row_), strip_ = strips.per_group.take_digit(group_);
    column_ = (int64_t{strip_} * lanes_ + lane_) * kThreadColumns;
    exists_ = (1u << clamp<int64_t>(space.width - column_, 0, kThreadColumns)) - 1;
  }

  // Rows past the last repeat it, so that every lane takes part in `store_across`.
  template <class Use>
  JAX_OPS_DEVICE void each(Use use) {
    const int rows = space_.rows;
    JAX_OPS_ROLLED
    for (int top = 0; top < rows; top += down_) {
      is_row_ = top + static_cast<int>(first_row_) < rows;
      use(min<int>(top + first_row_, rows - 1));
    }
  }

  template <int kCount, class Terms>
  JAX_OPS_DEVICE Sums<Value, kCount> sum(Terms terms) const {
    constexpr int kAtOnce = kIsGeneral ? 1 : 8 / kCount;
    using Total = Sums<Value, kCount>;
    Total total{};
    int row = first_row_;
    JAX_OPS_ROLLED
    for (; kAtOnce > 1 && row + (kAtOnce - 1) * down_ < space_.rows; row += kAtOnce * down_)
      unrolled<kAtOnce>([&](int i) { total.merge(terms(row + i * down_)); });
    JAX_OPS_ROLLED
    for (; row < space_.rows; row += down_) total.merge(terms(row));

    JAX_OPS_ROLLED
    for (int distance = lanes_; distance < vendor::lanes(); distance *= 2)
      merge_with_lane(total, distance);
    const int span = max(lanes_, vendor::lanes());
    if (span == kThreads) return total;
    Total* shared = reinterpret_cast<Total*>(vendor::shared_memory());
    vendor::sync_block();
    if (vendor::thread_index() % span < lanes_) shared[vendor::thread_index()] = total;
    vendor::sync_block();
    total = shared[lane_];
    JAX_OPS_ROLLED
    for (int other = lane_ + span; other < kThreads; other += span) total.merge(shared[other]);
    return total;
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

  JAX_OPS_DEVICE Acc parameter(const RowView& view, int row) const {
    return view ? *reinterpret_cast<const Acc*>(at(view, row)) : 0;
  }

  JAX_OPS_DEVICE Value statistic(const RowView& view) const {
    return view ? load_as<Acc>(view, 0) : Value{};
  }

  JAX_OPS_DEVICE void store_once(const RowView& view, const Value& value) const {
    if (view && first_row_ == 0) store_as<Acc>(view, 0, value);
  }

  // Up to kMostLanesToAPart lanes make one part.
  JAX_OPS_DEVICE void store_across(const RowView& view, int row, const Value& value) const {
    if (!view) return;
    const int lanes = min(lanes_, +kMostLanesToAPart);
    const auto own = kIsGeneral
                         ? Value::generate([&](int i) { return exists_ >> i & 1 ? value[i] : 0; })
                         : value;
    const Acc sum = merge_lanes(Sums<Acc, 1>{{exists_ ? own.sum() : 0}}, lanes).of[0];
    if (is_row_ && exists_ && (lane_ & (lanes - 1)) == 0)
      reinterpret_cast<Acc*>(
          at(view, row))[column_ >> vendor::bit_width(lanes * kThreadColumns - 1)] = sum;
  }

  JAX_OPS_DEVICE static Value inverse_sqrt(const Value& variance, Acc epsilon) {
    return Value::generate(
        [&](int i) { return vendor::inverse_sqrt(max(variance[i], Acc{0}) + epsilon); });
  }

  JAX_OPS_DEVICE static Value finite_or_zero(const Value& value) {
    return Value::generate([&](int i) { return is_finite(value[i]) ? value[i] : 0; });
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
    // Lanes past the last column read the first, which saves them a branch.
    if (!kIsGeneral)
      return Stored<Element>::load(at(view, row) + (exists_ ? column_ : 0) * sizeof(Element))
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
  int lanes_, down_;
  uint32_t first_row_, lane_, group_, strip_, exists_;
  int64_t column_;
  bool is_row_ = true;
};

template <class T, class Acc, class Arguments>
JAX_OPS_KERNEL(kThreads)
void down_columns(const JAX_OPS_IN_PLACE Arguments arguments, const Strips strips) {
  const Arguments& norm =
      std::is_same_v<T, AnyFloat> ? vendor::first_argument(arguments) : arguments;
  Columns<T, Acc> columns(norm.space, strips);
  if constexpr (std::is_same_v<Arguments, Forward>) {
    forward_down(norm, columns);
  } else {
    backward_down(norm, columns);
  }
}

template <class Arguments>
void launch_columns(const Arguments& norm, std::initializer_list<RowView> arrays, Stream stream) {
  const RowSpace& space = norm.space;
  const DType dtype = norm.total_dtype;
  bool is_typed = space.width % kThreadColumns == 0 && space.group_rank <= 1;
  for (const RowView& view : arrays)
    is_typed &= !view || (view.dtype == dtype && reinterpret_cast<uintptr_t>(view.data) % 16 == 0);

  auto kernel = down_columns<AnyFloat, float, Arguments>;
  if (is_typed && dtype == DType::kBFloat16) kernel = down_columns<BFloat16, float, Arguments>;
  if (is_typed && dtype == DType::kFloat16) kernel = down_columns<Float16, float, Arguments>;
  if (is_typed && dtype == DType::kFloat32) kernel = down_columns<float, float, Arguments>;
  if constexpr (build::kGpuHasFloat64) {
    if (dtype == DType::kFloat64) kernel = down_columns<AnyFloat, double, Arguments>;
  }
  const int lanes = column_lanes(space.rows, space.width);
  const int64_t strips = ceil_div(space.width, lanes * kThreadColumns);
  require(space.groups * strips < INT32_MAX && space.rows < INT32_MAX - 8 * kThreads,
          "too many columns for one launch");
  const int shared_bytes = kThreads * 2 * kThreadColumns * size_of(accumulator_of(dtype));
  vendor::launch(kernel, {space.groups * strips, kThreads, shared_bytes}, stream, norm,
                 Strips{Divisor::of(lanes), Divisor::of(strips)});
}

void launch_down(const Forward& norm, Stream stream) {
  launch_columns(norm, {norm.x, norm.residual, norm.y, norm.total}, stream);
}

void launch_down(const Backward& norm, Stream stream) {
  launch_columns(norm, {norm.total, norm.d_y, norm.d_total, norm.d_x, norm.d_residual}, stream);
}

}  // namespace jax_ops::norm
