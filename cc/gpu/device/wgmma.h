// Warpgroup matrix products: 64 rows of sums in the registers of 128 threads.
#pragma once

#include "core/dtype.h"
#include "gpu/device/fragment.h"
#include "gpu/device/slice.h"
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

// Where boxes start, as TMA left them: swizzled rows in groups of eight, and kBoxRows to the next
// box. Moving it takes one instruction, and making it several.
template <int kBoxRows = 64>
class Descriptor {
 public:
  JAX_OPS_DEVICE explicit Descriptor(const void* box)
      : low_(shared_address(box) / 16 % (1 << 14) + (sizeof(Box<kBoxRows>) / 16 << 16)) {}

  // So many boxes and bytes further.
  JAX_OPS_DEVICE uint64_t at(uint32_t box, uint32_t bytes) const {
    constexpr uint32_t kSwizzle128 = 1u << 30, kGroupStride = sizeof(Box<8>) / 16;
    const uint32_t low = low_ + box * uint32_t{sizeof(Box<kBoxRows>) / 16} + bytes / 16;
    return uint64_t{kSwizzle128 | kGroupStride} << 32 | low;
  }

 private:
  uint32_t low_;
};

// Comes between other writes to a product's registers and its start.
JAX_OPS_DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a group of products.
JAX_OPS_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
JAX_OPS_DEVICE void wait_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define JAX_OPS_SUM(r, c) "+r"(sums[r][c])
#define JAX_OPS_QUAD(c) JAX_OPS_SUM(0, c), JAX_OPS_SUM(0, c + 1), JAX_OPS_SUM(1, c), JAX_OPS_SUM(1, c + 1)
#define JAX_OPS_QUADS(c) JAX_OPS_QUAD(c), JAX_OPS_QUAD(c + 2), JAX_OPS_QUAD(c + 4), JAX_OPS_QUAD(c + 6)
#define JAX_OPS_SUMS(c) JAX_OPS_QUADS(c), JAX_OPS_QUADS(c + 8), JAX_OPS_QUADS(c + 16), JAX_OPS_QUADS(c + 24)
#define JAX_OPS_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAX_OPS_FIRST_16 JAX_OPS_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAX_OPS_FIRST_32 JAX_OPS_FIRST_16 ", " \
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
// clang-format on

// Starts the product of one box of K. It is added to the sums if `continues`, or else replaces
// them. Only the first kSteps quarters of the box count.
template <Form kForm, int kSteps = 4, int kColumns>
JAX_OPS_DEVICE void multiply(SumBits<kColumns>& sums, const void* rows, const void* columns,
                             bool continues) {
  constexpr bool kIsAcross = kForm == Form::kBFloat16Across || kForm == Form::kFloat16Across;
  constexpr int kStepBytes = 32, kColumnsStep = kIsAcross ? sizeof(Box<16>) : kStepBytes;
  fence_products();
  JAX_OPS_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t a = Descriptor<>(rows).at(0, step * kStepBytes),
                   b = Descriptor<>(columns).at(0, step * kColumnsStep);
    const int adds = continues || step > 0;
    JAX_OPS_WGMMA(kBFloat16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0")
    JAX_OPS_WGMMA(kBFloat16Across, "k16.f32.bf16.bf16", ", 1, 1, 0, 1")
    JAX_OPS_WGMMA(kFloat16, "k16.f32.f16.f16", ", 1, 1, 0, 0")
    JAX_OPS_WGMMA(kFloat16Across, "k16.f32.f16.f16", ", 1, 1, 0, 1")
    JAX_OPS_WGMMA(kTensorFloat32, "k8.f32.tf32.tf32", ", 1, 1")
    JAX_OPS_WGMMA(kInt8, "k32.s32.s8.s8", "")
  }
  commit_products();
}

// Naming the sums keeps their uses after the wait. The wait itself must not name them: the compiler
// may copy a statement's operands just before it, and would then read sums that are not ready.
template <int kColumns>
JAX_OPS_DEVICE void wait_products(SumBits<kColumns>& sums) {
  wait_groups<0>();
  if constexpr (kColumns == 16) {
    asm volatile("" : JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) : : "memory");
  } else if constexpr (kColumns == 32) {
    asm volatile("" : JAX_OPS_SUMS(0) : : "memory");
  } else {
    asm volatile("" : JAX_OPS_SUMS(0), JAX_OPS_SUMS(32) : : "memory");
  }
}

// clang-format off
#undef JAX_OPS_SUM
#define JAX_OPS_SUM(r, c) "+f"(sum(r, c))
#define JAX_OPS_STEP_AS(types, options, n, numbers, operands, adds, ...) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;" \
               "wgmma.mma_async.sync.aligned.m64n" #n types \
               " {" numbers "}, " operands ", adds, 1, 1" options "; }" : __VA_ARGS__)
#define JAX_OPS_STEP(n, ...) \
  if constexpr (4 * kColumns == n) { \
    if constexpr (kIsSame<T, Float16>) JAX_OPS_STEP_AS("k16.f32.f16.f16", JAX_OPS_ORDER, n, __VA_ARGS__); \
    else if constexpr (kIsSame<T, BFloat16>) JAX_OPS_STEP_AS("k16.f32.bf16.bf16", JAX_OPS_ORDER, n, __VA_ARGS__); \
    else JAX_OPS_STEP_AS("k8.f32.tf32.tf32", "", n, __VA_ARGS__); \
  }

// Starts the product of 32 bytes of K, for operands that a `Descriptor` gave. `sum(r, c)` refers to
// each of the thread's sums, which the product replaces unless it `adds`.
template <class T, int kColumns, class Sum>
JAX_OPS_DEVICE void start_step(Sum sum, uint64_t rows, uint64_t columns, int adds) {
#define JAX_OPS_ORDER ", 0, 0"
#define JAX_OPS_INPUTS "l"(rows), "l"(columns), "r"(adds)
  JAX_OPS_STEP(32, JAX_OPS_FIRST_16, "%16, %17", "%18", JAX_OPS_QUADS(0) : JAX_OPS_INPUTS)
  JAX_OPS_STEP(64, JAX_OPS_FIRST_32, "%32, %33", "%34", JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) : JAX_OPS_INPUTS)
  JAX_OPS_STEP(128, JAX_OPS_FIRST_64, "%64, %65", "%66", JAX_OPS_SUMS(0) : JAX_OPS_INPUTS)
#undef JAX_OPS_INPUTS
#undef JAX_OPS_ORDER
}

// The same for rows that are in registers. 16-bit columns are then K × N, but TF32 only N × K.
template <class T, int kColumns, class Sum>
JAX_OPS_DEVICE void start_step(Sum sum, const uint32_t (&rows)[4], uint64_t columns, int adds) {
#define JAX_OPS_ORDER ", 1"
#define JAX_OPS_INPUTS "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(columns), "r"(adds)
  JAX_OPS_STEP(16, JAX_OPS_FIRST_8, "{%8, %9, %10, %11}, %12", "%13", JAX_OPS_QUAD(0), JAX_OPS_QUAD(2) : JAX_OPS_INPUTS)
  JAX_OPS_STEP(32, JAX_OPS_FIRST_16, "{%16, %17, %18, %19}, %20", "%21", JAX_OPS_QUADS(0) : JAX_OPS_INPUTS)
  JAX_OPS_STEP(64, JAX_OPS_FIRST_32, "{%32, %33, %34, %35}, %36", "%37", JAX_OPS_QUADS(0), JAX_OPS_QUADS(8) : JAX_OPS_INPUTS)
  JAX_OPS_STEP(128, JAX_OPS_FIRST_64, "{%64, %65, %66, %67}, %68", "%69", JAX_OPS_SUMS(0) : JAX_OPS_INPUTS)
#undef JAX_OPS_INPUTS
#undef JAX_OPS_ORDER
}  // clang-format on

// The matrix units would truncate.
JAX_OPS_DEVICE uint32_t round_to_tensor_float(float value) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Keeps the compiler from moving a register's reads and writes across a fence or a wait.
JAX_OPS_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

#undef JAX_OPS_STEP
#undef JAX_OPS_STEP_AS
#undef JAX_OPS_WGMMA
#undef JAX_OPS_NEXT_64
#undef JAX_OPS_FIRST_64
#undef JAX_OPS_FIRST_32
#undef JAX_OPS_FIRST_16
#undef JAX_OPS_FIRST_8
#undef JAX_OPS_SUMS
#undef JAX_OPS_QUADS
#undef JAX_OPS_QUAD
#undef JAX_OPS_SUM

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
