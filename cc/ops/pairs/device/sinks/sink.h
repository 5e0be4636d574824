// What several sinks share.
#pragma once

#include "gpu/device/matrix.h"

namespace jax_ops::pairs {

using namespace gpu;

struct WithoutProduct {
  template <class Use>
  JAX_OPS_DEVICE void each_product(Use) const {}
};

// Each of four neighbouring lanes gives word i to lane i.
JAX_OPS_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
  unrolled<2>([&](int round) {
    const int distance = 1 << round;
    const bool is_upper = vendor::thread_index() & distance;
    unrolled<2>([&](int i) {
      uint32_t &lower = words[i * (2 - round)], &upper = words[i * (2 - round) + distance];
      const uint32_t got = from_lane(is_upper ? lower : upper, distance);
      lower = is_upper ? got : lower, upper = is_upper ? upper : got;
    });
  });
}

// Stores a thread's kColumns of a row that has `length` elements, unless `to` is null. kAlignment
// divides that length, and where the row starts. The whole warp takes part.
template <class Layout, int kColumns, int kAlignment, class T, class Value>
JAX_OPS_DEVICE void store_row(T* to, int length, Value value) {
  using Pair = Pack<T, float, 2>;
  const int first = Layout::first_column();
  if constexpr (sizeof(T) == 2 && kAlignment % 8 == 0 && Layout::offset(2) == 8) {
    // A row's four threads would each store 4 bytes at a time. So they trade, and store 16.
    unrolled<(kColumns + 7) / 8>([&](int block) {
      Pack<T, float, 8> pack = {};
      unrolled<4>([&](int i) {
        if (const int c = 8 * block + 2 * i; c < kColumns)
          pack.words[i] = Pair::round({value(c), value(c + 1)}).words[0];
      });
      transpose_in_quad(pack.words);
      const int place = 32 * block + 4 * first;
      if (to && place < length) pack.store(reinterpret_cast<char*>(to + place));
    });
  } else if constexpr (kAlignment % 2 == 0) {
    unrolled<kColumns / 2>([&](int two) {
      if (const int place = first + Layout::offset(2 * two); to && place < length)
        Pair::round({value(2 * two), value(2 * two + 1)})
            .store(reinterpret_cast<char*>(to + place));
    });
  } else {
    unrolled<kColumns>([&](int c) {
      if (const int place = first + Layout::offset(c); to && place < length)
        to[place] = narrow<T>(value(c));
    });
  }
}

}  // namespace jax_ops::pairs
