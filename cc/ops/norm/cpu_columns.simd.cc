// Norms over an axis that others follow, on the CPU: a few vectors' worth of columns at a time.
#include "cpu/simd.h"
#include "ops/norm/cpu_rows.h"
#include "ops/norm/down_columns.h"

namespace jax_ops::norm {
namespace {

using namespace cpu::JAX_OPS_ISA;

template <class Accumulator>
class Columns {
 public:
  using Acc = Accumulator;
  using Value = Vector<Acc, kCpuColumns>;

  Columns(const RowSpace& space, uint32_t group, int64_t part)
      : space_(space),
        group_(group),
        part_(part),
        count_(min<int64_t>(space.width - part * kCpuColumns, kCpuColumns)) {}

  template <class Use>
  void each(Use use) const {
    for (int row = 0; row < space_.rows; ++row) use(row);
  }

  // In two levels, so that a long sum keeps its accuracy.
  template <int kCount, class Terms>
  Sums<Value, kCount> sum(Terms terms) const {
    Sums<Value, kCount> total{};
    for (int64_t first = 0; first < space_.rows; first += 256) {
      Sums<Value, kCount> part{};
      for (int row = first; row < min(first + 256, space_.rows); ++row) part.merge(terms(row));
      total.merge(part);
    }
    return total;
  }

  [[gnu::noinline]] Value load(const RowView& view, int row) const {
    Value value{};
    each_vector(view, row, value, [](auto blank, Vector<Acc>& own, const char* at, int count) {
      own = decltype(blank)::load(at, count).widen();
    });
    return value;
  }

  [[gnu::noinline]] void store(const RowView& view, int row, Value value) const {
    each_vector(view, row, value, [](auto blank, Vector<Acc>& own, char* at, int count) {
      decltype(blank)::round(own).store(at, count);
    });
  }

  [[gnu::noinline]] Value rounded(Value value, DType dtype) const {
    auto parts = bit_cast<Parts>(value);
    visit_float<sizeof(Acc)>(dtype, [&](auto element) {
      for (auto& own : parts.of) own = Stored<decltype(element), Acc>::round(own).widen();
    });
    return bit_cast<Value>(parts);
  }

  template <int>
  Acc parameter(const RowView& view, int row) const {
    return view ? *reinterpret_cast<const Acc*>(view.at(space_, group_, row)) : 0;
  }

  template <int>
  Value load_input(const RowView& view, int row) const {
    return load(view, row);
  }

  Value statistic(const RowView& view) const { return view ? load(view, 0) : Value{}; }

  void store_once(const RowView& view, const Value& value) const {
    if (view) store(view, 0, value);
  }

  template <int>
  void store_across(const RowView& view, int row, Value value) const {
    if (!view) return;
    for (int lane = count_; lane < kCpuColumns; ++lane) value[lane] = 0;
    Vector<Acc> sum{};
    for (const auto& own : bit_cast<Parts>(value).of) sum += own;
    reinterpret_cast<Acc*>(view.at(space_, group_, 0))[part_ * space_.rows + row] =
        sum_lanes<Acc, kLanes<Acc>>(sum);
  }

  static Value inverse_sqrt(Value variance, Acc epsilon) {
    for (int lane = 0; lane < kCpuColumns; ++lane)
      variance[lane] = 1 / __builtin_sqrt(max<Acc>(variance[lane], 0) + epsilon);
    return variance;
  }

  static Value finite_or_zero(Value value) {
    for (int lane = 0; lane < kCpuColumns; ++lane)
      value[lane] = is_finite<Acc>(value[lane]) ? value[lane] : 0;
    return value;
  }

 private:
  struct Parts {
    Vector<Acc> of[kCpuColumns / kLanes<Acc>];
  };

  template <class Use>
  JAX_OPS_INLINE void each_vector(const RowView& view, int row, Value& value, Use use) const {
    auto parts = bit_cast<Parts>(value);
    visit_float<sizeof(Acc)>(view.dtype, [&](auto element) {
      const Stored<decltype(element), Acc> blank{};
      char* first = view.at(space_, group_, row) + part_ * kCpuColumns * sizeof(element);
      int lane = 0;
      for (; lane + kLanes<Acc> <= count_; lane += kLanes<Acc>)
        use(blank, parts.of[lane / kLanes<Acc>], first + lane * sizeof(element), kLanes<Acc>);
      if (lane < count_)
        use(blank, parts.of[lane / kLanes<Acc>], first + lane * sizeof(element), count_ - lane);
    });
    value = bit_cast<Value>(parts);
  }

  const RowSpace& space_;
  uint32_t group_;
  int64_t part_;
  int count_;
};

template <class Use>
void with_columns(const Common& norm, uint32_t group, int64_t part, Use use) {
  norm.total_dtype == DType::kFloat64 ? use(Columns<double>(norm.space, group, part))
                                      : use(Columns<float>(norm.space, group, part));
}

}  // namespace

template <>
void CpuRows<kIsa>::forward_columns(const Forward& norm, uint32_t group, int64_t part) {
  with_columns(norm, group, part, [&](auto columns) { forward_down(norm, columns); });
}

template <>
void CpuRows<kIsa>::backward_columns(const Backward& norm, uint32_t group, int64_t part) {
  with_columns(norm, group, part, [&](auto columns) {
    norm.drifts() ? backward_down<true>(norm, columns) : backward_down<false>(norm, columns);
  });
}

}  // namespace jax_ops::norm
