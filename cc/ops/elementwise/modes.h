// A call's modes, once they are as few as can be.
#pragma once

#include <string_view>
#include <vector>

#include "core/buffer.h"
#include "ops/elementwise/formula.h"

namespace jax_ops::elementwise {

// No more than this many extents of 2 or more multiply to an array that exists.
constexpr int kMaxModes = 40;

// Strides count bytes, and are 0 where an array broadcasts.
struct Mode {
  int64_t extent, strides[kArrays];
};

struct Modes {
  int64_t rank, arrays;  // The result and the operands.
  int64_t element_bytes[kTiledArrays];
  Mode of[kMaxModes];  // The result's fastest first.

  // Drops modes of extent 1, and merges those that are neighbours in every array. `places` has a
  // word for each array, with a character for each axis: '0' plus the result's axis that it is.
  static Modes from(const Buffer (&buffers)[kArrays], std::string_view places);

  int64_t elements() const;

  // The modes that an array has, its fastest first.
  std::vector<int> order(int array) const;
};

}  // namespace jax_ops::elementwise
