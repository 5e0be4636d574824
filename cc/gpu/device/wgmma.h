// Warpgroup matrix products: 64 × 64, 64 × 128 or 64 × 256 sums in the registers of 128 threads.
#pragma once

#include "core/dtype.h"
#include "gpu/device/fragment.h"
#include "gpu/device/tma.h"

// With one block to a multiprocessor, its warpgroups can trade registers.
#define JAX_OPS_WARPGROUP_KERNEL(threads) __global__ __launch_bounds__(threads, 1)

namespace jax_ops::gpu::hopper {

// The bits of a thread's two rows, laid out as `QuadLayout` says.
template <int kColumns>
using SumBits = uint32_t[2][kColumns];

// The operands' type. In an "across" form the columns' operand is K × N, in boxes of 64 × 64.
enum class Form { kBFloat16, kBFloat16Across, kFloat16, kFloat16Across, kTensorFloat32, kInt8 };

template <Form kForm>
struct FormTag {
  static constexpr Form value = kForm;
};

// One uniform branch around a tile's products stands for a copy of the kernel for each form.
template <class Visitor>
JAX_OPS_DEVICE void visit_form(Form form, Visitor visit) {
  if (form == Form::kBFloat16) return visit(FormTag<Form::kBFloat16>{});
  if (form == Form::kBFloat16Across) return visit(FormTag<Form::kBFloat16Across>{});
  if (form == Form::kFloat16) return visit(FormTag<Form::kFloat16>{});
  if (form == Form::kFloat16Across) return visit(FormTag<Form::kFloat16Across>{});
  if (form == Form::kTensorFloat32) return visit(FormTag<Form::kTensorFloat32>{});
  visit(FormTag<Form::kInt8>{});
}

// Describes boxes as TMA left them: swizzled rows in groups of eight, and 64 rows to the next box.
JAX_OPS_DEVICE uint64_t describe(const void* box, int offset) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kGroupStride = sizeof(Box<8>) / 16;
  constexpr uint32_t kBoxStride = sizeof(Box<64>) / 16 << 16;
  const uint32_t low = shared_address(box) / 16 % (1 << 14) + (kBoxStride + offset / 16);
  return uint64_t{kSwizzle128 | kGroupStride} << 32 | low;
}

// clang-format off
#define JAX_OPS_QUAD(c) "+r"(sums[0][c]), "+r"(sums[0][c + 1]), "+r"(sums[1][c]), "+r"(sums[1][c + 1])
#define JAX_OPS_QUADS(c) JAX_OPS_QUAD(c), JAX_OPS_QUAD(c + 2), JAX_OPS_QUAD(c + 4), JAX_OPS_QUAD(c + 6)
#define JAX_OPS_SUMS(c) JAX_OPS_QUADS(c), JAX_OPS_QUADS(c + 8), JAX_OPS_QUADS(c + 16), JAX_OPS_QUADS(c + 24)
#define JAX_OPS_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAX_OPS_FIRST_64 JAX_OPS_FIRST_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAX_OPS_NEXT_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JAX_OPS_WGMMA(form, types, options) \
  if constexpr (kForm == Form::form && kColumns == 16) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n64" types \
                 " {" JAX_OPS_FIRST_32 "}, %32, %33, adds" options "; }" \
                 : JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) : "l"(a), "l"(b), "r"(adds)); \
  } else if constexpr (kForm == Form::form && kColumns == 32) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n128" types \
                 " {" JAX_OPS_FIRST_64 "}, %64, %65, adds" options "; }" \
                 : JAX_OPS_SUMS(0) : "l"(a), "l"(b), "r"(adds)); \
  } else if constexpr (kForm == Form::form) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n256" types \
                 " {" JAX_OPS_FIRST_64 ", " JAX_OPS_NEXT_64 "}, %128, %129, adds" options "; }" \
                 : JAX_OPS_SUMS(0), JAX_OPS_SUMS(32) : "l"(a), "l"(b), "r"(adds)); \
  }
#define JAX_OPS_WGMMA_FROM_REGISTERS(types) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0;" \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." types \
               " {" JAX_OPS_FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 1; }" \
               : JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) \
               : "r"(rows[0][2 * step]), "r"(rows[1][2 * step]), "r"(rows[0][2 * step + 1]), \
                 "r"(rows[1][2 * step + 1]), "l"(b), "r"(adds))
// clang-format on

// Starts the product of one box of K. It is added to the sums if `continues`, or else replaces
// them. Only the first kSteps quarters of the box count.
template <Form kForm, int kSteps = 4, int kColumns>
JAX_OPS_DEVICE void multiply(SumBits<kColumns>& sums, const void* rows, const void* columns,
                             bool continues) {
  constexpr bool kIsAcross = kForm == Form::kBFloat16Across || kForm == Form::kFloat16Across;
  constexpr int kStepBytes = 32, kColumnsStep = kIsAcross ? sizeof(Box<16>) : kStepBytes;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  JAX_OPS_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t a = describe(rows, step * kStepBytes),
                   b = describe(columns, step * kColumnsStep);
    const int adds = continues || step > 0;
    JAX_OPS_WGMMA(kBFloat16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0")
    JAX_OPS_WGMMA(kBFloat16Across, "k16.f32.bf16.bf16", ", 1, 1, 0, 1")
    JAX_OPS_WGMMA(kFloat16, "k16.f32.f16.f16", ", 1, 1, 0, 0")
    JAX_OPS_WGMMA(kFloat16Across, "k16.f32.f16.f16", ", 1, 1, 0, 1")
    JAX_OPS_WGMMA(kTensorFloat32, "k8.f32.tf32.tf32", ", 1, 1")
    JAX_OPS_WGMMA(kInt8, "k32.s32.s8.s8", "")
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same for rows that are in registers, as 16-bit pairs in the layout of the sums, and a box
// that is K × 64. The registers must keep their values until `wait_products`.
template <class T, int kPairs>
JAX_OPS_DEVICE void multiply(SumBits<16>& sums, const uint32_t (&rows)[2][kPairs],
                             const void* columns, bool continues) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  JAX_OPS_UNROLL
  for (int step = 0; step < kPairs / 2; ++step) {
    const uint64_t b = describe(columns, step * sizeof(Box<16>));
    const int adds = continues || step > 0;
    if constexpr (kIsSame<T, Float16>) {
      JAX_OPS_WGMMA_FROM_REGISTERS("f16.f16");
    } else {
      JAX_OPS_WGMMA_FROM_REGISTERS("bf16.bf16");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest product.
JAX_OPS_DEVICE void wait_earlier_products() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Naming the sums keeps their uses after the wait. The wait itself must not name them: the compiler
// may copy a statement's operands just before it, and would then read sums that are not ready.
template <int kColumns>
JAX_OPS_DEVICE void wait_products(SumBits<kColumns>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  if constexpr (kColumns == 16) {
    asm volatile("" : JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) : : "memory");
  } else if constexpr (kColumns == 32) {
    asm volatile("" : JAX_OPS_SUMS(0) : : "memory");
  } else {
    asm volatile("" : JAX_OPS_SUMS(0), JAX_OPS_SUMS(32) : : "memory");
  }
}

#undef JAX_OPS_WGMMA_FROM_REGISTERS
#undef JAX_OPS_WGMMA
#undef JAX_OPS_NEXT_64
#undef JAX_OPS_FIRST_64
#undef JAX_OPS_FIRST_32
#undef JAX_OPS_SUMS
#undef JAX_OPS_QUADS
#undef JAX_OPS_QUAD

template <int kColumns>
JAX_OPS_DEVICE void to_floats(const SumBits<kColumns>& sums, Form form,
                              float (&values)[2][kColumns]) {
  const auto each = [&](auto convert) {
    unrolled<2>(
        [&](int r) { unrolled<kColumns>([&](int c) { values[r][c] = convert(sums[r][c]); }); });
  };
  each([](uint32_t bits) { return __uint_as_float(bits); });
  if (__builtin_expect(form == Form::kInt8, 0))
    each([](uint32_t bits) { return __int2float_rn(bits); });
}

// Four 8 × 8 matrices of 16-bit pairs, from the layout of the sums. Each lane names one of their
// rows.
JAX_OPS_DEVICE void store_matrices(void* row, const uint32_t (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

template <int kLeft>
JAX_OPS_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLeft));
}

template <int kTotal>
JAX_OPS_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTotal));
}

JAX_OPS_DEVICE void signal_other_warpgroup() { asm volatile("bar.arrive 1, 256;" ::: "memory"); }
JAX_OPS_DEVICE void await_other_warpgroup() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

}  // namespace jax_ops::gpu::hopper
