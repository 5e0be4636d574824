#include "gpu/tile/team_layout.h"

#include <numeric>

#include "core/buffer.h"

namespace jax_ops::gpu {
namespace {

constexpr int kWalkRegisters = 128, kSweepRegisters = 64;
constexpr int kSmallTeamsBlock = 128;
// Up to this many warps, all writing to each other is quicker than merging each block first.
constexpr int kMaxClusterParts = 128;
// No block has more warps than that either.
static_assert(kMaxClusterParts <= 32 * kPartsPerLane, "the narrowest warp must merge them at once");

int64_t pack_elements(const RowWork& work) { return 16 / size_of(work.tile.wide); }

// Rows whose bytes are no multiple of 16 start at different places within a pack. They return to
// the same place after this many rows.
int64_t alignment_period(const RowWork& work) {
  return pack_elements(work) / std::gcd(work.width, pack_elements(work));
}

int64_t row_packs(const RowWork& work) {
  const int64_t pack = pack_elements(work);
  return ceil_div(work.width + pack - pack / alignment_period(work), pack);
}

int resident_threads(const Device& device, int registers) {
  return clamp(device.registers_per_multiprocessor / registers, 256,
               device.threads_per_multiprocessor);
}

// One way to cut a row among threads, and what follows from it.
struct Cut {
  int packs, threads;
  int64_t segments;
  bool is_clustered;
  int block;
  Exchange in_block, in_cluster;
  int stages_offset, shared_bytes;

  Cut(const RowWork& work, const Device& device, int packs, int64_t parts, int stages)
      : packs(packs) {
    const int64_t needed = ceil_div(row_packs(work), packs * parts);
    const bool shares_warp = needed <= device.lanes && parts == 1;
    threads = shares_warp ? ceil_power_of_two(needed) : round_up(needed, device.lanes);
    segments = ceil_div(row_packs(work), packs * threads);
    is_clustered =
        segments > 1 && segments <= kMaxClusterBlocks && device.resident_clusters[segments] > 0;
    block = shares_warp ? max(kSmallTeamsBlock, device.lanes) : threads;

    const auto exchange = [&](int64_t parts, int offset) {
      const int lanes = ceil_power_of_two(ceil_div(parts, kPartsPerLane));
      const int bytes = parts > 1 ? lanes * kPartsPerLane * kMaxReducerBytes : 0;
      return Exchange{static_cast<int>(parts), lanes, offset, bytes};
    };
    const int warps = ceil_div(threads, device.lanes);
    const bool skips_block = is_clustered && warps * segments <= kMaxClusterParts;
    in_block = exchange(skips_block ? 1 : warps, kMailboxesBytes);
    in_cluster = exchange(!is_clustered ? 0
                          : skips_block ? warps * segments
                                        : segments,
                          in_block.end());
    stages_offset = round_up(in_cluster.end(), 128);
    shared_bytes = stages_offset + stages * block * packs * pack_elements(work) * work.staged_bytes;
  }

  bool takes_two_passes() const { return segments > 1 && !is_clustered; }

  int64_t resident_rows(const Device& device, int registers) const {
    const int blocks = clamp(device.shared_per_multiprocessor / (shared_bytes + kDriverSharedBytes),
                             1, max(resident_threads(device, registers) / block, 1));
    if (is_clustered) return blocks * device.resident_clusters[segments];
    return max<int64_t>(blocks * device.multiprocessors * (block / threads) / segments, 1);
  }
};

// Whether a team's access would cover less than a cache line.
bool is_scattered(const Cut& cut) { return cut.threads * 16 < 128; }

// Where all the rows are in hand at once, only latency counts, and fewer packs have less.
bool is_small(const RowWork& work, const Device& device, const Cut& cut) {
  return work.groups * work.rows * cut.threads * cut.segments <= device.multiprocessors * 512;
}

// A step takes about as long however full the teams are, so the cut that holds most rows wins.
Cut choose_walk(const RowWork& work, const Device& device) {
  const int stages = device.has_async_copy ? kStages : 0, bytes = size_of(work.tile.wide);
  const int max_threads = min(device.max_walk_threads, resident_threads(device, kWalkRegisters));
  const auto narrowest = [&](int packs) {
    for (int threads = max_threads;; threads -= device.lanes) {
      const Cut cut(work, device, packs, ceil_div(row_packs(work), packs * threads), stages);
      if (cut.shared_bytes <= device.shared_per_block || threads <= device.lanes) return cut;
    }
  };
  const auto rows = [&](const Cut& cut) { return cut.resident_rows(device, kWalkRegisters); };

  Cut best = narrowest(work.tile.is_general() ? general_packs(bytes) : work.limits.of(bytes));
  while (!work.tile.is_general() && best.packs > 1) {
    const Cut fewer = narrowest(best.packs - 1);
    const bool is_better =
        rows(fewer) >= rows(best) || is_scattered(best) || is_small(work, device, fewer);
    if (fewer.segments > best.segments || !is_better) break;
    best = fewer;
  }
  // A cluster of small blocks may fill what one large block would leave of a multiprocessor.
  const Cut split(work, device, best.packs, best.segments + 1, stages);
  return split.is_clustered && best.threads > max_threads / 2 && rows(split) * 8 >= rows(best) * 9
             ? split
             : best;
}

// The cut that leaves the least of the threads' packs unused.
// Using more than `enough` of them gains nothing.
std::optional<Cut> choose_sweep(const RowWork& work, const Device& device, int max_threads,
                                double enough) {
  constexpr double kSpeed[] = {0, 0.7, 0.88, 1, 1};  // By packs, relative to the best.
  std::optional<Cut> best;
  double best_use = 0;
  for (const int packs : {3, 4, 2, 1}) {
    if (row_packs(work) > packs * max_threads) continue;
    const Cut cut(work, device, packs, 1, 0);
    const double capacity =
        1.0 * packs * device.multiprocessors * resident_threads(device, kSweepRegisters);
    const double use =
        kSpeed[packs] *
        min(cut.resident_rows(device, kSweepRegisters) * row_packs(work) / capacity, enough);
    const bool spreads = best && is_scattered(*best) && packs == 2;
    if (use > best_use || spreads || (best && packs < best->packs && is_small(work, device, cut))) {
      best = cut, best_use = use;
    }
  }
  return best;
}

// `resident` is how many rows the device holds at once.
int64_t choose_slots(const RowWork& work, const Cut& cut, int64_t resident) {
  const int64_t period = alignment_period(work);
  const int64_t limit = work.max_slots ? min(work.max_slots, work.rows) : work.rows;
  const auto allowed = [&](int64_t slots) {
    // A team's rows must all start at the same place within a pack.
    slots = min(slots, limit);
    return slots == work.rows ? slots : min(max(slots / period * period, period), work.rows);
  };
  // Short walks let the device even out its multiprocessors and keep its accesses in order, which
  // is worth up to a tenth. Cut packs and clusters make a team too slow to start for that.
  constexpr int kShortWalk = 8, kFewestWaves = 4, kMostWaves = 256;
  const bool is_cheap =
      work.starts_cheaply && work.tile.edges == Edges::kWholePacks && cut.segments == 1;
  if (is_cheap && work.groups * work.rows >= kFewestWaves * kShortWalk * resident)
    return min(ceil_div(work.rows, kShortWalk), ceil_div(kMostWaves * resident, work.groups));

  constexpr int kStartUpSteps = 2;
  const auto cost = [&](int64_t slots) {
    return ceil_div(work.groups * slots, resident) * (ceil_div(work.rows, slots) + kStartUpSteps);
  };
  int64_t best = allowed(resident / work.groups);
  for (int waves = 2; waves <= 8; ++waves) {
    const int64_t slots = allowed(waves * resident / work.groups);
    if (cost(slots) < cost(best)) best = slots;
  }
  return best;
}

TeamPlan lay_out(const RowWork& work, const Device& device, const Cut& cut, int64_t slots) {
  const int64_t teams = work.groups * slots * cut.segments, steps = ceil_div(work.rows, slots);
  require(teams < INT32_MAX - kSmallTeamsBlock && steps < INT32_MAX - kStages,
          "parameters may vary over fewer than 2^31 rows");
  TeamLayout layout{Divisor::of(cut.threads), Divisor::of(cut.segments), Divisor::of(slots)};
  layout.teams_per_block = cut.block / cut.threads;
  layout.steps = steps;
  layout.slots_in_last_step = work.rows - (steps - 1) * slots;
  layout.in_block = cut.in_block;
  layout.in_cluster = cut.in_cluster;
  layout.stages_offset = cut.stages_offset;
  layout.is_clustered = cut.is_clustered;

  TileChoice tile = work.tile;
  tile.packs = cut.packs;
  if (cut.takes_two_passes()) tile.edges = max(tile.edges, Edges::kCutPacks);
  const int cluster_blocks = cut.is_clustered ? cut.segments : 1;
  return {tile,
          layout,
          {ceil_div(teams, layout.teams_per_block), cut.block, cut.shared_bytes, cluster_blocks}};
}

bool is_aligned_alike(const RowView& view, const RowView& leader, const RowSpace& space, int pack) {
  const auto differs = [&](int64_t stride, int64_t leader_stride) {
    return (stride / size_of(view.dtype) - leader_stride / size_of(leader.dtype)) % pack != 0;
  };
  for (int axis = 0; axis < space.group_rank; ++axis) {
    if (differs(view.group_strides[axis], leader.group_strides[axis])) return false;
  }
  return !differs(view.row_stride, leader.row_stride) &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

}  // namespace

RowWork row_work(const RowSpace& space, std::initializer_list<Role> arrays, PackLimits limits) {
  const RowView& leader = arrays.begin()->view;
  RowWork work{space.groups, space.rows, space.width, 0, {leader.dtype, leader.dtype}, 0, limits};
  TileChoice& tile = work.tile;
  for (const auto& [view, is_wide, is_input] : arrays) {
    if (!view) continue;
    if (size_of(view.dtype) > size_of(tile.wide)) tile.wide = view.dtype;
    if (size_of(view.dtype) < size_of(tile.narrow)) tile.narrow = view.dtype;
    if (is_input) work.staged_bytes += size_of(view.dtype);
  }
  const bool is_mixed = tile.narrow == DType::kBFloat16 && tile.wide == DType::kFloat32;
  tile.edges = alignment_period(work) == 1 ? Edges::kWholePacks : Edges::kCutPacks;
  tile.generalize_if(tile.wide == DType::kFloat64 || (tile.narrow != tile.wide && !is_mixed));
  for (const auto& [view, is_wide, is_input] : arrays) {
    if (!view) continue;
    tile.generalize_if(view.dtype != (is_wide ? tile.wide : tile.narrow) ||
                       !is_aligned_alike(view, leader, space, pack_elements(work)));
  }
  return work;
}

TeamPlan plan_walk(const RowWork& work, const Device& device) {
  const Cut cut = choose_walk(work, device);
  return lay_out(work, device, cut,
                 choose_slots(work, cut, cut.resident_rows(device, kWalkRegisters)));
}

std::optional<TeamPlan> plan_sweep(const RowWork& work, const Device& device, int rows) {
  const int64_t slots = ceil_div(work.rows, rows);
  if (work.tile.edges != Edges::kWholePacks) return {};
  // With several rows to a team, a block that has a multiprocessor to itself leaves it idle too
  // long.
  const int max_threads =
      rows == 1 ? device.max_block_threads
                : min(device.max_block_threads, resident_threads(device, kSweepRegisters) / 2);
  const std::optional<Cut> cut = choose_sweep(work, device, max_threads, rows == 1 ? 0.75 : 1);
  // HIP counts a grid's threads in 32 bits.
  if (!cut || work.groups * slots * cut->threads > INT32_MAX - 2 * kSmallTeamsBlock) return {};
  return lay_out(work, device, *cut, slots);
}

std::optional<TeamPlan> plan_hold(const RowWork& work, const Device& device) {
  if (work.tile.edges != Edges::kWholePacks) return {};
  // Small blocks, so that some of a multiprocessor's are always loading.
  constexpr int64_t kBlockBytes = 32 << 10;
  const int64_t all = row_packs(work), rows = work.groups * work.rows;
  const int64_t pack_bytes = pack_elements(work) * work.staged_bytes;
  int64_t parts = min<int64_t>(ceil_div(all * pack_bytes, kBlockBytes), kMaxClusterBlocks);
  while (parts > 1 && !device.resident_clusters[parts]) --parts;
  const int64_t share = ceil_div(all, parts);
  if (share > kHeldPacks * device.max_walk_threads) return {};

  const int64_t to_fill = ceil_div(512 * device.multiprocessors, rows * parts);
  const int64_t wanted =
      min(max(max(ceil_div(share, kHeldPacks), to_fill), int64_t{8}), ceil_div(share, 2));
  const int64_t threads = min<int64_t>(ceil_power_of_two(wanted), device.max_walk_threads);
  const Cut cut(work, device, round_up(ceil_div(share, threads), 2), parts, 1);
  const bool fits = cut.shared_bytes <= device.shared_per_block && !cut.takes_two_passes();
  if (!fits || rows * cut.segments * cut.threads > INT32_MAX - 2 * kSmallTeamsBlock) return {};
  return lay_out(work, device, cut, work.rows);
}

}  // namespace jax_ops::gpu
