// Reductions along rows.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/collectives.h"
#include "ops/reduce/batches.h"

namespace jax_ops::reduce {

struct Stretches {
  Divisor lanes, parts;
  uint32_t count;
  int length;
};

constexpr int kPack = 8;

// 16-bit rows have so many values to a byte that they are bound by instructions. So batches in
// which every value counts have a loop of their own, with no masks and no places.
template <uint32_t kFields, int kPacks, class T>
JAX_OPS_DEVICE void add_whole_batches(State<float>& state, const T* from, int stride, int count) {
  using Stored = Pack<T, float, kPack>;
  JAX_OPS_ROLLED
  for (; count > 0; --count, from += kPacks * stride) {
    const auto packs = Fragment<Stored, kPacks>::generate([&](int pack) {
      return Stored::load(reinterpret_cast<const char*>(from + pack * stride));
    });
    auto batch = Fragment<float, kPacks * kPack>::generate(
        [&](int i) { return packs[i / kPack].widen()[i % kPack]; });
    add(state, kFields, batch.values, ~0u >> (32 - kPacks * kPack), [](int) { return 0; });
  }
}

// A few lanes, up to a warp, take a stretch of a row. They load whole packs, whatever its length,
// and leave out what is not theirs.
template <class Acc, uint32_t kFields, int kPacks>
JAX_OPS_KERNEL(kRowThreads)
void along_rows(const JAX_OPS_IN_PLACE Reduction reduction, const Stretches stretches) {
  const uint32_t fields = kFields ? kFields : reduction.wanted;
  uint32_t item = vendor::thread_index();
  const int lane = stretches.lanes.take_digit(item), stride = stretches.lanes.value * kPack;
  item += vendor::block_index() * stretches.lanes.divide(kRowThreads);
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
  // Where rows start inside packs, the first batch has values of the row before.
  const int batch = kPacks * stride, first_whole = reduction.length % kPack ? batch : 0;
  int whole = 0;
  if constexpr (kFields && !(kFields & bit(kArgMax)) && kPacks > 1) {
    if (size_of(reduction.dtype) == 2) {
      whole = stretches.lanes.divide(max(end - first_whole, 0) / (kPacks * kPack));
      visit_float<2>(reduction.dtype, [&](auto element) {
        const auto* x = reinterpret_cast<const decltype(element)*>(reduction.x) + (start - skew);
        add_whole_batches<kFields, kPacks>(state, x + first_whole + lane * kPack, stride, whole);
      });
    }
  }
  // The other batches are before and after those.
  const auto past_whole = [&](int at) {
    return at - lane * kPack == first_whole ? at + whole * batch : at;
  };
  JAX_OPS_ROLLED
  for (int at = past_whole(lane * kPack); at < end; at = past_whole(at + batch)) {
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

// A block copies its rows to shared memory as they lie, and then a thread takes a row.
template <uint32_t kFields>
JAX_OPS_KERNEL(kRowThreads)
void short_rows(const JAX_OPS_IN_PLACE Reduction reduction, const int block_rows) {
  const int length = reduction.length, row_bytes = length * size_of(reduction.dtype);
  const int64_t first = int64_t{vendor::block_index()} * block_rows;
  const int rows = min<int64_t>(reduction.space.groups - first, block_rows);
  const char* from = reduction.x + first * row_bytes;
  char* shared = vendor::shared_memory();
  int at = 16 * vendor::thread_index();
  JAX_OPS_ROLLED
  for (; at + 16 <= rows * row_bytes; at += 16 * kRowThreads) copy_pack(shared + at, from + at);
  if (const int left = rows * row_bytes - at; left > 0)
    Pack<Float16, float, 8>::load(from + at, (1u << left / 2) - 1).store(shared + at);
  await_packs();
  vendor::sync_block();

  JAX_OPS_ROLLED
  for (int row = vendor::thread_index(); row < rows; row += kRowThreads) {
    auto state = State<float>::identity();
    visit_float<4>(reduction.dtype, [&](auto element) {
      const auto* own = reinterpret_cast<const decltype(element)*>(shared + row * row_bytes);
      int done = 0;
      const auto value = [&](int i) { return widen<float>(own[done + i]); };
      JAX_OPS_ROLLED
      for (; done + 16 <= length; done += 16) add_all<16>(state, kFields, done, value);
      if (length & 8) add_all<8>(state, kFields, done, value), done += 8;
      if (length & 4) add_all<4>(state, kFields, done, value), done += 4;
      if (length & 2) add_all<2>(state, kFields, done, value), done += 2;
      if (length & 1) add_all<1>(state, kFields, done, value);
    });
    store(vendor::first_argument(reduction), kFields, state, first + row);
  }
}

void launch_along(const Reduction& reduction, Stream stream) {
  const RowsPlan plan = plan_rows(reduction, current_device());
  const int64_t count = reduction.space.groups * reduction.parts;
  require(count < INT32_MAX - kRowThreads, "too many rows for one launch");
  visit_work(reduction, [&](auto work) {
    using Acc = typename decltype(work)::Acc;
    constexpr uint32_t kFields = decltype(work)::kFields;
    if constexpr (kFields != 0) {
      if (const int rows = plan.short_rows) {
        const int bytes = rows * reduction.length * size_of(reduction.dtype);
        return vendor::launch(short_rows<kFields>, {ceil_div(count, rows), kRowThreads, bytes},
                              stream, reduction, rows);
      }
    }
    const Stretches stretches{Divisor::of(plan.lanes), Divisor::of(reduction.parts),
                              static_cast<uint32_t>(count), static_cast<int>(reduction.stretch())};
    constexpr int kManyPacks = sizeof(Acc) == 8 ? 1 : 4;
    const auto kernel =
        plan.takes_many_packs ? along_rows<Acc, kFields, kManyPacks> : along_rows<Acc, kFields, 1>;
    vendor::launch(kernel, {ceil_div(count * plan.lanes, kRowThreads), kRowThreads}, stream,
                   reduction, stretches);
  });
}

}  // namespace jax_ops::reduce
