// The block pointers' kernels, as the handlers call them.
#pragma once

#include "cpu/parallel.h"
#include "gpu/host/device.h"
#include "ops/blocks/plan.h"

namespace jax_ops::blocks {

void launch(const Load& load, gpu::Stream stream);
void launch(const Update& update, gpu::Stream stream);

void run(const Load& load, cpu::Pool& pool);
void run(const Update& update, cpu::Pool& pool);

}  // namespace jax_ops::blocks
