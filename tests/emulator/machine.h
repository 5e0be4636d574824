// A GPU on the host: one fiber for each thread, and a device profile that the test chooses.
#pragma once

#include <functional>
#include <vector>

#include "gpu/host/device.h"

// Kernels that are compiled at run time link against these.
#pragma GCC visibility push(default)
namespace jax_ops::emulator {

struct Block;

struct Copy {
  char* to;
  const char* from;
  int present, bytes;
  int64_t group;
};

struct Thread {
  int index;
  Block* block;
  std::vector<Copy> copies;  // Started, and not yet waited for.
  int64_t committed_groups = 0;
};

struct Barrier {
  int arrived = 0;
  int64_t phase = 0;
};

struct Warp {
  Barrier barrier;
  std::vector<uint32_t> words;  // Two for each lane, used in turn.
};

struct Block {
  int64_t index;
  int rank;  // In its cluster, whose blocks are neighbours in memory.
  char* shared;
  Barrier barrier, cluster_barrier;
  std::vector<Warp> warps;
};

extern gpu::Device device;
extern int profile_number;
extern gpu::LaunchShape launch_shape;
extern Thread* thread;  // The one that is running.

// Runs `kernel` in every thread, or throws what the device would refuse or the kernel did wrong.
void launch(const gpu::LaunchShape& shape, const std::function<void()>& kernel);

// For kernels: gives way to other threads until `counter` has passed `value`.
void wait_until_past(const int64_t& counter, int64_t value);
void arrive_and_wait(Barrier& barrier, int threads);
[[noreturn]] void fail(const char* why);

}  // namespace jax_ops::emulator
#pragma GCC visibility pop
