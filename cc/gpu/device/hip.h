// Device code for AMD: CDNA, whose wavefronts have 64 lanes, and RDNA, whose have 32.
#pragma once

#include "gpu/device/cuda_like.h"

namespace jax_ops::gpu::vendor {

JAX_OPS_DEVICE constexpr int lanes() {
#ifdef __GFX9__
  return 64;
#else
  return 32;
#endif
}

JAX_OPS_DEVICE uint32_t shuffle_xor(uint32_t word, int mask) { return __shfl_xor(word, mask); }

JAX_OPS_DEVICE void obscure(uint32_t& word) { asm volatile("" : "+v"(word)); }

// Nothing is scheduled across this on RDNA, whose compiler would overlap a tile's columns until it
// spills.
JAX_OPS_DEVICE void keep_order() {
#ifndef __GFX9__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Moves a value out of the wavefront's scalar registers, of which there are few.
JAX_OPS_DEVICE int64_t per_thread(int64_t value) {
  asm("" : "+v"(value));
  return value;
}

// Reads a kernel's first argument anew. Otherwise all that follows from it is worked out before the
// loops, and overflows the scalar registers.
template <class T>
JAX_OPS_DEVICE const T& first_argument(const T&) {
  auto* address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const T*)address;
}

// The compiler's own types round to nearest even, in one instruction on the chips that have it.
template <class T>
JAX_OPS_DEVICE uint32_t to_pair(float low, float high) {
  return bit_cast<uint16_t>(static_cast<T>(low)) |
         uint32_t{bit_cast<uint16_t>(static_cast<T>(high))} << 16;
}

JAX_OPS_DEVICE float from_float16(uint16_t bits) { return bit_cast<_Float16>(bits); }

JAX_OPS_DEVICE uint32_t to_float16_pair(float low, float high) {
  return to_pair<_Float16>(low, high);
}
JAX_OPS_DEVICE uint32_t to_bfloat16_pair(float low, float high) {
  return to_pair<__bf16>(low, high);
}

// The same two instructions make FNUZ floats on gfx942, and OCP floats on later chips.
template <class Format>
JAX_OPS_DEVICE uint32_t to_float8_pair(float low, float high) {
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#ifdef __gfx942__
  constexpr bool kIsNative = Format::kIsFnuz;
#else
  constexpr bool kIsNative = !Format::kIsFnuz;
#endif
  if constexpr (kIsNative) {
    const float a = Format::saturate(low), b = Format::saturate(high);
    return 0xffff & (Format::kFractionBits == 3 ? __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false)
                                                : __builtin_amdgcn_cvt_pk_bf8_f32(a, b, 0, false));
  }
#endif
  return Format::round_pair(low, high);
}

}  // namespace jax_ops::gpu::vendor

#include "gpu/device/plain.h"
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#include "gpu/device/hip_matrix.h"
#else
#include "gpu/device/no_matrix.h"
#endif
