#include "ops/reduce/handlers.h"

#include "core/row_shape.h"
#include "ops/reduce/kernels.h"
#include "xla/handlers.h"

namespace jax_ops::reduce {
namespace {

// Calls `body(group, begin, end)` on pieces of each group's `count` things.
template <class Body>
void for_pieces(cpu::Pool& pool, int64_t groups, int64_t count, int64_t piece,
                int64_t thing_elements, Body body) {
  pool.for_parts(groups, ceil_div(count, piece), min(piece, count) * thing_elements,
                 [&](int64_t group, int64_t part) {
                   body(group, part * piece, min((part + 1) * piece, count));
                 });
}

struct ReduceOp {
  static constexpr char kName[] = "reduce";

  static Reduction decode(const xla::Call& call) {
    // The last leading axis has size 1, and stands for the rows.
    const Buffer x = call.operand("x"), where = call.operand("where");
    const int rank = x.rank - 2;
    const RowShape shape(rank, {x}, rank - 1);
    Reduction reduction{
        shape.space(), x.shape[rank], x.shape[rank + 1], call.first_result().shape[rank],
        x.data,        x.dtype};
    if (where) {
      const int64_t length = where.shape[rank], inner = where.shape[rank + 1];
      reduction.where = shape.view(where, length * inner);
      reduction.where.row_stride = length > 1 ? inner : 0, reduction.where_inner_stride = inner > 1;
    }
    for (const int64_t field : call.attribute<xla::Numbers>("fields"))
      reduction.wanted |= 1u << field;
    for (int output = 0; output < kOutputs; ++output) {
      const Buffer result =
          call.result(output < kFields ? kFieldNames[output] : kFinishedNames[output - kFields]);
      reduction.outputs[output] = result.data, reduction.stored |= bool(result) << output;
    }
    return reduction;
  }

  static void run_cpu(const Reduction& reduction, cpu::Pool& pool) {
    const auto run = cpu::visit_instruction_set([](auto isa) { return &CpuKernels<isa>::reduce; });
    const int64_t groups = reduction.space.groups, outputs = reduction.parts * reduction.inner;
    const int64_t each = ceil_div(reduction.length, reduction.parts);
    if (reduction.inner == 1) {
      const int64_t piece = min<int64_t>(ceil_div(cpu::kTaskElements, each), kCpuLanes);
      return for_pieces(pool, 1, groups * outputs, piece, each,
                        [&](int64_t, int64_t begin, int64_t end) { run(reduction, begin, end); });
    }
    for_pieces(pool, groups, outputs, kCpuLanes, each,
               [&](int64_t group, int64_t begin, int64_t end) {
                 run(reduction, group * outputs + begin, group * outputs + end);
               });
  }

  static void run_gpu(const Reduction& reduction, gpu::Stream stream) {
    require(reinterpret_cast<uintptr_t>(reduction.x) % 16 == 0, "x is not aligned");
    (reduction.inner > 1 ? launch_down : launch_along)(reduction, stream);
  }
};

struct SoftmaxOp {
  static constexpr char kName[] = "softmax";

  static Softmax decode(const xla::Call& call) {
    const Buffer x = call.operand("x"), where = call.operand("where"), d_y = call.operand("d_y");
    const RowShape shape(x.rank - 1, {x, where, d_y}, call.attribute<int64_t>("row_axis"));
    const auto statistic = [&](const char* name) {
      return shape.scalars(d_y ? call.operand(name) : call.result(name), accumulator_of(x.dtype));
    };
    return {shape.space(),
            call.attribute<bool>("is_log"),
            shape.rows(x),
            shape.rows(where),
            statistic("level"),
            statistic("log_sum"),
            shape.rows(call.result("y")),
            shape.rows(d_y),
            shape.rows(call.result("d_x")),
            call.result("workspace").data};
  }

  static void run_cpu(const Softmax& softmax, cpu::Pool& pool) {
    const RowSpace& space = softmax.space;
    const RowView& result = softmax.d_y ? softmax.d_x : softmax.y;
    if (result)
      cpu::prefer_huge_pages(result.data,
                             space.groups * space.rows * space.width * size_of(result.dtype));
    const auto run = cpu::visit_instruction_set([](auto isa) { return &CpuKernels<isa>::softmax; });
    for_pieces(pool, space.groups, space.rows, ceil_div(cpu::kTaskElements, space.width),
               space.width,
               [&](int64_t group, int64_t begin, int64_t end) { run(softmax, group, begin, end); });
  }

  static void run_gpu(const Softmax& softmax, gpu::Stream stream) {
    const auto [holds, teams] = plan(softmax, gpu::current_device());
    (holds ? launch_held : launch_walk)(softmax, teams, stream);
  }
};

struct SoftmaxBackwardOp : SoftmaxOp {
  static constexpr char kName[] = "softmax_backward";
};

}  // namespace

void add_targets(xla::Targets& targets) {
  xla::add_targets<ReduceOp>(targets);
  xla::add_targets<SoftmaxOp>(targets);
  xla::add_targets<SoftmaxBackwardOp>(targets);
}

}  // namespace jax_ops::reduce
