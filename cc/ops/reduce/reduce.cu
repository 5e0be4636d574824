// The reductions. A thread loads a batch of whole packs, whatever the row's length, and leaves out
// what is not its own. kFields is what a kernel works out, or 0 for whatever the call wants.
#include "gpu/vendor/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "core/buffer.h"
#include "gpu/tile/collectives.h"
#include "gpu/tile/mask.h"
#include "gpu/tile/pack.h"
#include "gpu/tile/scalar_math.h"
#include "gpu/tile/seldom.h"
#include "ops/reduce/kernels.h"

namespace jax_ops::reduce {

using namespace gpu;

constexpr int kThreads = 256;

template <class Acc>
using State = RowReducer<ScalarMath<Acc>>;

template <class Acc, class Visitor>
JAX_OPS_DEVICE void visit_element(DType dtype, Visitor visit) {
  if constexpr (sizeof(Acc) == 8) {
    visit(double{});
  } else {
    visit_float<4>(dtype, visit);
  }
}

// `counts` has a bit for each value.
template <class Acc, int kCount, class Place>
JAX_OPS_DEVICE void add(State<Acc>& state, uint32_t fields, Acc (&values)[kCount], uint32_t counts,
                        Place place) {
  state.add(fields, values, vendor::count_ones(counts), place, [&](Acc identity) {
    if (counts == ~0u >> (32 - kCount)) return;
    vendor::obscure(counts);  // Or every test is kept for the next call.
    unrolled<kCount>([&](int i) { values[i] = counts >> i & 1 ? values[i] : identity; });
  });
}

template <class Acc>
JAX_OPS_DEVICE void store(const Reduction& reduction, uint32_t fields, const State<Acc>& state,
                          int64_t place) {
  reduction.finish(fields, state, [&](int output, auto value) {
    reinterpret_cast<decltype(value)*>(reduction.outputs[output])[place] = value;
  });
}

struct Stretches {
  Divisor lanes, parts;
  uint32_t count;
  int length;
};

// A few lanes, up to a warp, take a stretch of a row.
template <class Acc, uint32_t kFields, int kPacks>
JAX_OPS_KERNEL(kThreads)
void along_rows(const JAX_OPS_IN_PLACE Reduction reduction, const Stretches stretches) {
  constexpr int kPack = 8;
  const uint32_t fields = kFields ? kFields : reduction.wanted;
  uint32_t item = vendor::thread_index();
  const int lane = stretches.lanes.take_digit(item), stride = stretches.lanes.value * kPack;
  item += vendor::block_index() * stretches.lanes.divide(kThreads);
  uint32_t group = item;
  const int64_t first = int64_t{stretches.parts.take_digit(group)} * stretches.length;

  // Offsets count from the start of the pack that has the stretch's first element.
  const int64_t start = group * reduction.length + first;
  const int skew = start % uint64_t{kPack};
  const int end = item < stretches.count
                      ? skew + clamp<int64_t>(reduction.length - first, 0, stretches.length)
                      : 0;
  const int readable =
      min<int64_t>(reduction.space.groups * reduction.length - (start - skew), INT32_MAX);

  auto state = State<Acc>::identity();
  JAX_OPS_ROLLED
  for (int at = lane * kPack; at < end; at += kPacks * stride) {
    uint32_t counts = ~0u >> (32 - kPacks * kPack);
    const auto below = [&](int limit, int pack) {
      return (1u << clamp(limit - (at + pack * stride), 0, +kPack)) - 1;
    };
    const int reach = at + (kPacks - 1) * stride + kPack;
    if (at < skew || reach > end) {
      counts = 0;
      unrolled<kPacks>([&](int pack) { counts |= below(end, pack) << pack * kPack; });
      counts &= ~below(skew, 0);
    }
    Acc values[kPacks * kPack];
    visit_element<Acc>(reduction.dtype, [&](auto element) {
      using Stored = Pack<decltype(element), Acc, kPack>;
      const char* from = reduction.x + (start - skew + at) * sizeof(element);
      Stored packs[kPacks];
      if (reach <= readable) {
        unrolled<kPacks>([&](int pack) {
          packs[pack] = at + pack * stride < end
                            ? Stored::load(from + pack * stride * sizeof(element))
                            : Stored{};
        });
      } else {
        unrolled<kPacks>([&](int pack) {
          packs[pack] =
              Stored::load(from + pack * stride * sizeof(element), counts >> pack * kPack);
        });
      }
      unrolled<kPacks * kPack>([&](int i) { values[i] = packs[i / kPack].widen()[i % kPack]; });
    });
    const int64_t place = first + at - skew;
    if (const RowView& where = vendor::first_argument(reduction).where; !kFields && where) {
      uint32_t kept = 0;
      JAX_OPS_ROLLED
      for (int pack = 0; pack < kPacks; ++pack) {
        const char* mask =
            where.at(vendor::first_argument(reduction).space, group, place + pack * stride);
        kept |= true_among<kPack>(counts >> pack * kPack & 0xff, mask, where.row_stride)
                << pack * kPack;
      }
      counts = kept;
    }
    add(state, fields, values, counts,
        [&](int i) { return static_cast<int>(place + i / kPack * stride + i % kPack); });
  }

  JAX_OPS_ROLLED
  for (uint32_t distance = 1; distance < stretches.lanes.value; distance *= 2)
    state.merge_with(fields, [&](auto own) { return from_lane(own, distance); });
  if (lane == 0 && item < stretches.count)
    store(vendor::first_argument(reduction), fields, state, item);
}

template <class Acc, uint32_t kFields>
constexpr int kColumns = sizeof(Acc) == 8 || !kFields ? 2 : 4;

// A thread takes a few neighbours in the rows of parts × inner, and goes down them.
template <class Acc, uint32_t kFields>
JAX_OPS_KERNEL(kThreads)
void down_columns(const JAX_OPS_IN_PLACE Reduction reduction, const int64_t threads_per_group) {
  constexpr int kWidth = kColumns<Acc, kFields>, kRows = 8;
  constexpr uint32_t kWhole = (1u << kWidth) - 1;
  const uint32_t fields = kFields ? kFields : reduction.wanted;
  const uint64_t thread = uint64_t{vendor::block_index()} * kThreads + vendor::thread_index();
  const int64_t group = thread / threads_per_group,
                column = (thread - group * threads_per_group) * kWidth;
  if (group >= reduction.space.groups) return;
  const int64_t pitch = vendor::per_thread(reduction.parts * reduction.inner),
                size = vendor::per_thread(reduction.length * reduction.inner);
  const int columns = min<int64_t>(pitch - column, kWidth);
  const bool is_aligned = (pitch | group * size) % kWidth == 0;

  State<Acc> states[kWidth];
  unrolled<kWidth>([&](int c) { states[c] = State<Acc>::identity(); });
  const Reduction& call = seldom_read(vendor::first_argument(reduction));
  int step = 0;
  JAX_OPS_ROLLED
  for (int64_t at = column; at < size; at += kRows * pitch, step += kRows) {
    uint32_t counts[kWidth];
    unrolled<kWidth>([&](int c) { counts[c] = (1u << kRows) - 1; });
    Acc values[kWidth][kRows];
    visit_element<Acc>(reduction.dtype, [&](auto element) {
      using Stored = Pack<decltype(element), Acc, kWidth>;
      const char* from = reduction.x + (group * size + at) * sizeof(element);
      const int64_t stride = vendor::per_thread(pitch * sizeof(element));
      Stored packs[kRows];
      if (is_aligned && at + (kRows - 1) * pitch + kWidth <= size) {
        unrolled<kRows>([&](int r) { packs[r] = Stored::load(from + r * stride); });
      } else {
        unrolled<kRows>([&](int r) {
          const uint32_t exists = (1u << clamp<int64_t>(size - at - r * pitch, 0, columns)) - 1;
          packs[r] = is_aligned && exists == kWhole ? Stored::load(from + r * stride)
                                                    : Stored::load(from + r * stride, exists);
          unrolled<kWidth>([&](int c) { counts[c] &= ~((~exists >> c & 1) << r); });
        });
      }
      unrolled<kRows>(
          [&](int r) { unrolled<kWidth>([&](int c) { values[c][r] = packs[r].widen()[c]; }); });
    });
    unrolled<kWidth>([&](int c) {
      if (!kFields && reduction.where) {
        const int64_t part = (column + c) / call.inner, inner = column + c - part * call.inner;
        const char* mask = call.where.at(call.space, group, step * call.parts + part);
        counts[c] = true_among<kRows>(counts[c], mask + inner * call.where_inner_stride,
                                      call.parts * call.where.row_stride);
      }
      add(states[c], fields, values[c], counts[c], [&](int r) { return step + r; });
    });
  }
  unrolled<kWidth>([&](int c) {
    if (c < columns)
      store(vendor::first_argument(reduction), fields, states[c], group * pitch + column + c);
  });
}

template <class Acc, uint32_t kFields>
void launch_for(const Reduction& reduction, Stream stream) {
  const int64_t groups = reduction.space.groups;
  if (reduction.inner > 1) {
    const int64_t threads = ceil_div(reduction.parts * reduction.inner, kColumns<Acc, kFields>);
    return vendor::launch(down_columns<Acc, kFields>,
                          {ceil_div(groups * threads, kThreads), kThreads}, stream, reduction,
                          threads);
  }
  const auto [lanes, takes_many_packs] = plan_rows(reduction, current_device());
  const int64_t count = groups * reduction.parts;
  require(count < INT32_MAX - kThreads, "too many rows for one launch");
  const Stretches stretches{Divisor::of(lanes), Divisor::of(reduction.parts),
                            static_cast<uint32_t>(count), static_cast<int>(reduction.stretch())};
  constexpr int kManyPacks = sizeof(Acc) == 8 ? 1 : 4;
  const auto kernel =
      takes_many_packs ? along_rows<Acc, kFields, kManyPacks> : along_rows<Acc, kFields, 1>;
  vendor::launch(kernel, {ceil_div(count * lanes, kThreads), kThreads}, stream, reduction,
                 stretches);
}

// Launches the first kernel that works out all that is wanted. The last of them takes any call.
template <uint32_t kFields, uint32_t... kOthers>
void launch_first_of(const Reduction& reduction, Stream stream) {
  if constexpr (kFields != 0) {
    if (reduction.where || reduction.wanted & ~kFields)
      return launch_first_of<kOthers...>(reduction, stream);
  }
  launch_for<float, kFields>(reduction, stream);
}

void launch(const Reduction& reduction, Stream stream) {
  if constexpr (build::kGpuHasFloat64) {
    if (reduction.dtype == DType::kFloat64) return launch_for<double, 0>(reduction, stream);
  }
  launch_first_of<bit(kSum) | bit(kSquares) | bit(kCount), bit(kMax), bit(kMax) | bit(kArgMax),
                  bit(kSum) | bit(kCount) | bit(kMean) | bit(kDeviations),
                  bit(kLevel) | bit(kExponentials), 0>(reduction, stream);
}

}  // namespace jax_ops::reduce
