// Element types, at run time and at compile time.
#pragma once

#include "core/portable.h"

namespace jax_ops {

// The low byte is the size. A type that kernels can only move has nothing else.
enum class DType : int {
  kUInt8 = 0x001,
  kInt8 = 0x101,
  kInt32 = 0x204,
  kFloat16 = 0x102,
  kBFloat16 = 0x202,
  kFloat32 = 0x104,
  kFloat64 = 0x108,
  kComplex64 = 0x208,
  kComplex128 = 0x210,
};

// Storage only: each back end has its own conversions.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imaginary;

  JAX_OPS_SHARED Complex operator+(Complex b) const {
    return {real + b.real, imaginary + b.imaginary};
  }
  JAX_OPS_SHARED Complex operator*(Complex b) const {
    return {real * b.real - imaginary * b.imaginary, real * b.imaginary + imaginary * b.real};
  }
};

JAX_OPS_SHARED constexpr int size_of(DType dtype) { return static_cast<int>(dtype) & 0xff; }

JAX_OPS_SHARED constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A constant in both precisions, so that no kernel spends time on converting it.
struct Scalar {
  double wide;
  float narrow;

  static Scalar of(double value) { return {value, static_cast<float>(value)}; }

  template <class Acc>
  JAX_OPS_SHARED Acc as() const {
    if constexpr (sizeof(Acc) == 8) {
      return wide;
    } else {
      return narrow;
    }
  }
};

// Calls `visit` with a value of the float type that `dtype` names. One uniform branch here
// stands for a copy of the whole kernel per type. Types over `kMaxBytes` are not compiled.
template <int kMaxBytes, class Visitor>
JAX_OPS_SHARED void visit_float(DType dtype, Visitor&& visit) {
  if constexpr (kMaxBytes >= 8) {
    if (dtype == DType::kFloat64) return visit(double{});
  }
  if constexpr (kMaxBytes >= 4) {
    if (dtype == DType::kFloat32) return visit(float{});
  }
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  return visit(Float16{});
}

// Calls `visit` with a value that has this many bytes.
template <class Visitor>
auto visit_bits(int bytes, Visitor visit) {
  switch (bytes) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    case 8: return visit(uint64_t{});
    default: return visit(Complex<uint64_t>{});
  }
}

}  // namespace jax_ops
