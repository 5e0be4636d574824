#include "ops/norm/handlers.h"

#include "core/row_shape.h"
#include "ops/norm/kernels.h"
#include "xla/handlers.h"

namespace jax_ops::norm {
namespace {

// Down the columns, the normalized axis is the last but one, and all the arrays have x's rank.
class NormShape : public RowShape {
 public:
  NormShape(const xla::Call& call, std::initializer_list<Buffer> buffers)
      : RowShape(buffers.begin()->rank - 1, buffers, call.attribute<int64_t>("row_axis")),
        goes_down(call.attribute<bool>("goes_down")) {}

  RowView parameter(const Buffer& buffer) const {
    return goes_down && buffer ? view(buffer, buffer.shape[buffer.rank - 1])
                               : RowShape::parameter(buffer);
  }

  RowView statistic(const Buffer& buffer, DType dtype) const {
    return goes_down ? rows(buffer) : scalars(buffer, dtype);
  }

  const bool goes_down;
};

Common decode_common(const xla::Call& call, const NormShape& shape, Buffer mean, Buffer inv_std) {
  const DType total_dtype = call.dtype_attribute("total_dtype");
  const Buffer workspace = call.result("workspace"), weight = call.operand("weight");
  return {shape.space(),
          total_dtype,
          call.attribute<bool>("center"),
          Scalar::of(call.attribute<double>("epsilon")),
          Scalar::of(weight ? call.attribute<double>("weight_offset") : 1),
          Scalar::of(1.0 / (shape.goes_down ? shape.space().rows : shape.space().width)),
          workspace.data,
          workspace.bytes(),
          shape.parameter(weight),
          shape.statistic(mean, accumulator_of(total_dtype)),
          shape.statistic(inv_std, accumulator_of(total_dtype)),
          {shape.view(call.operand("seed"), 3), call.attribute<uint32_t>("dropout_threshold"),
           Scalar::of(call.attribute<double>("dropout_factor"))},
          shape.goes_down};
}

template <class Arguments>
struct Norm {
  static void run_cpu(const Arguments& norm, cpu::Pool& pool) {
    if (norm.goes_down) return run_down(norm, pool);
    check_workspace(norm, false);
    run(norm, pool);
  }

  static void run_gpu(const Arguments& norm, gpu::Stream stream) {
    if (norm.goes_down) return launch_down(norm, stream);
    check_workspace(norm, true);
    launch(norm, plan(norm, gpu::current_device()), stream);
  }

  static void check_workspace(const Arguments& norm, bool gpu) {
    const RowSpace& space = norm.space;
    require(norm.workspace_bytes >= workspace_bytes(gpu, space.groups, space.rows, space.width,
                                                    size_of(accumulator_of(norm.total_dtype)),
                                                    norm.parameter_gradients()),
            "the workspace is too small");
  }
};

struct ForwardOp : Norm<Forward> {
  static constexpr char kName[] = "norm";

  static Forward decode(const xla::Call& call) {
    const Buffer x = call.operand("x"), residual = call.operand("residual");
    const Buffer x_bias = call.operand("x_bias"), y = call.result("y");
    const Buffer values = call.result("values"), scale = call.result("scale");
    const NormShape shape(call, {x, residual, x_bias, y, values, scale, call.operand("seed")});
    Forward norm{decode_common(call, shape, call.result("mean"), call.result("inv_std")),
                 shape.rows(x),
                 shape.rows(residual),
                 shape.parameter(x_bias),
                 shape.parameter(call.operand("bias")),
                 shape.rows(y),
                 shape.rows(call.result("total")),
                 {static_cast<Quantized::Kind>(call.attribute<int64_t>("quantize")),
                  shape.parameter(call.operand("smooth")), shape.rows(values),
                  shape.scalars(scale, DType::kFloat32)}};
    norm.total.dtype = norm.total_dtype;
    return norm;
  }
};

struct BackwardOp : Norm<Backward> {
  static constexpr char kName[] = "norm_backward";

  static Backward decode(const xla::Call& call) {
    const Buffer total = call.operand("total");
    const Buffer d_y = call.operand("d_y"), d_total = call.operand("d_total");
    const Buffer mean = call.operand("mean"), inv_std = call.operand("inv_std");
    const Buffer d_mean = call.operand("d_mean"), d_inv_std = call.operand("d_inv_std");
    const NormShape shape(call, {total, d_y, d_total, mean, inv_std, d_mean, d_inv_std,
                                 call.operand("weight"), call.operand("seed")});
    return {decode_common(call, shape, mean, inv_std),
            shape.rows(total),
            shape.rows(d_y),
            shape.rows(d_total),
            shape.statistic(d_mean, inv_std.dtype),
            shape.statistic(d_inv_std, inv_std.dtype),
            shape.rows(call.result("d_x")),
            shape.rows(call.result("d_residual")),
            shape.parameter(call.result("d_weight")),
            shape.parameter(call.result("d_bias")),
            shape.parameter(call.result("d_x_bias"))};
  }
};

}  // namespace

void add_targets(xla::Targets& targets) {
  xla::add_targets<ForwardOp>(targets);
  xla::add_targets<BackwardOp>(targets);
}

}  // namespace jax_ops::norm
