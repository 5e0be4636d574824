// The norms' kernels, as the handlers call them.
#pragma once

#include "ops/norm/plan.h"

namespace jax_ops::cpu {
class Pool;
}

namespace jax_ops::norm {

void launch_sweep(const Forward& norm, const gpu::TeamPlan& plan, gpu::Stream stream);
void launch_quantized(const Forward& norm, const gpu::TeamPlan& plan, gpu::Stream stream);
void launch_staged(const Forward& norm, const gpu::TeamPlan& plan, gpu::Stream stream);
void launch_walk(const Forward& norm, const gpu::TeamPlan& plan, gpu::Stream stream);
void launch(Backward norm, const gpu::TeamPlan& plan, gpu::Stream stream);

inline void launch(const Forward& norm, const ForwardPlan& plan, gpu::Stream stream) {
  constexpr decltype(&launch_walk) kLaunches[] = {launch_sweep, launch_quantized, launch_staged,
                                                  launch_walk};
  kLaunches[plan.kernel](norm, plan.teams, stream);
}

void launch_down(const Forward& norm, gpu::Stream stream);
void launch_down(const Backward& norm, gpu::Stream stream);

void run(const Forward& norm, cpu::Pool& pool);
void run(const Backward& norm, cpu::Pool& pool);
void run_down(const Forward& norm, cpu::Pool& pool);
void run_down(const Backward& norm, cpu::Pool& pool);

}  // namespace jax_ops::norm
