#include "emulator/machine.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>

#include "core/buffer.h"

namespace jax_ops::emulator {

gpu::Device device{};
int profile_number = 0;
gpu::LaunchShape launch_shape{};
Thread* thread = nullptr;

namespace {

namespace context = boost::context::detail;

constexpr size_t kStackBytes = 256 << 10;
constexpr int kGuardBytes = 256;
constexpr char kPoison = -1;  // NaN in every float type, so that a read before a write shows.

struct Stack {
  const void* bottom;
  size_t bytes;
};

struct Fiber : Thread {
  Stack stack;
  context::fcontext_t context;
  const int64_t* counter = nullptr;
  int64_t awaited = 0;
  bool is_done = false;

  bool can_run() const { return !is_done && (!counter || *counter > awaited); }
};

const std::function<void()>* running_kernel;
context::fcontext_t scheduler;
Stack scheduler_stack;
const char* failure;

// AddressSanitizer has to be told whose stack is in use.
void leave_for([[maybe_unused]] const Stack& stack) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, stack.bottom, stack.bytes);
#endif
}

Stack arrive() {
  Stack left{};
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &left.bottom, &left.bytes);
#endif
  return left;
}

void yield() {
  leave_for(scheduler_stack);
  scheduler = context::jump_fcontext(scheduler, nullptr).fctx;
  scheduler_stack = arrive();
}

void enter(context::transfer_t from) {
  scheduler = from.fctx;
  scheduler_stack = arrive();
  (*running_kernel)();
  if (!thread->copies.empty()) fail("a thread ended with copies in flight");
  static_cast<Fiber*>(thread)->is_done = true;
  yield();
}

void resume(Fiber& fiber) {
  thread = &fiber;
  fiber.counter = nullptr;
  leave_for(fiber.stack);
  fiber.context = context::jump_fcontext(fiber.context, nullptr).fctx;
  arrive();
  if (failure) throw std::runtime_error(failure);
}

void start(Fiber& fiber, size_t number) {
  static std::vector<char*> stacks;
  if (number == stacks.size()) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(memory != MAP_FAILED, "no memory for a fiber");
    stacks.push_back(static_cast<char*>(memory));
  }
  ASAN_UNPOISON_MEMORY_REGION(stacks[number] + kStackBytes - (32 << 10), 32 << 10);
  fiber.stack = {stacks[number], kStackBytes};
  // Staggered, or the tops of all the stacks would share a few sets of the cache.
  const size_t bytes = kStackBytes - number % 128 * 64;
  fiber.context = context::make_fcontext(stacks[number] + bytes, bytes, enter);
}

// Each warp runs as far as it can before the next one starts, which is what exposes a missing
// barrier. Odd clusters take their warps in the other order.
void run_to_end(std::vector<Fiber>& fibers, bool backwards) {
  const size_t warps = fibers.size() / device.lanes;
  for (bool progressed = true; progressed;) {
    progressed = false;
    for (size_t turn = 0; turn < warps; ++turn) {
      Fiber* lanes = &fibers[(backwards ? warps - 1 - turn : turn) * device.lanes];
      for (bool ran = true; ran;) {
        ran = false;
        for (Fiber* lane = lanes; lane < lanes + device.lanes; ++lane) {
          if (lane->can_run()) resume(*lane), ran = progressed = true;
        }
      }
    }
  }
  for (const Fiber& fiber : fibers) {
    require(fiber.is_done, "deadlock: some threads never reach a barrier or shuffle");
  }
}

void run_cluster(int64_t cluster) {
  const gpu::LaunchShape& shape = launch_shape;
  const size_t bytes = round_up(shape.shared_bytes + kGuardBytes, 1024);
  std::vector<std::unique_ptr<char, decltype(&std::free)>> memories;
  std::vector<Block> blocks;
  for (int rank = 0; rank < shape.cluster_blocks; ++rank) {
    char* shared =
        memories.emplace_back(static_cast<char*>(std::aligned_alloc(1024, bytes)), std::free).get();
    std::memset(shared, kPoison, bytes);
    ASAN_POISON_MEMORY_REGION(shared + shape.shared_bytes, bytes - shape.shared_bytes);
    const Warp warp{{}, std::vector<uint32_t>(2 * device.lanes)};
    blocks.push_back({cluster * shape.cluster_blocks + rank,
                      rank,
                      shared,
                      {},
                      {},
                      std::vector<Warp>(shape.threads / device.lanes, warp)});
  }

  std::vector<Fiber> fibers(blocks.size() * shape.threads);
  for (size_t i = 0; i < fibers.size(); ++i) {
    fibers[i].index = i % shape.threads;
    fibers[i].block = &blocks[i / shape.threads];
    start(fibers[i], i);
  }
  run_to_end(fibers, cluster % 2);

  for (const Block& block : blocks) {
    ASAN_UNPOISON_MEMORY_REGION(block.shared, bytes);
    for (size_t i = shape.shared_bytes; i < bytes; ++i) {
      require(block.shared[i] == kPoison, "a write past the end of shared memory");
    }
  }
}

}  // namespace

void launch(const gpu::LaunchShape& shape, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  require(0 < shape.blocks && shape.blocks <= INT32_MAX, "refused: the grid's size");
  require(0 < shape.threads && shape.threads <= device.max_block_threads,
          "refused: the block's size");
  require(shape.threads % device.lanes == 0, "refused: a block with part of a warp");
  require(shape.shared_bytes <= device.shared_per_block, "refused: too much shared memory");
  require(shape.cluster_blocks == 1 || (shape.cluster_blocks <= gpu::kMaxClusterBlocks &&
                                        shape.blocks % shape.cluster_blocks == 0 &&
                                        device.resident_clusters[shape.cluster_blocks] > 0),
          "refused: the cluster's size");
  launch_shape = shape;
  running_kernel = &kernel;
  failure = nullptr;
  // Last first, so that nothing comes to rely on the order of the blocks.
  for (int64_t cluster = shape.blocks / shape.cluster_blocks; cluster-- > 0;) run_cluster(cluster);
}

void wait_until_past(const int64_t& counter, int64_t value) {
  if (counter > value) return;
  static_cast<Fiber*>(thread)->counter = &counter;
  static_cast<Fiber*>(thread)->awaited = value;
  yield();
}

void arrive_and_wait(Barrier& barrier, int threads) {
  if (++barrier.arrived < threads) return wait_until_past(barrier.phase, barrier.phase);
  barrier.arrived = 0;
  ++barrier.phase;
}

void fail(const char* why) {
  failure = why;
  yield();
  std::abort();  // The scheduler never resumes a fiber that failed.
}

}  // namespace jax_ops::emulator

// Tests call this through ctypes.
extern "C" [[gnu::visibility("default")]] void jax_ops_emulate(const jax_ops::gpu::Device* device) {
  jax_ops::emulator::device = *device;
  ++jax_ops::emulator::profile_number;
}
