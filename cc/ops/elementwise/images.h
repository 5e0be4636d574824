// A block's copies between arrays and their images, by aligned packs, and its walk over tiles.
#pragma once

#include "gpu/device/pack.h"
#include "ops/elementwise/gpu_plan.h"

namespace jax_ops::elementwise {

struct Launch {
  Formula formula;
  GpuPlan plan;
};

class ImageCopies {
  using Bytes = gpu::Pack<float, float, kPackBytes / 4>;

 public:
  // A run's entry in the table is its offset in the array, and above that its offset in the image.
  static constexpr int kGlobalBits = 44;

  JAX_OPS_DEVICE ImageCopies(const Launch& launch, int array)
      : image_(launch.plan.images[array]), data_(launch.formula.data[array]) {}

  JAX_OPS_DEVICE void fill_table() const {
    each(image_.runs, [&](uint32_t run) {
      uint64_t entry = 0;
      uint32_t left = run;
      JAX_OPS_ROLLED
      for (int i = 0; i < image_.digit_count; ++i) {
        const Image::Digit& digit = image_.digits[i];
        entry += digit.extent.take_digit(left) *
                 (uint64_t{digit.shared_stride} << kGlobalBits | digit.stride);
      }
      table()[run] = entry;
    });
  }

  // Where the tile at `corner` has its first element.
  JAX_OPS_DEVICE uint32_t origin(int64_t corner) const {
    return image_.start + corner % uint64_t{kPackBytes};
  }

  JAX_OPS_DEVICE void fetch(int64_t corner) const {
    const auto whole = [](char* shared, const char* global, int) {
      gpu::copy_pack(shared, global);
    };
    if (image_.unit == kPackBytes) return each_pack<false, 4>(corner, whole);
    const int end = image_.run_bytes;
    if (corner <= image_.last_safe_corner) {
      return each_pack<true, 4>(corner, [&](char* shared, const char* global, int first) {
        if (first < end) whole(shared, global, first);
      });
    }
    each_pack<true, 1>(corner, [&](char* shared, const char* global, int first) {
      if (first + kPackBytes <= end) return whole(shared, global, first);
      JAX_OPS_ROLLED
      for (int byte = 0; first + byte < end; ++byte) shared[byte] = global[byte];
    });
  }

  JAX_OPS_DEVICE void store(int64_t corner) const {
    const auto whole = [](const char* shared, char* global, int) {
      Bytes::load(shared).store(global);
    };
    if (image_.unit == kPackBytes) return each_pack<false, 4>(corner, whole);
    const int last = static_cast<int>(image_.run_bytes) - kPackBytes;
    each_pack<true, 4>(corner, [&](const char* shared, char* global, int first) {
      if (0 <= first && first <= last) whole(shared, global, first);
    });
    image_.unit == 1   ? store_edges<uint8_t>(corner)
    : image_.unit == 2 ? store_edges<uint16_t>(corner)
    : image_.unit == 4 ? store_edges<uint32_t>(corner)
                       : store_edges<uint64_t>(corner);
  }

 private:
  // From the start of the pack that has its first byte.
  struct Run {
    char *shared, *global;
    int skew;
  };

  JAX_OPS_DEVICE uint64_t* table() const {
    return reinterpret_cast<uint64_t*>(gpu::vendor::shared_memory() + image_.table);
  }

  template <bool kMaySkew>
  JAX_OPS_DEVICE static Run run_at(uint32_t shared, char* global, uint64_t entry) {
    const uint32_t place = shared + static_cast<uint32_t>(entry >> kGlobalBits);
    const uint32_t skew = kMaySkew ? place % kPackBytes : 0;
    return {gpu::vendor::shared_memory() + (place - skew),
            global + entry % (uint64_t{1} << kGlobalBits) - skew, static_cast<int>(skew)};
  }

  template <class Use>
  JAX_OPS_DEVICE static void each(uint32_t count, Use use) {
    JAX_OPS_ROLLED
    for (uint32_t i = gpu::vendor::thread_index(); i < count; i += gpu::vendor::block_threads())
      use(i);
  }

  // `use` is told where in its run the pack starts, which is before it for a skewed run's first.
  template <bool kMaySkew, int kAtOnce, class Use>
  JAX_OPS_DEVICE void each_pack(int64_t corner, Use use) const {
    uint32_t first_run = gpu::vendor::thread_index(), pack = image_.lanes.take_digit(first_run);
    const uint32_t step = image_.runs_at_once, runs = first_run < step ? image_.runs : 0;
    JAX_OPS_ROLLED
    for (; pack < image_.packs; pack += image_.lanes.value) {
      const uint32_t byte = kPackBytes * pack, shared = origin(corner) + byte;
      char* const global = data_ + corner + byte;
      const auto use_run = [&](uint64_t entry) {
        const Run run = run_at<kMaySkew>(shared, global, entry);
        use(run.shared, run.global, static_cast<int>(byte) - run.skew);
      };
      uint32_t number = first_run;
      JAX_OPS_ROLLED
      for (; kAtOnce > 1 && number + (kAtOnce - 1) * step < runs; number += kAtOnce * step) {
        uint64_t entries[kAtOnce];
        gpu::unrolled<kAtOnce>([&](int i) { entries[i] = table()[number + i * step]; });
        gpu::unrolled<kAtOnce>([&](int i) { use_run(entries[i]); });
      }
      JAX_OPS_ROLLED
      for (; number < runs; number += step) use_run(table()[number]);
    }
  }

  // Neighbouring threads take a run's first and last pack, so each is one request to the cache.
  template <class Unit>
  JAX_OPS_DEVICE void store_edges(int64_t corner) const {
    constexpr uint32_t kThreads = 2 * kPackBytes / sizeof(Unit);
    each(image_.runs * kThreads, [&](uint32_t i) {
      const Run run = run_at<true>(origin(corner), data_ + corner, table()[i / kThreads]);
      const int byte = i % kThreads * sizeof(Unit), end = run.skew + image_.run_bytes;
      const int at = byte < kPackBytes ? byte : (end & -kPackBytes) + byte - kPackBytes;
      if (run.skew <= at && at < end && (byte >= kPackBytes || run.skew))
        *reinterpret_cast<Unit*>(run.global + at) = *reinterpret_cast<const Unit*>(run.shared + at);
    });
  }

  const Image& image_;
  char* data_;
};

// One thread's elements of the images.
struct Elements {
  const GpuPlan& plan;
  uint32_t own[kTiledArrays];

  // Registers cannot be indexed, so an array that is only known at run time is selected.
  JAX_OPS_DEVICE uint32_t first(int array) const {
    uint32_t found = 0;
    gpu::unrolled<kTiledArrays>([&](int i) { found |= own[i] * (array == i); });
    return found;
  }

  template <class T>
  JAX_OPS_DEVICE T& at(int array, int step) const {
    return *reinterpret_cast<T*>(gpu::vendor::shared_memory() + first(array) +
                                 plan.step_offsets[array][step]);
  }
};

// Calls `compute(elements, scales)` for each of the block's tiles, between its loads and its
// stores. kTerms is 0 if only the formula knows how many there are.
template <int kTerms, class Compute>
JAX_OPS_DEVICE void walk_tiles(const Launch& launch, Compute compute) {
  using namespace gpu;
  const GpuPlan& plan = launch.plan;
  constexpr int kUsed = kTerms ? 1 + kTerms : kTiledArrays;
  const auto each_array = [&](int from, auto use) {
    JAX_OPS_ROLLED
    for (int array = from; array <= (kTerms ? kTerms : launch.formula.terms); ++array)
      use(array, ImageCopies(vendor::first_argument(launch), array));
  };
  Corners& corners = *reinterpret_cast<Corners*>(vendor::shared_memory());
  const int thread = vendor::thread_index();
  const auto locate = [&](uint32_t tile, int side) {
    if (thread < kArrays) corners[side][thread] = plan.grid.offset(thread, tile);
  };
  const auto fetch = [&](int side) {
    each_array(1, [&](int array, ImageCopies copies) { copies.fetch(corners[side][array]); });
    if (vendor::has_async_copy()) vendor::commit_copies();
  };

  const uint32_t block = vendor::block_index();
  uint32_t tile = block + (plan.turns > 1 ? block / plan.wave * plan.wave * (plan.turns - 1) : 0);
  const uint32_t end = min(tile + plan.turns * plan.wave, plan.grid.tiles);
  locate(tile, 0);
  each_array(0, [](int, ImageCopies copies) { copies.fill_table(); });
  vendor::sync_block();
  fetch(0);

  // Threads past the last worker repeat the first ones' elements, which costs less than a branch.
  uint32_t offsets[kUsed] = {}, left = thread;
  JAX_OPS_ROLLED
  for (int i = 0; i < plan.digit_count; ++i) {
    const uint32_t digit = plan.digits[i].extent.take_digit(left);
    unrolled<kUsed>([&](int array) { offsets[array] += digit * plan.digits[i].strides[array]; });
  }

  JAX_OPS_ROLLED
  for (int side = 0; tile < end; side ^= 1) {
    tile += plan.wave;
    if (tile < end) locate(tile, side ^ 1);
    if (vendor::has_async_copy()) vendor::wait_copies<0>();
    vendor::sync_block();  // The operands are in, and the last result is out.
    const int64_t* corner = corners[side];
    Elements elements{vendor::first_argument(launch).plan};
    unrolled<kUsed>([&](int array) {
      elements.own[array] = offsets[array] + ImageCopies(launch, array).origin(corner[array]);
    });
    compute(elements, launch.formula.data[kScales] + corner[kScales]);
    const int64_t result_corner = corner[kResult];  // The next turn overwrites it.
    vendor::sync_block();
    if (tile < end) fetch(side ^ 1);
    ImageCopies(vendor::first_argument(launch), kResult).store(result_corner);
  }
}

}  // namespace jax_ops::elementwise
