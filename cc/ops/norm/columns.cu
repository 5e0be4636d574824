// Norms over an axis that others follow.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "ops/norm/columns.h"
#include "ops/norm/down_columns.h"
#include "ops/norm/held_columns.h"
#include "ops/norm/kernels.h"

namespace jax_ops::norm {

template <class T, class Acc, class Arguments>
JAX_OPS_KERNEL(kMostStripThreads)
void down_columns(const JAX_OPS_IN_PLACE Arguments arguments, const Strips strips) {
  const Arguments& norm =
      std::is_same_v<T, AnyFloat> ? vendor::first_argument(arguments) : arguments;
  Columns<T, Acc> columns(norm.space, strips);
  if constexpr (std::is_same_v<Arguments, Forward>) {
    forward_down(norm, columns);
  } else {
    backward_down<std::is_same_v<T, AnyFloat> || shows_drift(sizeof(T))>(norm, columns);
  }
}

template <class T, class Arguments>
JAX_OPS_KERNEL(kMostStripThreads)
void down_held_columns(const JAX_OPS_IN_PLACE Arguments norm, const Strips strips) {
  if constexpr (std::is_same_v<Arguments, Forward>) {
    HeldColumns<T> columns(norm.space, strips, norm.x, norm.residual);
    columns.template hold_parameter<0>(norm.weight), columns.template hold_parameter<1>(norm.bias);
    if (norm.residual) columns.template hold_parameter<2>(norm.x_bias);
    forward_down(vendor::first_argument(norm), columns);
  } else {
    HeldColumns<T> columns(norm.space, strips, norm.total, norm.d_y);
    columns.template hold_parameter<0>(norm.weight);
    backward_down<shows_drift(sizeof(T))>(norm, columns);
    columns.sum_across(vendor::first_argument(norm));
  }
}

template <class Arguments>
void launch_columns(const Arguments& norm, int inputs, std::initializer_list<RowView> arrays,
                    Stream stream) {
  const DType dtype = norm.total_dtype;
  const StripPlan plan = plan_strips(norm.space, dtype, std::is_same_v<Arguments, Backward>, inputs,
                                     arrays, current_device());
  auto kernel = down_columns<AnyFloat, float, Arguments>;
  if constexpr (build::kGpuHasFloat64) {
    if (dtype == DType::kFloat64) kernel = down_columns<AnyFloat, double, Arguments>;
  }
  const auto typed = [&](auto element) {
    using T = decltype(element);
    return plan.kernel == StripPlan::kHeld ? down_held_columns<T, Arguments>
                                           : down_columns<T, float, Arguments>;
  };
  if (plan.kernel != StripPlan::kGeneral) {
    kernel = dtype == DType::kFloat32   ? typed(float{})
             : dtype == DType::kFloat16 ? typed(Float16{})
                                        : typed(BFloat16{});
  }
  vendor::launch(kernel, plan.launch, stream, norm, plan.strips);
}

void launch_down(const Forward& norm, Stream stream) {
  launch_columns(norm, 1 + bool(norm.residual), {norm.x, norm.residual, norm.y, norm.total},
                 stream);
}

void launch_down(const Backward& norm, Stream stream) {
  launch_columns(norm, 2, {norm.total, norm.d_y, norm.d_total, norm.d_x, norm.d_residual}, stream);
}

}  // namespace jax_ops::norm
