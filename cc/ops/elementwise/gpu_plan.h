// How a GPU's block takes a tile through shared memory.
//
// Each array has an *image* there: its runs as they are, at strides that equal its own modulo 16.
// So whatever the extents, aligned packs of memory are aligned packs of the image, and an element's
// place in it is still a sum of strides.
#pragma once

#include "gpu/host/device.h"
#include "ops/elementwise/tiling.h"

namespace jax_ops::elementwise {

constexpr int kPackBytes = 16, kMaxThreads = 512, kMaxSteps = 64, kStepsAtOnce = 8;

struct Image {
  static constexpr int kMaxDigits = 10;

  // Of a run's number.
  struct Digit {
    Divisor extent;
    uint32_t shared_stride;
    int64_t stride;
  };

  int digit_count;
  Digit digits[kMaxDigits];
  uint32_t runs, run_bytes;
  uint32_t packs;  // The most that a run touches.
  Divisor lanes;   // How many threads share a run.
  uint32_t runs_at_once;
  int64_t last_safe_corner;  // Past it, a tile's last pack may reach beyond the array.
  uint8_t unit;              // Every run starts and ends at a multiple of it, up to a pack.
  uint32_t table, start;     // In shared memory: where each run is, and the image.
};

struct GpuPlan {
  // Of a thread's number.
  struct Digit {
    Divisor extent;
    uint32_t strides[kTiledArrays];
  };

  Grid grid;
  Image images[kTiledArrays];

  // An element's place in an image is its thread's offset plus its step's. The last step repeats
  // to the table's end.
  int workers, digit_count, steps;
  Digit digits[9];
  uint32_t step_offsets[kTiledArrays][kMaxSteps];

  int threads, shared_bytes;
  // A block takes `turns` tiles, `wave` apart, so that neighbours run at the same time.
  uint32_t turns, wave, blocks;
};

// At the start of shared memory: each array's offset for this tile and for the next.
using Corners = int64_t[2][kArrays];

const GpuPlan& gpu_plan(const Modes& modes, const gpu::Device& device);

}  // namespace jax_ops::elementwise
