// Adds up the partial rows that a kernel's teams left, one for each slot, in a fixed order.
#pragma once

#include "core/reducers.h"
#include "gpu/device/pack.h"
#include "gpu/tile/team_layout.h"

namespace jax_ops::gpu {

namespace detail {

constexpr int kSumColumns = 32;
constexpr int kSumRows = 8;

// A block sums every `parts`-th slot of kSumColumns columns. With one part it writes the result;
// with more, it overwrites the first slot that it read, for a second launch to finish.
template <class Acc>
JAX_OPS_KERNEL(kSumColumns* kSumRows)
void sum_slots(const JAX_OPS_IN_PLACE RowSpace space, const JAX_OPS_IN_PLACE SlotSums sums,
               int64_t slots, uint32_t parts) {
  const int across = vendor::thread_index() % kSumColumns,
            down = vendor::thread_index() / kSumColumns;
  const uint32_t strips = ceil_div(space.width, kSumColumns);
  uint32_t block = vendor::block_index();
  const int64_t column = int64_t{block % strips} * kSumColumns + across;
  block /= strips;
  const int64_t part = block % parts;
  const uint32_t group = block / parts;
  const bool exists = column < space.width;

  Acc* slot_zero[kMaxSlotSums];
  Sums<Acc, kMaxSlotSums> total{};
  JAX_OPS_UNROLL
  for (int i = 0; i < kMaxSlotSums; ++i) {
    if (i >= sums.count) break;
    slot_zero[i] = reinterpret_cast<Acc*>(sums.partials[i].at(space, group, 0)) + column;
  }
  for (int64_t slot = part + down * parts; exists && slot < slots; slot += 4 * kSumRows * parts) {
    JAX_OPS_UNROLL
    for (int ahead = 0; ahead < 4; ++ahead) {  // Several loads in flight.
      const int64_t at = slot + ahead * kSumRows * parts;
      JAX_OPS_UNROLL
      for (int i = 0; i < kMaxSlotSums; ++i) {
        total.of[i] += i < sums.count && at < slots ? slot_zero[i][at * space.width] : 0;
      }
    }
  }

  auto* shared = reinterpret_cast<Sums<Acc, kMaxSlotSums>*>(vendor::shared_memory());
  shared[vendor::thread_index()] = total;
  vendor::sync_block();
  if (down != 0 || !exists) return;
  for (int row = 1; row < kSumRows; ++row) total.merge(shared[row * kSumColumns + across]);

  JAX_OPS_UNROLL
  for (int i = 0; i < kMaxSlotSums; ++i) {
    if (i >= sums.count) break;
    if (parts > 1) {
      slot_zero[i][part * space.width] = total.of[i];
      continue;
    }
    const RowView& result = sums.results[i];
    visit_float<sizeof(Acc)>(result.dtype, [&](auto element) {
      char* to = result.at(space, group, 0) + column * sizeof(element);
      Pack<decltype(element), Acc, 2>::round({total.of[i], 0}).store(to, 0b01);
    });
  }
}

}  // namespace detail

template <class Acc>
void launch_sum_slots(const RowSpace& space, const SlotSums& sums, int64_t slots, Stream stream) {
  constexpr int kThreads = detail::kSumColumns * detail::kSumRows;
  const int64_t strips = space.groups * ceil_div(space.width, detail::kSumColumns);
  const auto run = [&](int64_t slots, uint32_t parts) {
    const LaunchShape shape{strips * parts, kThreads, kThreads * kMaxSlotSums * sizeof(Acc)};
    vendor::launch(detail::sum_slots<Acc>, shape, stream, space, sums, slots, parts);
  };
  // Narrow rows have thousands of slots and few columns: too few blocks without a first round.
  if (slots > 256) {
    const int64_t parts = min<int64_t>(slots / 64, 256);
    run(slots, parts);
    slots = parts;
  }
  run(slots, 1);
}

}  // namespace jax_ops::gpu
