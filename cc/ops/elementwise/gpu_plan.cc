#include "ops/elementwise/gpu_plan.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/memo.h"

namespace jax_ops::elementwise {
namespace {

constexpr int kBanks = 32, kSectorBytes = 32, kTableBytes = 8;

// The number of threads, dividing the tile, that wastes the fewest lanes and has about 32 steps.
int workers_for(int elements, const gpu::Device& device) {
  const double ideal = max(elements / 32.0, 128.0);
  int best = 0;
  double least = INFINITY;
  for (int steps = 1; steps <= kMaxSteps; ++steps) {
    const int workers = elements / steps;
    if (elements % steps || workers > min(kMaxThreads, device.max_block_threads)) continue;
    const double work = round_up(workers, device.lanes) * round_up(steps, kStepsAtOnce / 2);
    const double cost = work * (1 + std::abs(std::log2(workers / ideal)) / 4);
    if (cost < least) least = cost, best = workers;
  }
  return best;
}

// At least what `lay_out` takes, with one pack of padding for each run.
int64_t shared_bytes(const Modes& modes, const Tile& tile) {
  int64_t bytes = sizeof(Corners);
  for (int array = 0; array < modes.arrays; ++array) {
    const Runs& runs = tile.runs[array];
    const int gap = array == kResult ? 0 : kPackBytes - min(runs.alignment, kPackBytes);
    bytes += runs.count * (runs.bytes + gap + kPackBytes + kTableBytes) + 4 * kPackBytes;
  }
  return bytes;
}

// In bytes moved. A run costs the sectors that it cuts, and a little more for opening a page.
Tile gpu_tile(const Modes& modes, const gpu::Device& device) {
  const int64_t share = modes.elements() / (4 * device.multiprocessors);
  // Fitted on an H200.
  constexpr double kPageCost = 48, kEdgeCost = 3, kAloneCost = 0.3, kTileCost = 2048;
  return choose_tile(
      modes, clamp<int64_t>(share, 1024, kMaxThreads * kMaxSteps), [&](const Tile& tile) -> double {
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
        const double blocks = max<int64_t>(device.shared_per_multiprocessor / (shared + 1024), 1);
        const double idle_lanes = 1 - 1.0 * workers / round_up(workers, device.lanes);
        return bytes * (1 + kAloneCost / (blocks * std::sqrt(blocks))) *
               (1 + idle_lanes / 2 + (workers < 128) / 4.0);
      });
}

// What is still free to choose once the tile is.
struct Arrangement {
  struct Factor {
    int mode, prime;
  };
  // The tile's extents as primes. The first `of_threads` are the digits of a thread's number.
  std::vector<Factor> factors;
  size_t of_threads = 0;
  int paddings[kTiledArrays][Image::kMaxDigits] = {};  // In packs.
};

Arrangement first_arrangement(const Modes& modes, const Tile& tile, int workers) {
  Arrangement found;
  for (int mode = 0; mode < modes.rank; ++mode) {
    for (int left = tile.extents[mode], prime = 2; left > 1; ++prime) {
      for (; left % prime == 0; left /= prime) {
        const bool is_for_threads = workers % prime == 0;
        found.factors.insert(
            is_for_threads ? found.factors.begin() + found.of_threads++ : found.factors.end(),
            {mode, prime});
        if (is_for_threads) workers /= prime;
      }
    }
  }
  return found;
}

using SharedStrides = uint32_t[kTiledArrays][kMaxModes];

void lay_out(GpuPlan& plan, SharedStrides& strides, const Modes& modes, const Tile& tile,
             const std::vector<int> (&orders)[kTiledArrays], const Arrangement& arrangement) {
  plan.shared_bytes = round_up(sizeof(Corners), kPackBytes);
  for (int array = 0; array < modes.arrays; ++array) {
    const Runs& runs = tile.runs[array];
    const int slack = kPackBytes - min(runs.alignment, kPackBytes);
    Image& image = plan.images[array] = {};
    image.runs = runs.count, image.run_bytes = runs.bytes;
    image.packs = ceil_div(runs.bytes + slack, kPackBytes);
    image.lanes = Divisor::of(ceil_div(image.packs, ceil_div(image.packs, plan.threads)));
    image.runs_at_once = plan.threads / image.lanes.value;
    image.last_safe_corner = -kPackBytes;
    image.is_whole_packs = !slack && runs.bytes % kPackBytes == 0;

    int64_t size = runs.bytes;
    for (size_t place = 0; place < orders[array].size(); ++place) {
      const int mode = orders[array][place], length = tile.extents[mode];
      const int64_t stride = modes.of[mode].strides[array];
      strides[array][mode] = stride;
      image.last_safe_corner += (modes.of[mode].extent - length) * stride;
      if (static_cast<int>(place) < runs.modes || length == 1) continue;
      // Whole packs are copied in, so an operand's runs must not share one.
      const int64_t least = size + (array == kResult ? 0 : slack);
      const uint32_t shared = least + ((stride - least) & (kPackBytes - 1)) +
                              kPackBytes * arrangement.paddings[array][image.digit_count];
      image.digits[image.digit_count++] = {Divisor::of(length), strides[array][mode] = shared,
                                           stride};
      size += (length - 1) * shared;
    }
    image.table = plan.shared_bytes;
    image.start = image.table + round_up(runs.count * kTableBytes, kPackBytes);
    plan.shared_bytes = image.start + round_up(slack + size, kPackBytes);
  }
}

void deal_out(GpuPlan& plan, const SharedStrides& strides, const Arrangement& arrangement) {
  int below[kMaxModes];  // The product of a mode's earlier factors.
  std::fill_n(below, kMaxModes, 1);
  plan.digit_count = 0, plan.steps = 1;
  for (size_t place = 0; place < arrangement.factors.size(); ++place) {
    const auto [mode, prime] = arrangement.factors[place];
    GpuPlan::Digit digit{Divisor::of(prime)};
    for (int array = 0; array < kTiledArrays; ++array)
      digit.strides[array] = strides[array][mode] * below[mode];
    below[mode] *= prime;
    if (place < arrangement.of_threads) {
      const bool continues = place > 0 && arrangement.factors[place - 1].mode == mode;
      if (continues) {
        Divisor& extent = plan.digits[plan.digit_count - 1].extent;
        extent = Divisor::of(extent.value * prime);
      } else {
        plan.digits[plan.digit_count++] = digit;
      }
      continue;
    }
    for (int array = 0; array < kTiledArrays; ++array) {
      uint32_t* offsets = plan.step_offsets[array];
      for (int step = plan.steps; step < plan.steps * prime; ++step)
        offsets[step] = offsets[step - plan.steps] + digit.strides[array];
    }
    plan.steps *= prime;
  }
  for (auto& offsets : plan.step_offsets)
    std::fill(offsets + plan.steps, offsets + kMaxSteps, offsets[plan.steps - 1]);
}

// Which elements a warp takes at once, and how the images are padded, decide the bank conflicts.
// No rule covers all extents, so this climbs from a first guess by small changes, seeded alike.
GpuPlan make_plan(const Modes& modes, const gpu::Device& device) {
  const Tile tile = gpu_tile(modes, device);
  std::vector<int> orders[kTiledArrays];
  for (int array = 0; array < modes.arrays; ++array) orders[array] = modes.order(array);
  GpuPlan plan{Grid::of(modes, tile)};
  plan.workers = workers_for(tile.elements, device);
  plan.threads = round_up(max(plan.workers, 64), device.lanes);

  const int64_t allowed = min<int64_t>(shared_bytes(modes, tile) * 9 / 8, device.shared_per_block);
  const auto conflicts_of = [&](const Arrangement& arrangement) -> double {
    SharedStrides strides = {};
    lay_out(plan, strides, modes, tile, orders, arrangement);
    deal_out(plan, strides, arrangement);
    if (plan.shared_bytes > allowed) return INFINITY;
    return bank_conflicts(plan, modes) + 0.5 * plan.shared_bytes / allowed;
  };
  Arrangement best = first_arrangement(modes, tile, plan.workers);
  double least = conflicts_of(best);
  std::minstd_rand random;
  const int attempts = best.of_threads ? clamp<int64_t>(modes.elements() >> 10, 16, 2000) : 0;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    Arrangement next = best;
    for (int changes = 1 + random() % 3; changes > 0; --changes) {
      const size_t near = random() % next.of_threads, far = random() % next.factors.size();
      const int array = random() % modes.arrays, digits = plan.images[array].digit_count;
      if (random() % 2 && digits) {
        const int digit = random() % digits;
        next.paddings[array][digit] = random() % (2 << random() % 3);
      } else if (far < next.of_threads || next.factors[near].prime == next.factors[far].prime) {
        std::swap(next.factors[near], next.factors[far]);
      }
    }
    if (const double conflicts = conflicts_of(next); conflicts <= least)
      least = conflicts, best = next;
  }
  conflicts_of(best);

  plan.wave =
      device.multiprocessors * clamp(device.shared_per_multiprocessor / (plan.shared_bytes + 1024),
                                     1, device.threads_per_multiprocessor / plan.threads);
  const bool cuts_sectors = tile.runs[kResult].alignment < kSectorBytes;
  plan.turns = clamp<int64_t>(plan.grid.tiles / (4 * plan.wave), 1, cuts_sectors ? 1 : 4);
  const uint32_t round = plan.wave * plan.turns;
  plan.blocks = plan.grid.tiles / round * plan.wave + min(plan.grid.tiles % round, plan.wave);
  return plan;
}

}  // namespace

double bank_conflicts(const GpuPlan& plan, const Modes& modes) {
  int turns = 0, least_turns = 0;
  for (int array = 0; array < modes.arrays; ++array) {
    const int words = max<int>(modes.element_bytes[array] / 4, 1), lanes = kBanks / words;
    for (int first = 0; first < min(plan.workers, 3 * kBanks); first += lanes, ++least_turns) {
      uint32_t seen[kBanks][kBanks];
      int counts[kBanks] = {};
      for (int thread = first; thread < min(first + lanes, plan.workers); ++thread) {
        uint32_t left = thread, offset = 0;
        for (int i = 0; left; ++i)
          offset += plan.digits[i].extent.take_digit(left) * plan.digits[i].strides[array];
        const uint32_t word = offset / 4, bank = word % kBanks;
        if (!std::count(seen[bank], seen[bank] + counts[bank], word))
          seen[bank][counts[bank]++] = word;
      }
      turns += *std::max_element(counts, counts + kBanks);
    }
  }
  return 1.0 * turns / least_turns;
}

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
