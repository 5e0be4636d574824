// Marks the functions that host and device code share.
#pragma once

// The run-time compilers have no standard library.
#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define JAX_OPS_RUN_TIME
#else
#include <cstdint>
#endif

// NVRTC lacks these two of the other compilers' built-ins.
#ifdef __CUDACC_RTC__
#define __builtin_memcpy memcpy
#define __builtin_huge_valf() __builtin_bit_cast(float, 0x7f800000u)
#endif

// The vendor header defines these for device code, and so comes first in every kernel file.
#ifndef JAX_OPS_SHARED
#define JAX_OPS_SHARED [[gnu::always_inline]] inline
#define JAX_OPS_ROLLED
#define JAX_OPS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace jax_ops {

#ifdef JAX_OPS_RUN_TIME
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
#else
using std::int16_t, std::int32_t, std::int64_t, std::int8_t;
using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;
#endif

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

template <bool kHolds, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kHolds, class Then, class Else>
using Conditional = typename Choice<kHolds, Then, Else>::Type;

template <class T>
JAX_OPS_SHARED constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAX_OPS_SHARED constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
JAX_OPS_SHARED constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

JAX_OPS_SHARED constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

JAX_OPS_SHARED constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

JAX_OPS_SHARED constexpr int64_t ceil_power_of_two(int64_t a) {
  int64_t power = 1;
  while (power < a) power *= 2;
  return power;
}

template <class To, class From>
JAX_OPS_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace jax_ops
