#include "ops/norm/plan.h"

#include <numeric>

#include "core/memo.h"

namespace jax_ops::norm {
namespace {

constexpr int64_t kAlignment = 256;
// Twice the columns of gradients that the largest devices hold in registers at once.
constexpr int64_t kMaxGpuPartialColumns = int64_t{1} << 21;
constexpr int64_t kMaxCpuPartialColumns = int64_t{1} << 19;
// Partial gradients cost memory traffic of their own, so each must stand for several rows.
constexpr int64_t kMinRowsPerSlot = 4;

int64_t max_gpu_slots(int64_t groups, int64_t rows, int64_t width) {
  const int64_t slots = min(kMaxGpuPartialColumns / (groups * width), rows / kMinRowsPerSlot);
  const int64_t alignment_period = 8 / std::gcd<int64_t>(width, 8);
  return min(max(slots, alignment_period), rows);
}

struct Problem {
  gpu::RowWork work;
  gpu::Device device;
  int may_sweep, addends;  // Besides x: none, the residual, or `x_bias` too.
  int has_stages;
};

bool is_aligned(const RowView& parameter) {
  return reinterpret_cast<uintptr_t>(parameter.data) % 16 == 0;
}

ForwardPlan plan_forward(Problem problem) {
  auto& [work, device, may_sweep, addends, has_stages] = problem;
  if (may_sweep) {
    if (const auto sweep = gpu::plan_sweep(work, device, sweep_rows(addends > 0 || has_stages)))
      return {true, *sweep};
  }
  work.tile.generalize_if(addends == 2 || has_stages);
  return {false, gpu::plan_walk(work, device)};
}

}  // namespace

ForwardPlan plan(const Forward& norm, const gpu::Device& device) {
  gpu::RowWork work = gpu::row_work(norm.space,
                                    {{norm.x, false, true},
                                     {norm.residual, true, true},
                                     {norm.y, false, false},
                                     {norm.total, true, false}},
                                    kForwardPacks);
  // float16 plus bfloat16 is rounded to float32, also where the sum is not stored.
  if (size_of(norm.total_dtype) > size_of(work.tile.wide)) work.tile.wide = norm.total_dtype;
  const DType dtype = norm.parameter_dtype();
  const bool has_one_type = (dtype == norm.x.dtype || dtype == DType::kFloat32) &&
                            (!norm.bias || norm.bias.dtype == dtype);
  const bool may_sweep = (has_one_type || norm.has_stages()) && is_aligned(norm.weight) &&
                         is_aligned(norm.bias) && is_aligned(norm.x_bias) &&
                         is_aligned(norm.quantized.smooth) && is_aligned(norm.quantized.values);
  const Problem problem{work, device, may_sweep, norm.residual ? 1 + bool(norm.x_bias) : 0,
                        norm.has_stages()};
  static auto& plans = *new Memo<Problem, ForwardPlan>;
  return plans.get(problem, [&] { return plan_forward(problem); });
}

gpu::TeamPlan plan(const Backward& norm, const gpu::Device& device) {
  const RowSpace& space = norm.space;
  gpu::RowWork work = gpu::row_work(space,
                                    {{norm.total, true, true},
                                     {norm.d_y, false, true},
                                     {norm.d_total, true, true},
                                     {norm.d_x, false, false},
                                     {norm.d_residual, true, false}},
                                    kBackwardPacks);
  const bool has_one_type = work.tile.narrow == work.tile.wide;
  work.tile.generalize_if(!norm.d_y || (norm.d_residual && has_one_type) || norm.d_x_bias ||
                          norm.d_mean || norm.d_inv_std || norm.dropout);
  if (norm.parameter_gradients())
    work.max_slots = max_gpu_slots(space.groups, space.rows, space.width);
  static auto& plans = *new Memo<Problem, gpu::TeamPlan>;
  return plans.get({work, device}, [&] { return gpu::plan_walk(work, device); });
}

// A strip of about 8192 elements stays in the first cache, beside those of the other blocks.
int column_lanes(int64_t rows, int64_t columns) {
  const int64_t wanted =
      clamp<int64_t>(ceil_power_of_two(8192 / kThreadColumns / rows + 1) / 2, 8, 256);
  return min(wanted, ceil_power_of_two(ceil_div(columns, kThreadColumns)));
}

int columns_per_part(bool gpu, int64_t rows, int64_t columns) {
  return gpu ? min(column_lanes(rows, columns), kMostLanesToAPart) * kThreadColumns : kCpuColumns;
}

int64_t split_bytes(int64_t groups, int64_t rows, int64_t width, int64_t accumulator_bytes) {
  const int64_t segments = gpu::max_segments(width);
  return segments == 1 ? 0 : round_up(groups * rows * segments * 4 * accumulator_bytes, kAlignment);
}

int64_t cpu_slots(int64_t groups, int64_t rows, int64_t width) {
  const int64_t worth_a_task = ceil_div(rows * width, int64_t{1} << 15);
  const int64_t affordable = max<int64_t>(kMaxCpuPartialColumns / width, 8) / groups;
  const int64_t by_rows = max(rows / (4 * kMinRowsPerSlot), min<int64_t>(rows / 2, 4));
  return max<int64_t>(min(min(worth_a_task, affordable), by_rows), 1);
}

SlotSums redirect_gradients(Backward& norm, char* workspace, int64_t slots) {
  const RowSpace& space = norm.space;
  const DType dtype = accumulator_of(norm.total_dtype);
  SlotSums sums{};
  for (RowView* gradient : {&norm.d_weight, &norm.d_bias, &norm.d_x_bias}) {
    if (!*gradient) continue;
    sums.results[sums.count] = *gradient;
    sums.partials[sums.count++] = *gradient =
        dense_view(workspace, dtype, space, slots, space.width);
    workspace += round_up(space.groups * slots * space.width * size_of(dtype), kAlignment);
  }
  return sums;
}

int64_t workspace_bytes(bool gpu, int64_t groups, int64_t rows, int64_t width,
                        int64_t accumulator_bytes, int64_t parameter_gradients) {
  const int64_t slots = (gpu ? max_gpu_slots : cpu_slots)(groups, rows, width);
  const int64_t partials =
      parameter_gradients * round_up(groups * slots * width * accumulator_bytes, kAlignment);
  if (!gpu) return partials;
  return split_bytes(groups, rows, width, accumulator_bytes) + (slots > 1 ? partials : 0);
}

}  // namespace jax_ops::norm
