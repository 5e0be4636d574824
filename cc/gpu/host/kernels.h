// Kernels that were compiled at run time, as host code sees them.
#pragma once

#include <string_view>

#include "core/tensor_map.h"
#include "gpu/host/device.h"

namespace jax_ops::gpu {

// It has one entry, `jax_ops_kernel`, with one argument. The digest tells binaries apart.
struct Binary {
  std::string_view bytes, digest;
  int shared_bytes;
};

// For the calling thread's device, which loads each binary once and keeps it.
void* loaded(const Binary& binary);

void launch(void* kernel, const LaunchShape& shape, Stream stream, void* argument);

TensorMapBits tensor_map(const Matrices& array, int box_rows);

}  // namespace jax_ops::gpu
