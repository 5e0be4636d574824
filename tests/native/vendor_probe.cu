// Calls what a vendor header defines, for tests/test_vendor.py to judge.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include <cstdio>

#include "core/reducers.h"
#include "gpu/tile/collectives.h"

namespace jax_ops::gpu {

constexpr int kAnswers = 9;

JAX_OPS_KERNEL(vendor::kMaxBlockThreads)
void probe(const float* values, uint32_t* answers) {
  const uint32_t index = vendor::block_index() * vendor::block_threads() + vendor::thread_index();
  const float value = values[index];
  uint32_t* answer = answers + index * kAnswers;
  answer[0] = vendor::to_float16_pair(value, -value);
  answer[1] = vendor::to_bfloat16_pair(value, -value);
  answer[2] = vendor::to_float8_pair<Float8E4M3>(value, -value);
  answer[3] = vendor::to_float8_pair<Float8E5M2>(value, -value);
  answer[4] = vendor::to_float8_pair<Float8E4M3Fnuz>(value, -value);
  answer[5] = vendor::to_float8_pair<Float8E5M2Fnuz>(value, -value);
  answer[6] = bit_cast<uint32_t>(vendor::from_float16(static_cast<uint16_t>(index)));
  answer[7] = merge_warp(Sums<uint32_t, 1>{{index}}).of[0];
  answer[8] = vendor::lanes();
}

void run_probe(const float* values, uint32_t* answers, int count, int threads) {
  const LaunchShape shape{count / threads, threads};
#ifdef JAX_OPS_RUNTIME
  void *in, *out;
  vendor::check(JAX_OPS_RUNTIME(Malloc)(&in, 4 * count));
  vendor::check(JAX_OPS_RUNTIME(Malloc)(&out, 4 * count * kAnswers));
  vendor::check(
      JAX_OPS_RUNTIME(Memcpy)(in, values, 4 * count, JAX_OPS_RUNTIME(MemcpyHostToDevice)));
  vendor::launch(probe, shape, nullptr, static_cast<const float*>(in), static_cast<uint32_t*>(out));
  vendor::check(JAX_OPS_RUNTIME(Memcpy)(answers, out, 4 * count * kAnswers,
                                        JAX_OPS_RUNTIME(MemcpyDeviceToHost)));
  vendor::check(JAX_OPS_RUNTIME(Free)(in));
  vendor::check(JAX_OPS_RUNTIME(Free)(out));
#else
  vendor::launch(probe, shape, nullptr, values, answers);
#endif
}

}  // namespace jax_ops::gpu

// Returns the device's lane count, or 0 after an error. `threads` of 0 takes the largest block.
extern "C" [[gnu::visibility("default")]] int jax_ops_probe_vendor(const float* values,
                                                                   uint32_t* answers, int count,
                                                                   int threads) {
  try {
    const jax_ops::gpu::Device device = jax_ops::gpu::current_device();
    jax_ops::gpu::run_probe(values, answers, count, threads ? threads : device.max_block_threads);
    return device.lanes;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 0;
  }
}
