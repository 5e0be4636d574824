#include "ops/elementwise/gpu_plan.h"

#include <cmath>
#include <map>

#include "core/memo.h"
#include "ops/elementwise/arrangement.h"

namespace jax_ops::elementwise {
namespace {

constexpr int kSectorBytes = 32;

// Up to this factor, shared memory keeps up with global memory.
constexpr double kHarmlessConflicts = 1.5;
constexpr size_t kMostTries = 6;
constexpr int64_t kWorthRetrying = 1 << 22;

// In bytes moved. A run costs the sectors that it cuts, and a little more for opening a page.
double cost_of(const Tile& tile, const Modes& modes, const gpu::Device& device) {
  // Fitted on an H200.
  constexpr double kPageCost = 48, kEdgeCost = 3, kAloneCost = 0.3, kTileCost = 2048;
  const int64_t shared = shared_bytes(modes, tile);
  if (shared > device.shared_per_block) return INFINITY;
  double bytes = kTileCost;
  for (int array = 0; array < modes.arrays; ++array) {
    const Runs& runs = tile.runs[array];
    if (runs.count > 1 << Image::kMaxDigits) return INFINITY;
    const int cut = max(kSectorBytes - runs.alignment, 0);
    bytes += runs.count * (runs.bytes + kPageCost + cut * (array == kResult ? kEdgeCost : 1));
  }
  const int workers = workers_for(tile.elements, device);
  if (!workers) return INFINITY;
  // A block's loads overlap only the work of other blocks.
  const double blocks =
      max<int64_t>(device.shared_per_multiprocessor / (shared + gpu::kDriverSharedBytes), 1);
  const double idle_lanes = 1 - 1.0 * workers / round_up(workers, device.lanes);
  return bytes * (1 + kAloneCost / (blocks * std::sqrt(blocks))) *
         (1 + idle_lanes / 2 + (workers < 128) / 4.0);
}

// An image is padded only between runs, so against conflicts it may help to cut long ones.
GpuPlan arrange_with_cuts(const Modes& modes, const Tile& tile, const gpu::Device& device) {
  GpuPlan best = arrange(modes, tile, device);
  for (const int bytes : {512, 64}) {
    if (bank_conflicts(best, modes) <= kHarmlessConflicts) break;
    Tile cut = tile;
    bool differs = false;
    for (int array = 0; array < modes.arrays; ++array) {
      const Runs runs = runs_of(modes, modes.order(array), tile, array, bytes);
      if (runs.alignment < kSectorBytes || runs.bytes % kSectorBytes ||
          runs.count > 1 << Image::kMaxDigits)
        continue;
      differs |= runs.count != tile.runs[array].count, cut.runs[array] = runs;
    }
    if (!differs || shared_bytes(modes, cut) > device.shared_per_block) continue;
    const GpuPlan plan = arrange(modes, cut, device);
    if (bank_conflicts(plan, modes) < bank_conflicts(best, modes)) best = plan;
  }
  return best;
}

// A tile's conflicts are known only once it is arranged. If they spoil it, the next best is tried.
std::pair<Tile, GpuPlan> choose(const Modes& modes, const gpu::Device& device) {
  const int most = clamp<int64_t>(modes.elements() / (4 * device.multiprocessors), 1024,
                                  kMaxThreads * kMaxSteps);
  std::map<decltype(Tile::extents), std::pair<GpuPlan, double>> tried;
  for (;;) {
    const bool may_try = tried.size() < kMostTries;
    const Tile tile = choose_tile(modes, most, [&](const Tile& tile) -> double {
      const auto found = tried.find(tile.extents);
      if (found == tried.end()) return may_try ? cost_of(tile, modes, device) : INFINITY;
      return cost_of(tile, modes, device) * found->second.second;
    });
    if (tried.count(tile.extents)) return {tile, tried[tile.extents].first};
    const GpuPlan plan = arrange_with_cuts(modes, tile, device);
    const double excess = bank_conflicts(plan, modes) - kHarmlessConflicts;
    if (tried.empty() && (excess <= 0 || modes.elements() < kWorthRetrying)) return {tile, plan};
    tried[tile.extents] = {plan, 1 + max(excess, 0.0) / 8};
  }
}

GpuPlan make_plan(const Modes& modes, const gpu::Device& device) {
  auto [tile, plan] = choose(modes, device);
  // With three layouts, tiles share sectors along three axes, and a wave should be a cube of them.
  if (modes.arrays > 3) plan.grid.banded = clamp(plan.grid.rank - 1, 0, 2);
  plan.wave = device.multiprocessors * clamp(device.shared_per_multiprocessor /
                                                 (plan.shared_bytes + gpu::kDriverSharedBytes),
                                             1, device.threads_per_multiprocessor / plan.threads);
  // Blocks that take turns drift apart, and then write their halves of a sector too far apart.
  const Runs& result = tile.runs[kResult];
  const bool cuts_sectors = result.alignment < kSectorBytes && result.bytes < 1024 &&
                            plan.wave > static_cast<uint32_t>(device.multiprocessors);
  plan.turns = clamp<int64_t>(plan.grid.tiles / (4 * plan.wave), 1, cuts_sectors ? 1 : 4);
  const uint32_t round = plan.wave * plan.turns;
  plan.blocks = plan.grid.tiles / round * plan.wave + min(plan.grid.tiles % round, plan.wave);
  return plan;
}

}  // namespace

const GpuPlan& gpu_plan(const Modes& modes, const gpu::Device& device) {
  struct Key {
    Modes modes;
    gpu::Device device;
    int padding = 0;  // Keys are compared as bytes.
  };
  static Memo<Key, GpuPlan> plans;
  return plans.get({modes, device}, [&] { return make_plan(modes, device); });
}

}  // namespace jax_ops::elementwise
