// A norm's result in eight bits, with a scale for each row.
#pragma once

#include <cfloat>

#include "core/float8.h"
#include "core/rows.h"

namespace jax_ops::norm {

struct Quantized {
  // In the order of jax_ops/_src/norm/quantize.py.
  enum Kind : int { kInt8, kE4M3, kE4M3Fnuz, kE5M2 };

  Kind kind;
  RowView smooth, values, scales;

  JAX_OPS_SHARED explicit operator bool() const { return values || scales; }

  JAX_OPS_SHARED float largest_code() const {
    return kind == kInt8 ? 127 : kind == kE4M3 ? 448 : kind == kE4M3Fnuz ? 240 : 57344;
  }

  // A row of zeros gets the least scale whose reciprocal is finite.
  JAX_OPS_SHARED float scale_for(float magnitude) const {
    return max(magnitude / largest_code(), FLT_MIN);
  }

  // Calls `visit` with a value of the format, which has `round`.
  template <class Visitor>
  JAX_OPS_SHARED void visit_format(Visitor visit) const {
    kind == kInt8       ? visit(Int8{})
    : kind == kE4M3     ? visit(Float8E4M3{})
    : kind == kE4M3Fnuz ? visit(Float8E4M3Fnuz{})
                        : visit(Float8E5M2{});
  }

  struct Int8 {
    // The scale has brought it into range. Adding 1.5 * 2^23 rounds to nearest even.
    JAX_OPS_SHARED static uint32_t round_number(float value) {
      return bit_cast<uint32_t>(value + 0x1.8p23f) & 0xff;
    }
    JAX_OPS_SHARED static uint32_t round(float value) {
      return value == value ? round_number(value) : 0;
    }
  };
};

}  // namespace jax_ops::norm
