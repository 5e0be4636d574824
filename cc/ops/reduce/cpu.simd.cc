// The reductions and the softmax on the CPU.
#include "cpu/strip.h"
#include "cpu/vector_math.h"
#include "ops/reduce/kernels.h"

namespace jax_ops::reduce {
namespace {

using namespace cpu::JAX_OPS_ISA;

// Lanes `stride` bytes apart, of which `count` exist.
template <class T, class Acc>
JAX_OPS_INLINE Vector<Acc> load_lanes(const char* first, int64_t stride, int count) {
  if (stride == sizeof(T))
    return count == kLanes<Acc> ? Stored<T, Acc>::load(first, kLanes<Acc>).widen()
                                : Stored<T, Acc>::load(first, count).widen();
  Stored<T, Acc> stored{};
  for (int lane = 0; lane < count; ++lane)
    stored.bits[lane] =
        *reinterpret_cast<const std::decay_t<decltype(stored.bits[0])>*>(first + lane * stride);
  return stored.widen();
}

template <class Acc>
class Reducing {
  using Math = VectorMath<Acc>;
  using V = Vector<Acc>;
  using Index = typename Math::Index;
  using State = RowReducer<Math>;
  static constexpr int kWidth = kLanes<Acc>, kBatch = 8, kAheadBytes = 4096;

 public:
  explicit Reducing(const Reduction& call) : call_(call), bytes_(size_of(call.dtype)) {
    for (int lane = 0; lane < kWidth; ++lane) lanes_[lane] = lane;
  }

  // The lanes share a stretch, and are merged at its end.
  [[gnu::flatten]] void along_row(int64_t output) const {
    const int64_t group = output / call_.parts, first = output % call_.parts * call_.stretch();
    const int64_t length = min(call_.length - first, call_.stretch());
    const char* x = call_.x + (group * call_.length + first) * bytes_;
    const char* where = call_.where ? call_.where.at(call_.space, group, first) : nullptr;
    const int64_t mask_stride = call_.where.row_stride;
    State state = State::identity();
    int64_t at = 0;
    visit_float<sizeof(Acc)>(call_.dtype, [&](auto element) {
      for (; only_sums() && at + kBatch * kWidth <= length; at += kBatch * kWidth) {
        prefetch(x + at * sizeof(element) + kAheadBytes, kBatch * kWidth * sizeof(element));
        add_to_sum(state, element, x + at * sizeof(element), kWidth * sizeof(element));
      }
    });
    for (; at < length; at += kBatch * kWidth) {
      prefetch(x + at * bytes_ + kAheadBytes, kBatch * kWidth * bytes_);
      add(
          state, x + at * bytes_, bytes_, kWidth * bytes_, length - at >= kBatch * kWidth,
          first + at, kWidth,
          [&](int i) { return clamp<int64_t>(length - at - i * kWidth, 0, kWidth); },
          [&](int i, int count) {
            return load_lanes<uint8_t, Acc>(where + (at + i * kWidth) * mask_stride, mask_stride,
                                            count);
          });
    }
    for (Extreme<Math>* extreme : {&state.max, &state.negated_min, &state.abs_max})
      extreme->index += lanes_;
    for (int distance = 1; distance < kWidth; distance *= 2) {
      state.merge_with(call_.wanted, [&](auto own) {
        auto other = own;
        for (int lane = 0; lane < kWidth; ++lane) other[lane] = own[lane ^ distance];
        return other;
      });
    }
    store(state, output, 1);
  }

  // A lane for each of `count` short rows.
  [[gnu::flatten]] void across_rows(int64_t group, int count) const {
    const int length = call_.length;
    State state = State::identity();
    for (int at = 0; at < length; at += kBatch) {
      const auto mask = [&](int i, int count) {
        V kept{};
        for (int lane = 0; lane < count; ++lane)
          kept[lane] = *call_.where.at(call_.space, group + lane, at + i);
        return kept;
      };
      add(
          state, call_.x + (group * length + at) * bytes_, length * bytes_, bytes_,
          count == kWidth && length - at >= kBatch, at, 1,
          [&](int i) { return at + i < length ? count : 0; }, mask);
    }
    store(state, group, count);
  }

  // A lane for each of `count` neighbours in the rows of parts × inner.
  [[gnu::flatten]] void down_columns(int64_t output, int count) const {
    const int64_t pitch = call_.parts * call_.inner, size = call_.length * call_.inner;
    const int64_t group = output / pitch, column = output % pitch;
    State states[kCpuLanes / kWidth];
    for (int own = 0; own < count; own += kWidth) states[own / kWidth] = State::identity();
    for (int64_t row = 0; row * pitch + column < size; row += kBatch) {
      int own = 0;
      if (only_sums() && (row + kBatch - 1) * pitch + column + count <= size) {
        const char* x = call_.x + (group * size + row * pitch + column) * bytes_;
        own = count - count % kWidth;
        visit_float<sizeof(Acc)>(call_.dtype, [&](auto element) {
          for (int i = 0; i < own / kWidth; ++i)
            add_to_sum(states[i], element, x + i * kWidth * sizeof(element),
                       pitch * sizeof(element));
        });
      }
      for (; own < count; own += kWidth) {
        const int64_t at = row * pitch + column + own;
        const auto existing = [&](int i) {
          return clamp<int64_t>(size - at - i * pitch, 0, min(count - own, kWidth));
        };
        const auto mask = [&](int i, int count) {
          int64_t place = (at + i * pitch) / call_.inner, inner = (at + i * pitch) % call_.inner;
          V kept{};
          for (int lane = 0; lane < count; ++lane) {
            kept[lane] =
                call_.where.at(call_.space, group, place)[inner * call_.where_inner_stride];
            if (++inner == call_.inner) inner = 0, ++place;
          }
          return kept;
        };
        for (int i = 0; own * bytes_ % cpu::kLineBytes == 0 && i < kBatch; ++i)
          prefetch(call_.x + (group * size + at + (kBatch + i) * pitch) * bytes_, 1);
        add(states[own / kWidth], call_.x + (group * size + at) * bytes_, bytes_, pitch * bytes_,
            existing(kBatch - 1) == kWidth, row, 1, existing, mask);
      }
    }
    for (int own = 0; own < count; own += kWidth)
      store(states[own / kWidth], output + own, min(count - own, kWidth));
  }

 private:
  static constexpr uint32_t kSums = bit(kSum) | bit(kCount);

  // A plain sum is so little work that it has loops of its own, with no choices in them.
  bool only_sums() const { return !(call_.wanted & ~kSums) && !call_.where; }

  template <class T>
  static void add_to_sum(State& state, T, const char* x, int64_t stride) {
    V values[kBatch];
    JAX_OPS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      values[i] = load_lanes<T, Acc>(x + i * stride, sizeof(T), kWidth);
    state.add(kSums, values, Math::splat(kBatch), [](int) { return 0; }, [](V) {});
  }

  // Vector i of a batch is `i * stride` bytes on, has `existing(i)` lanes, and is at place
  // `first + i * step`.
  template <class Existing, class Mask>
  void add(State& state, const char* x, int64_t lane_stride, int64_t stride, bool is_full,
           int first, int step, Existing existing, Mask mask) const {
    V values[kBatch];
    visit_float<sizeof(Acc)>(call_.dtype, [&](auto element) {
      using T = decltype(element);
      if (is_full && lane_stride == sizeof(T)) {
        JAX_OPS_UNROLL
        for (int i = 0; i < kBatch; ++i)
          values[i] = load_lanes<T, Acc>(x + i * stride, sizeof(T), kWidth);
      } else {
        for (int i = 0; i < kBatch; ++i)
          values[i] = load_lanes<T, Acc>(x + i * stride, lane_stride, existing(i));
      }
    });
    const bool has_all = is_full && !call_.where;
    Index counts[kBatch];
    V added = Math::splat(has_all ? kBatch : 0);
    for (int i = 0; !has_all && i < kBatch; ++i) {
      const int count = existing(i);
      counts[i] = call_.where && count ? mask(i, count) != 0 : lanes_ < count;
      added = counts[i] ? added + 1 : added;
    }
    state.add(
        call_.wanted, values, added, [&](int i) { return first + i * step; },
        [&](V identity) {
          for (int i = 0; !has_all && i < kBatch; ++i) values[i] = counts[i] ? values[i] : identity;
        });
  }

  [[gnu::noinline]] void store(const State& state, int64_t first, int count) const {
    call_.finish(call_.wanted, state, [&](int output, auto values) {
      using T = std::conditional_t<std::is_same_v<decltype(values), V>, Acc, int>;
      for (int lane = 0; lane < count; ++lane)
        reinterpret_cast<T*>(call_.outputs[output])[first + lane] = values[lane];
    });
  }

  const Reduction& call_;
  int64_t bytes_;
  Index lanes_;
};

template <class Acc>
void reduce_outputs(const Reduction& call, int64_t begin, int64_t end) {
  const Reducing<Acc> reducing(call);
  if (call.inner > 1) return reducing.down_columns(begin, end - begin);
  for (; call.length >= kCpuLongRow && begin < end; ++begin) reducing.along_row(begin);
  for (; begin < end; begin += kLanes<Acc>)
    reducing.across_rows(begin, min<int64_t>(end - begin, kLanes<Acc>));
}

// A row that fits a strip is read once, and a wider one twice.
template <class Acc>
class SoftmaxRows {
  using Math = VectorMath<Acc>;
  using V = Vector<Acc>;
  using One = Sums<V, 1>;

 public:
  SoftmaxRows(const Softmax& call, uint32_t group) : call_(call), group_(group) {}

  [[gnu::flatten]] void forward(int64_t first, int rows) {
    PerRow<Acc> levels, sums;
    for (int row = 0; row < rows; ++row) levels[row] = -Math::kLargest, sums[row] = 0;
    const auto exponential = [&](Cell c) { return Math::exp(values_[c.index] - levels[c.row]); };
    each_strip(first, rows, [&](const Strip<Acc>& strip) {
      load(strip, call_.x, values_, -Math::kInfinity);
      strip.largest([&](Cell c) { return values_[c.index]; },
                    [&](int row, Acc top) {
                      const Acc level = clamp(top, levels[row], Math::kLargest);
                      sums[row] *= sums[row] == 0 ? 1 : __builtin_exp(levels[row] - level),
                          levels[row] = level;
                    });
      strip.template sum<1>([&](Cell c) { return One{others_[c.index] = exponential(c)}; },
                            [&](int row, auto part) { sums[row] += part.of[0]; });
    });
    for (int row = 0; row < rows; ++row) {
      const Acc sum = sums[row] + 0 * sums[row];  // An infinite element spoils its whole row.
      sums[row] = call_.is_log ? __builtin_log(sum) : 1 / sum;
      rows_of(call_.level).store(first + row, levels[row]),
          rows_of(call_.log_sum).store(first + row, sums[row]);
    }
    each_strip(first, rows, [&](const Strip<Acc>& strip) {
      if (!fits()) {
        load(strip, call_.x, values_, -Math::kInfinity);
        if (!call_.is_log) strip.for_each([&](Cell c) { others_[c.index] = exponential(c); });
      }
      call_.is_log
          ? write(strip, call_.y, -Math::kInfinity,
                  [&](Cell c) { return (values_[c.index] - levels[c.row]) - sums[c.row]; })
          : write(strip, call_.y, 0, [&](Cell c) { return others_[c.index] * sums[c.row]; });
    });
  }

  [[gnu::flatten]] void backward(int64_t first, int rows) {
    PerRow<Acc> levels, log_sums, sums;
    for (int row = 0; row < rows; ++row) {
      levels[row] = rows_of(call_.level).template load<Acc>(first + row);
      log_sums[row] = rows_of(call_.log_sum).template load<Acc>(first + row), sums[row] = 0;
    }
    const auto load_both = [&](const Strip<Acc>& strip) {
      load(strip, call_.x, values_, 0), load(strip, call_.d_y, others_, 0);
    };
    each_strip(first, rows, [&](const Strip<Acc>& strip) {
      load_both(strip);
      strip.template sum<1>(
          [&](Cell c) {
            return One{call_.is_log ? others_[c.index] : others_[c.index] * values_[c.index]};
          },
          [&](int row, auto part) { sums[row] += part.of[0]; });
    });
    each_strip(first, rows, [&](const Strip<Acc>& strip) {
      if (!fits()) load_both(strip);
      write(strip, call_.d_x, 0, [&](Cell c) {
        const V x = values_[c.index], d = others_[c.index];
        return call_.is_log ? d - Math::exp((x - levels[c.row]) - log_sums[c.row]) * sums[c.row]
                            : x * (d - sums[c.row]);
      });
    });
  }

 private:
  bool fits() const { return call_.space.width <= Strip<Acc>::kColumns; }
  GroupRows rows_of(const RowView& view) const { return {view, call_.space, group_}; }

  template <class Use>
  void each_strip(int64_t first, int rows, Use use) const {
    for (int64_t column = 0; column < call_.space.width; column += Strip<Acc>::kColumns)
      use(Strip<Acc>(first, rows, column, call_.space.width));
  }

  // What the mask leaves out becomes `other`.
  void mask(const Strip<Acc>& strip, V* buffer, Acc other) const {
    strip.template read_as<uint8_t>(rows_of(call_.where), [&](Cell c, V kept) {
      buffer[c.index] = kept != 0 ? buffer[c.index] : Math::splat(other);
    });
  }

  [[gnu::noinline]] void load(const Strip<Acc>& strip, const RowView& view, V* buffer,
                              Acc other) const {
    strip.read(rows_of(view), [&](Cell c, V value) { buffer[c.index] = value; });
    if (call_.where) mask(strip, buffer, other);
  }

  template <class Make>
  void write(const Strip<Acc>& strip, const RowView& view, Acc other, Make make) {
    if (!call_.where) return strip.write(rows_of(view), make);
    strip.for_each([&](Cell c) { values_[c.index] = make(c); });
    mask(strip, values_, other);
    strip.write(rows_of(view), [&](Cell c) { return values_[c.index]; });
  }

  const Softmax& call_;
  uint32_t group_;
  StripBuffer<Acc> values_, others_;  // The others are exponentials, or the cotangent.
};

template <class Acc>
void softmax_rows(const Softmax& call, uint32_t group, int64_t begin, int64_t end) {
  SoftmaxRows<Acc> rows(call, group);
  for (const int64_t step = Strip<Acc>::rows_for(call.space.width); begin < end; begin += step)
    call.d_y ? rows.backward(begin, min(step, end - begin))
             : rows.forward(begin, min(step, end - begin));
}

}  // namespace

template <>
void CpuKernels<kIsa>::reduce(const Reduction& call, int64_t begin, int64_t end) {
  (call.dtype == DType::kFloat64 ? reduce_outputs<double> : reduce_outputs<float>)(call, begin,
                                                                                   end);
}

template <>
void CpuKernels<kIsa>::softmax(const Softmax& call, uint32_t group, int64_t begin, int64_t end) {
  (call.x.dtype == DType::kFloat64 ? softmax_rows<double> : softmax_rows<float>)(call, group, begin,
                                                                                 end);
}

}  // namespace jax_ops::reduce
