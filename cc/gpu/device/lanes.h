// Values of any type between the lanes of a warp.
#pragma once

#include "gpu/device/vendor.h"

namespace jax_ops::gpu {

template <class Reducer>
struct Words {
  static constexpr int kCount = sizeof(Reducer) / 4;
  uint32_t of[kCount];
};

// The value of the lane whose number differs by these bits. The whole warp takes part.
template <class T>
JAX_OPS_DEVICE T from_lane(const T& own, int distance) {
  auto words = bit_cast<Words<T>>(own);
  JAX_OPS_UNROLL
  for (uint32_t& word : words.of) word = vendor::shuffle_xor(word, distance);
  return bit_cast<T>(words);
}

template <class Reducer>
JAX_OPS_DEVICE void merge_with_lane(Reducer& state, int distance) {
  state.merge(from_lane(state, distance));
}

}  // namespace jax_ops::gpu
