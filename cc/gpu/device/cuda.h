// Device code for NVIDIA, from sm_80.
#pragma once

#define JAX_OPS_IN_PLACE __grid_constant__
#include "gpu/device/cuda_like.h"

#include "gpu/device/cuda_matrix.h"

namespace jax_ops::gpu::vendor {

// The columns that a thread has registers for, with four rows.
constexpr int kMatrixColumns = 32;

JAX_OPS_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JAX_OPS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAX_OPS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAX_OPS_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

JAX_OPS_DEVICE constexpr int lanes() { return 32; }

JAX_OPS_DEVICE uint32_t shuffle_xor(uint32_t word, int mask) {
  return __shfl_xor_sync(0xffffffffu, word, mask);
}

JAX_OPS_DEVICE bool any_lane(bool holds) { return __any_sync(0xffffffffu, holds); }

JAX_OPS_DEVICE uint32_t to_float16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

JAX_OPS_DEVICE float from_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <class Format>
JAX_OPS_DEVICE uint32_t to_float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  if constexpr (!Format::kIsFnuz) {
    uint16_t pair;
    if constexpr (Format::kFractionBits == 3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }
#endif
  return Format::round_pair(low, high);
}

JAX_OPS_DEVICE uint32_t to_bfloat16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Accesses that leave L1 to data that will be used again.
template <class Pack>
JAX_OPS_DEVICE Pack load_once(const char* from) {
  Pack pack = {};
  uint32_t* words = pack.words;
  if constexpr (sizeof(Pack) == 16) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  } else {
    pack = Pack::load(from);
  }
  return pack;
}

template <class Pack>
JAX_OPS_DEVICE void store_once(char* to, const Pack& pack) {
  if constexpr (sizeof(Pack) == 16) {
    __stcs(reinterpret_cast<uint4*>(to), bit_cast<uint4>(pack));
  } else {
    pack.store(to);
  }
}

// The compiler forgets what it knew of the word.
JAX_OPS_DEVICE void obscure(uint32_t& word) { asm volatile("" : "+r"(word)); }

JAX_OPS_DEVICE void keep_order() {}
JAX_OPS_DEVICE int64_t per_thread(int64_t value) { return value; }

template <class T>
JAX_OPS_DEVICE const T& first_argument(const T& argument) {
  return argument;
}

JAX_OPS_DEVICE constexpr bool has_async_copy() { return true; }

// Starts a copy of `present` bytes from global to shared memory, and fills up to kBytes with zeros.
template <int kBytes>
JAX_OPS_DEVICE void copy_async(char* to, const char* from, int present) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (kBytes == 16) {  // Only this size may bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(present)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(present)
                 : "memory");
  }
}

JAX_OPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's latest kPending groups of copies.
template <int kPending>
JAX_OPS_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_ops::gpu::vendor
