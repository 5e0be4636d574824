// For devices whose matrix instructions the kernels do not use.
#pragma once

namespace jax_ops::gpu::vendor {

template <class T, class Layout>
struct MatrixInstruction {
  using Type = void;
};

}  // namespace jax_ops::gpu::vendor
