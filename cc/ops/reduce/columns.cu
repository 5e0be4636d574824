// Reductions down columns.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "gpu/tile/seldom.h"
#include "ops/reduce/batches.h"

namespace jax_ops::reduce {

constexpr int kThreads = 256;

template <class Acc, uint32_t kFields>
constexpr int kColumns = sizeof(Acc) == 8 || !kFields ? 2 : 4;

// A thread's group, and the first of its `width` columns.
struct Start {
  int64_t group, column;

  JAX_OPS_DEVICE Start(uint32_t in_block, int64_t threads_per_group, int width) {
    const uint64_t thread = uint64_t{vendor::block_index()} * kThreads + in_block;
    group = thread / threads_per_group;
    column = (thread - group * threads_per_group) * width;
  }
};

// A thread takes a few neighbours in the rows of parts × inner, and goes down them. The bound
// leaves registers for three blocks.
template <class Acc, uint32_t kFields>
JAX_OPS_KERNEL(kFields ? min(3 * kThreads, vendor::kMaxBlockThreads) : kThreads)
void down_columns(const JAX_OPS_IN_PLACE Reduction reduction, const int64_t threads_per_group) {
  constexpr int kWidth = kColumns<Acc, kFields>, kRows = kFields ? 4 : 8;
  constexpr uint32_t kWhole = (1u << kWidth) - 1;
  const uint32_t fields = kFields ? kFields : reduction.wanted;
  const Start start(vendor::thread_index(), threads_per_group, kWidth);
  if (start.group >= reduction.space.groups) return;
  const int64_t pitch = vendor::per_thread(reduction.parts * reduction.inner),
                size = vendor::per_thread(reduction.length * reduction.inner);
  const bool is_aligned = (pitch | start.group * size) % kWidth == 0;

  State<Acc> states[kWidth];
  unrolled<kWidth>([&](int c) { states[c] = State<Acc>::identity(); });
  const Reduction& call = seldom_read(vendor::first_argument(reduction));
  int step = 0;
  int64_t at = start.column;
  if (kFields && is_aligned) {
    visit_element<Acc>(reduction.dtype, [&](auto element) {
      using Stored = Pack<decltype(element), Acc, kWidth>;
      constexpr int kBatch = 32 / sizeof(element), kAtOnce = min(kBatch, 8);
      const char* from = reduction.x + (start.group * size + at) * sizeof(element);
      JAX_OPS_ROLLED
      for (; at + (kBatch - 1) * pitch + kWidth <= size; at += kBatch * pitch, step += kBatch) {
        Stored packs[kBatch];
        unrolled<kBatch>(
            [&](int r) { packs[r] = Stored::load(from), from += pitch * sizeof(element); });
        unrolled<kBatch / kAtOnce * kWidth>([&](int i) {
          const int first = i / kWidth * kAtOnce, c = i % kWidth;
          add_all<kAtOnce>(states[c], fields, step + first,
                           [&](int r) { return packs[first + r].widen()[c]; });
        });
      }
    });
  }
  // The loop above has no registers to keep these in.
  const Start anew(thread_index_anew(), threads_per_group, kWidth);
  const int columns = min<int64_t>(pitch - anew.column, kWidth);
  // The last rows, or all of them if they are masked or not whole packs.
  JAX_OPS_ROLLED
  for (; at < size; at += kRows * pitch, step += kRows) {
    uint32_t counts[kWidth];
    unrolled<kWidth>([&](int c) { counts[c] = (1u << kRows) - 1; });
    Acc values[kWidth][kRows];
    visit_element<Acc>(reduction.dtype, [&](auto element) {
      using Stored = Pack<decltype(element), Acc, kWidth>;
      const char* from = reduction.x + (anew.group * size + at) * sizeof(element);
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
        const int64_t part = (anew.column + c) / call.inner,
                      inner = anew.column + c - part * call.inner;
        const char* mask = call.where.at(call.space, anew.group, step * call.parts + part);
        counts[c] = true_among<kRows>(counts[c], mask + inner * call.where_inner_stride,
                                      call.parts * call.where.row_stride);
      }
      add(states[c], fields, values[c], counts[c], [&](int r) { return step + r; });
    });
  }
  unrolled<kWidth>([&](int c) {
    if (c < columns)
      store(vendor::first_argument(reduction), fields, states[c],
            anew.group * pitch + anew.column + c);
  });
}

void launch_down(const Reduction& reduction, Stream stream) {
  visit_work(reduction, [&](auto work) {
    using Acc = typename decltype(work)::Acc;
    constexpr uint32_t kFields = decltype(work)::kFields;
    const int64_t threads = ceil_div(reduction.parts * reduction.inner, kColumns<Acc, kFields>);
    vendor::launch(down_columns<Acc, kFields>,
                   {ceil_div(reduction.space.groups * threads, kThreads), kThreads}, stream,
                   reduction, threads);
  });
}

}  // namespace jax_ops::reduce
