// Marks the functions that host and device code share.
#pragma once

#include <cstdint>

// The vendor header defines these for device code, and so comes first in every kernel file.
#ifndef JAX_OPS_SHARED
#define JAX_OPS_SHARED [[gnu::always_inline]] inline
#define JAX_OPS_ROLLED
#define JAX_OPS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace jax_ops {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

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
