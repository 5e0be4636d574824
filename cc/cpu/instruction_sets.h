// SIMD kernels are compiled once for each instruction set, and one is chosen at run time.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

namespace jax_ops::cpu {

constexpr int kLineBytes = 64;  // Of the caches.

enum class Isa { baseline, neon, avx2, avx512 };

Isa instruction_set();

// Those that this processor runs, best first. The best is used unless a test picks another.
std::vector<std::string> supported_instruction_sets();
void use_instruction_set(const std::string& name);

// Calls `visit` with the instruction set in use, as a compile-time constant.
template <class Visitor>
auto visit_instruction_set(Visitor visit) {
#if defined(__x86_64__)
  if (instruction_set() == Isa::avx512) return visit(std::integral_constant<Isa, Isa::avx512>{});
  if (instruction_set() == Isa::avx2) return visit(std::integral_constant<Isa, Isa::avx2>{});
#elif defined(__aarch64__)
  if (instruction_set() == Isa::neon) return visit(std::integral_constant<Isa, Isa::neon>{});
#endif
  return visit(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace jax_ops::cpu
