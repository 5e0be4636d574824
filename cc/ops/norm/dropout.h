// Which elements dropout keeps. jax_ops/_src/norm/dropout.py draws the same.
#pragma once

#include "core/philox.h"
#include "core/rows.h"

namespace jax_ops::norm {

// Each row has one, so that its mask does not depend on how the array is sharded or folded.
struct Seed {
  uint32_t key[2], row;
};

struct Dropout {
  RowView seeds;
  uint32_t threshold;  // An element whose random word is below it is dropped.
  Scalar factor;

  JAX_OPS_SHARED explicit operator bool() const { return static_cast<bool>(seeds); }

  // A bit for each of the four columns from `4 * block`.
  JAX_OPS_SHARED uint32_t keeps_four(const Seed& seed, int64_t block) const {
    const Philox counter{
        {static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32), seed.row, 0}};
    const Philox random = counter.mixed(seed.key[0], seed.key[1]);
    uint32_t bits = 0;
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) bits |= (random.words[i] >= threshold) << i;
    return bits;
  }

  // A bit for each of up to 16 columns.
  JAX_OPS_SHARED uint32_t keeps(const Seed& seed, int64_t column, int count) const {
    const int skew = column & 3;
    uint32_t bits = 0;
    JAX_OPS_ROLLED
    for (int done = 0; done < skew + count; done += 4)
      bits |= keeps_four(seed, (column + done) >> 2) << done;
    return bits >> skew;
  }
};

}  // namespace jax_ops::norm
