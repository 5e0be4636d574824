// Vectors of the widest size that this file's instruction set has, and conversions to and from
// them.
//
// The build defines JAX_OPS_ISA. Everything here is in a namespace of that name, or the linker
// could hand one set's copy of a function to another.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(JAX_OPS_ISA_neon)
#include <arm_neon.h>
#endif

#include "core/dtype.h"
#include "cpu/instruction_sets.h"

#define JAX_OPS_INLINE [[gnu::always_inline]] inline

namespace jax_ops::cpu::JAX_OPS_ISA {

constexpr Isa kIsa = Isa::JAX_OPS_ISA;
constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;

template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorType<T, kCount>::type;

template <class T, int kCount>
JAX_OPS_INLINE T sum_lanes(Vector<T, kCount> vector) {
  if constexpr (kCount == 2) {
    return vector[0] + vector[1];
  } else {
    struct Halves {
      Vector<T, kCount / 2> low, high;
    };
    const auto halves = bit_cast<Halves>(vector);
    return sum_lanes<T, kCount / 2>(halves.low + halves.high);
  }
}

// For the result of a comparison.
template <class Mask>
JAX_OPS_INLINE bool any_lane(Mask mask) {
#if defined(__AVX512BW__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  const auto halves = Vector<uint64_t>(mask);
  return (halves[0] | halves[1]) != 0;
#endif
}

// The first `bytes` bytes, and zeros. Nothing past them is touched.
template <class V>
JAX_OPS_INLINE V load_bytes(const char* from, int bytes) {
  V vector{};
#if defined(__AVX512BW__)
  if (bytes != sizeof(V)) {
    const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
    __builtin_memcpy(&vector, &wide, sizeof(V));
    return vector;
  }
#endif
  __builtin_memcpy(&vector, from, bytes);
  return vector;
}

template <class V>
JAX_OPS_INLINE void store_bytes(char* to, V vector, int bytes) {
#if defined(__AVX512BW__)
  if (bytes != sizeof(V)) {
    __m512i wide{};
    __builtin_memcpy(&wide, &vector, sizeof(V));
    return _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, wide);
  }
#endif
  __builtin_memcpy(to, &vector, bytes);
}

// Between kCount floats and the 16-bit types. Narrowing rounds to nearest even.
template <int kCount>
struct Halves {
  using Floats = Vector<float, kCount>;
  using Words = Vector<uint32_t, kCount>;
  using Shorts = Vector<uint16_t, kCount>;
  static constexpr bool kIsFull = kCount == kLanes<float>;

  JAX_OPS_INLINE static Words extend(Shorts shorts) {
#if defined(__AVX512BW__)
    if constexpr (kIsFull) return Words(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif defined(__AVX2__)
    if constexpr (kIsFull) return Words(_mm256_cvtepu16_epi32(__m128i(shorts)));
#endif
    return __builtin_convertvector(shorts, Words);
  }

  JAX_OPS_INLINE static Floats widen(Shorts bits, BFloat16) { return Floats(extend(bits) << 16); }

  JAX_OPS_INLINE static Shorts narrow(Floats floats, BFloat16) {
    const Words bits = Words(floats);
    const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((floats == floats ? rounded : bits | 0x400000) >> 16, Shorts);
  }

  JAX_OPS_INLINE static Floats widen(Shorts bits, Float16) {
#if defined(__AVX512BW__)
    if constexpr (kIsFull) return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
    if constexpr (kIsFull) return _mm256_cvtph_ps(__m128i(bits));
#elif defined(JAX_OPS_ISA_neon)
    if constexpr (kIsFull) return Floats(vcvt_f32_f16(float16x4_t(bits)));
#endif
    // No step makes a subnormal float, which XLA's threads would flush to zero.
    const Words words = extend(bits), exponent = words & 0x7c00;
    const Words normal = ((words & 0x7fff) << 13) + kRebias;
    const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
    const Words magnitude = exponent == 0        ? subnormal
                            : exponent == 0x7c00 ? normal + kRebias
                                                 : normal;
    return Floats(magnitude | (words & 0x8000) << 16);
  }

  JAX_OPS_INLINE static Shorts narrow(Floats floats, Float16) {
#if defined(__AVX512BW__)
    if constexpr (kIsFull) return Shorts(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    if constexpr (kIsFull) return Shorts(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAX_OPS_ISA_neon)
    if constexpr (kIsFull) return Shorts(vcvt_f16_f32(float32x4_t(floats)));
#endif
    const Words bits = Words(floats) & 0x7fffffff;
    const Floats magnitude = Floats(bits);
    const Words normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // The last place of 0.5 is 2^-24, the step between subnormals, so the addition rounds.
    const Words subnormal = Words(magnitude + 0.5f) & 0x7ff;
    const Words special = magnitude == magnitude ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words result = magnitude < 0x1p-14f ? subnormal : magnitude < 65536.f ? normal : special;
    return __builtin_convertvector(result | (Words(floats) >> 16 & 0x8000), Shorts);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

// A vector of accumulators as an array of T holds it.
template <class T, class Acc>
struct Stored {
  static constexpr int kCount = kLanes<Acc>;
  using Bits = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kCount>;
  Bits bits;

  JAX_OPS_INLINE static Stored load(const char* from, int count) {
    return {load_bytes<Bits>(from, count * sizeof(T))};
  }

  JAX_OPS_INLINE void store(char* to, int count) const { store_bytes(to, bits, count * sizeof(T)); }

  JAX_OPS_INLINE static Stored round(Vector<Acc> values) {
    if constexpr (sizeof(T) == 2) {
      return {Halves<kCount>::narrow(__builtin_convertvector(values, Vector<float, kCount>), T{})};
    } else {
      return {__builtin_convertvector(values, Bits)};
    }
  }

  JAX_OPS_INLINE Vector<Acc> widen() const {
    if constexpr (sizeof(T) == 2) {
      return __builtin_convertvector(Halves<kCount>::widen(bits, T{}), Vector<Acc>);
    } else {
      return __builtin_convertvector(bits, Vector<Acc>);
    }
  }
};

// The hardware's own prefetcher starts anew on every page and every run. Any address is harmless.
JAX_OPS_INLINE void prefetch(const char* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(first + at);
}

}  // namespace jax_ops::cpu::JAX_OPS_ISA
