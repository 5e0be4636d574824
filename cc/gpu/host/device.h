// The GPU as host code sees it, with no maker's headers.
#pragma once

#include "core/portable.h"

namespace jax_ops::gpu {

using Stream = struct OpaqueStream*;

constexpr int kMaxClusterBlocks = 16;
constexpr int kDriverSharedBytes = 1024;  // Of each block.

// Shared memory is in bytes.
struct Device {
  int lanes;
  int multiprocessors;
  int max_block_threads;
  int max_walk_threads;  // What the kernels that need the most registers were compiled for.
  int threads_per_multiprocessor;
  int registers_per_multiprocessor;
  int shared_per_block;
  int shared_per_multiprocessor;
  int has_async_copy;
  int has_warpgroups;  // wgmma, with kernels for it in this build.
  // How many clusters of each size fit at once, at one block to a multiprocessor.
  int resident_clusters[kMaxClusterBlocks + 1];
};

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// A dense array of matrices.
struct Matrices {
  char* data;
  int element_bytes;
  int64_t count, rows, columns;
  int64_t interleaved = 0;  // If not 0, the array is count × rows × interleaved × columns.
};

// The calling thread's device.
Device current_device();

// Hides what only Hopper has from the plans, so that tests reach the other paths.
void use_portable_paths(bool portable);
bool uses_portable_paths();

// As CUDA numbers them: 12080 is 12.8. The driver's is 0 if there is none, and both are 0 where the
// runtime comes with the driver.
struct Versions {
  int driver, toolkit;
};

// It starts no device.
Versions versions();

}  // namespace jax_ops::gpu
