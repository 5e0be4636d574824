// The vendor header of the emulated GPU.
#pragma once

#define JAX_OPS_SHARED inline
#define JAX_OPS_DEVICE inline
#define JAX_OPS_KERNEL(max_threads)
#define JAX_OPS_IN_PLACE
#define JAX_OPS_ENTRY(threads, blocks, Arguments) void jax_ops_kernel(const Arguments& arguments)
#define JAX_OPS_UNROLL
#define JAX_OPS_ROLLED
#define JAX_OPS_LOADS_KERNELS

#include <dlfcn.h>
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "core/buffer.h"
#include "core/float8.h"
#include "emulator/machine.h"
#include "gpu/device/no_matrix.h"

#define JAX_OPS_ISA baseline
#include "cpu/simd.h"

namespace jax_ops::gpu::vendor {

constexpr int kMaxBlockThreads = 4096, kMaxWalkThreads = 4096;

inline int lanes() { return emulator::device.lanes; }
inline int thread_index() { return emulator::thread->index; }
inline int block_threads() { return emulator::launch_shape.threads; }
inline uint32_t block_index() { return emulator::thread->block->index; }
inline char* shared_memory() { return emulator::thread->block->shared; }
inline void sync_block() { arrive_and_wait(emulator::thread->block->barrier, block_threads()); }

// Every lane's word, once the whole warp has given its own.
inline const uint32_t* exchange(uint32_t word) {
  emulator::Warp& warp = emulator::thread->block->warps[thread_index() / lanes()];
  uint32_t* words = &warp.words[warp.barrier.phase % 2 * lanes()];
  words[thread_index() % lanes()] = word;
  arrive_and_wait(warp.barrier, lanes());
  return words;
}

inline uint32_t shuffle_xor(uint32_t word, int mask) {
  if (mask >= lanes()) emulator::fail("a shuffle reaches outside the warp");
  return exchange(word)[(thread_index() % lanes()) ^ mask];
}

inline bool any_lane(bool holds) {
  const uint32_t* words = exchange(holds);
  return std::count(words, words + lanes(), 1u) > 0;
}

template <class Pack>
Pack load_once(const char* from) {
  return Pack::load(from);
}

template <class Pack>
void store_once(char* to, const Pack& pack) {
  pack.store(to);
}

inline int64_t per_thread(int64_t value) { return value; }

template <class T>
const T& first_argument(const T& argument) {
  return argument;
}
inline void obscure(uint32_t&) {}
inline void keep_order() {}
inline void atomic_add(int64_t* to, int64_t amount) {
  __atomic_fetch_add(to, amount, __ATOMIC_RELAXED);
}
inline int bit_width(uint32_t word) { return word ? 32 - __builtin_clz(word) : 0; }
inline int count_ones(uint32_t word) { return __builtin_popcount(word); }
inline float inverse_sqrt(float value) { return 1 / std::sqrt(value); }
inline double inverse_sqrt(double value) { return 1 / std::sqrt(value); }

using Pairs = cpu::baseline::Halves<2>;
inline float from_float16(uint16_t bits) { return Pairs::widen(Pairs::Shorts{bits}, Float16{})[0]; }
inline uint32_t to_float16_pair(float low, float high) {
  return bit_cast<uint32_t>(Pairs::narrow(Pairs::Floats{low, high}, Float16{}));
}
inline uint32_t to_bfloat16_pair(float low, float high) {
  return bit_cast<uint32_t>(Pairs::narrow(Pairs::Floats{low, high}, BFloat16{}));
}

template <class Format>
uint32_t to_float8_pair(float low, float high) {
  return Format::round_pair(low, high);
}

constexpr int kMatrixColumns = 16;

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

// A copy lands as late as it may, and spoils its destination until then.
inline bool has_async_copy() { return emulator::device.has_async_copy; }

template <int kBytes>
void copy_async(char* to, const char* from, int present) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % kBytes != 0) {
    emulator::fail("a misaligned asynchronous copy");
  }
  std::memset(to, -1, kBytes);
  emulator::thread->copies.push_back(
      {to, from, present, kBytes, emulator::thread->committed_groups});
}

inline void commit_copies() { ++emulator::thread->committed_groups; }

template <int kPending>
void wait_copies() {
  auto& copies = emulator::thread->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < emulator::thread->committed_groups - kPending;
       ++copy) {
    std::memset(copy->to, 0, copy->bytes);
    if (copy->present > 0) std::memcpy(copy->to, copy->from, copy->present);
  }
  copies.erase(copies.begin(), copy);
}

constexpr bool kHasClusters = true;

inline int cluster_rank() { return emulator::thread->block->rank; }

inline void sync_cluster() {
  emulator::Block* first = emulator::thread->block - cluster_rank();
  arrive_and_wait(first->cluster_barrier, block_threads() * emulator::launch_shape.cluster_blocks);
}

class Mailbox {
 public:
  void open() { state_ = 0; }
  void expect(int bytes) { update(kExpected + bytes); }

  template <class T>
  void send(int peer, T* to, const T& value) {
    *in_peer(to, peer) = value;
    in_peer(this, peer)->update(-int{sizeof(T)});
  }

  void wait(int delivery) {
    emulator::wait_until_past(state_, (delivery + 1) * kDelivery - kExpected);
  }

 private:
  // Eight bytes, as on the device: deliveries made, whether one is expected, and bytes outstanding.
  static constexpr int64_t kExpected = 1 << 20, kDelivery = 1 << 24;

  void update(int64_t change) {
    if (state_ == -1) emulator::fail("a mailbox was used before it was opened");
    state_ += change;
    if (state_ % kDelivery == kExpected) state_ += kDelivery - kExpected;
  }

  template <class T>
  static T* in_peer(T* local, int peer) {
    const auto offset = reinterpret_cast<char*>(local) - shared_memory();
    return reinterpret_cast<T*>(emulator::thread->block[peer - cluster_rank()].shared + offset);
  }

  int64_t state_;
};

inline int current_ordinal() { return emulator::profile_number; }
inline Device describe(int) {
  require(emulator::device.lanes > 0, "no device profile was chosen");
  return emulator::device;
}
inline Versions versions() { return {}; }

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const LaunchShape& shape, Stream,
            Arguments... arguments) {
  emulator::launch(shape, [&] { kernel(arguments...); });
}

// The binary is a shared library. Its file stays open, since the loader knows it by that name.
inline void* load_kernel(const std::string& binary, const char* name, int) {
  const int file = memfd_create(name, MFD_CLOEXEC);
  require(write(file, binary.data(), binary.size()) == ssize_t(binary.size()), "a short write");
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  return dlsym(library, name);
}

inline void launch_kernel(void* kernel, const LaunchShape& shape, Stream, void* argument) {
  emulator::launch(shape, [&] { reinterpret_cast<void (*)(const void*)>(kernel)(argument); });
}

}  // namespace jax_ops::gpu::vendor
