#include "ops/elementwise/arrangement.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace jax_ops::elementwise {
namespace {

constexpr int kBanks = 32, kLineBytes = 128, kTableBytes = 8;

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
    const int64_t offsets = runs.alignment | runs.bytes | kPackBytes;
    image.unit = offsets & -offsets;
    image.last_safe_corner = -kPackBytes;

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
    image.start = round_up(image.table + runs.count * kTableBytes, kLineBytes);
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

}  // namespace

int workers_for(int elements, const gpu::Device& device) {
  const double ideal = max(elements / 32.0, 128.0);
  int best = 0;
  double least = INFINITY;
  for (int steps = 1; steps <= kMaxSteps; ++steps) {
    const int workers = elements / steps;
    if (elements % steps || workers > min(kMaxThreads, device.max_block_threads)) continue;
    const double work = round_up(workers, device.lanes) * round_up(steps, kStepsAtOnce);
    const double cost = work * (1 + std::abs(std::log2(workers / ideal)) / 4);
    if (cost < least) least = cost, best = workers;
  }
  return best;
}

int64_t shared_bytes(const Modes& modes, const Tile& tile) {
  int64_t bytes = sizeof(Corners);
  for (int array = 0; array < modes.arrays; ++array) {
    const Runs& runs = tile.runs[array];
    const int gap = array == kResult ? 0 : kPackBytes - min(runs.alignment, kPackBytes);
    bytes +=
        runs.count * (runs.bytes + gap + kPackBytes + kTableBytes) + kLineBytes + 2 * kPackBytes;
  }
  return bytes;
}

// Which elements a warp takes at once, and how the images are padded, decide the bank conflicts.
// No rule covers all extents, so this climbs from a first guess by small changes, seeded alike.
GpuPlan arrange(const Modes& modes, const Tile& tile, const gpu::Device& device) {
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
  return plan;
}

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

}  // namespace jax_ops::elementwise
