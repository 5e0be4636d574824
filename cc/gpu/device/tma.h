// The tensor memory accelerator, and the barriers that its copies complete on.
#pragma once

#include "core/tensor_map.h"
#include "gpu/device/vendor.h"

namespace jax_ops::gpu::hopper {

JAX_OPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Orders the thread's earlier writes to shared memory before later copies by the accelerator.
JAX_OPS_DEVICE void fence_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

class Barrier {
 public:
  JAX_OPS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  JAX_OPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  JAX_OPS_DEVICE void arrive_for_warp() {
    if (threadIdx.x % 32 == 0) arrive();
  }

  JAX_OPS_DEVICE void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of phase number `phase`. Phase -1 has always ended.
  JAX_OPS_DEVICE void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

template <int kRows>
using Box = char[kRows][kBoxBytes];

struct Corner {
  int matrix, row, column;
};

// A dense array of matrices. What lies outside it reads as zeros, and is not written.
struct TensorMap {
  JAX_OPS_DEVICE void load(void* to, Barrier& barrier, Corner corner) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
        "l"(&bits), "r"(shared_address(&barrier)), "r"(corner.column), "r"(corner.row),
        "r"(corner.matrix)
        : "memory");
  }

  // For a map of interleaved matrices, of which this is number `inner`.
  JAX_OPS_DEVICE void load(void* to, Barrier& barrier, Corner corner, int inner) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
        "l"(&bits), "r"(shared_address(&barrier)), "r"(corner.column), "r"(corner.row), "r"(inner),
        "r"(corner.matrix)
        : "memory");
  }

  JAX_OPS_DEVICE void store(const void* from, Corner corner) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];" ::"r"(
            shared_address(from)),
        "l"(&bits), "r"(corner.column), "r"(corner.row), "r"(corner.matrix)
        : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  TensorMapBits bits;
};

// Waits until all but the thread's latest kPending stores have read their boxes.
template <int kPending>
JAX_OPS_DEVICE void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_ops::gpu::hopper
