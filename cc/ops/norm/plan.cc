#include "ops/norm/plan.h"

#include <numeric>

#include "core/buffer.h"
#include "core/memo.h"
#include "cpu/parallel.h"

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

// What a call has of dropout and quantizing. With kScaling, its results are the total and a
// quantized one that is just the total, scaled by columns and by rows.
enum class Extras { kNone, kScaling, kAny };

Extras extras_of(const Forward& norm) {
  if (!norm.has_stages()) return Extras::kNone;
  const bool does_more = norm.center || norm.bias || norm.x_bias || norm.dropout || norm.inv_std;
  return norm.quantized.values && !does_more ? Extras::kScaling : Extras::kAny;
}

struct Problem {
  gpu::RowWork work;
  gpu::Device device;
  int is_regular;  // Whether the parameters' types and addresses suit the faster kernels.
  int addends;     // Besides x: none, the residual, or `x_bias` too.
  Extras extras;
};

bool is_aligned(const RowView& view) { return reinterpret_cast<uintptr_t>(view.data) % 16 == 0; }

// A multiprocessor has room for several strips of about 8192 elements.
int strip_columns(int64_t rows, int64_t columns) {
  const int64_t wanted = clamp<int64_t>(ceil_power_of_two(8192 / rows + 1) / 2, 32, 1024);
  return min(wanted, ceil_power_of_two(max<int64_t>(columns, kThreadColumns)));
}

ForwardPlan plan_forward(Problem problem) {
  auto& [work, device, is_regular, addends, extras] = problem;
  const bool has_stages = extras != Extras::kNone;
  if (is_regular && extras == Extras::kScaling) {
    work.starts_cheaply = true;
    const gpu::TeamPlan walk = gpu::plan_walk(work, device);
    if (walk.tile.edges == gpu::Edges::kWholePacks) return {ForwardPlan::kQuantized, walk};
  }
  if (is_regular && has_stages) {
    if (const auto held = gpu::plan_hold(work, device)) return {ForwardPlan::kStaged, *held};
  } else if (is_regular) {
    if (const auto sweep = gpu::plan_sweep(work, device, sweep_rows(addends > 0)))
      return {ForwardPlan::kSweep, *sweep};
  }
  work.tile.generalize_if(addends == 2 || has_stages);
  return {ForwardPlan::kWalk, gpu::plan_walk(work, device)};
}

struct BackwardProblem {
  gpu::RowWork work;
  gpu::Device device;
  int has_stages;
};

gpu::TeamPlan plan_backward(BackwardProblem problem) {
  auto& [work, device, has_stages] = problem;
  const gpu::TeamPlan plan = gpu::plan_walk(work, device);
  if (!has_stages || plan.tile.edges != gpu::Edges::kCutPacks) return plan;
  work.tile.edges = gpu::Edges::kUnaligned;  // The typed kernels have stages only for whole packs.
  return gpu::plan_walk(work, device);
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
  const bool is_regular = (has_one_type || norm.has_stages()) && is_aligned(norm.weight) &&
                          is_aligned(norm.bias) && is_aligned(norm.x_bias) &&
                          is_aligned(norm.quantized.smooth) && is_aligned(norm.quantized.values);
  const Problem problem{work, device, is_regular, norm.residual ? 1 + bool(norm.x_bias) : 0,
                        extras_of(norm)};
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
                                    norm.d_x_bias ? kXBiasBackwardPacks : kBackwardPacks);
  const bool has_one_result = work.tile.narrow == work.tile.wide && !norm.has_stages();
  work.tile.generalize_if(!norm.d_y || (norm.d_residual && has_one_result) || norm.d_mean ||
                          norm.d_inv_std);
  if (norm.parameter_gradients())
    work.max_slots = max_gpu_slots(space.groups, space.rows, space.width);
  const BackwardProblem problem{work, device, norm.has_stages()};
  static auto& plans = *new Memo<BackwardProblem, gpu::TeamPlan>;
  return plans.get(problem, [&] { return plan_backward(problem); });
}

StripPlan plan_strips(const RowSpace& space, DType dtype, bool is_backward, int inputs,
                      std::initializer_list<RowView> arrays, const gpu::Device& device) {
  const RowView& leader = *arrays.begin();
  const int columns = strip_columns(space.rows, space.width), bytes = size_of(dtype);
  const int64_t strips = ceil_div(space.width, columns);
  require(space.groups * strips < INT32_MAX && space.rows < INT32_MAX - 8 * kMostStripThreads,
          "too many columns for one launch");
  const auto with = [&](StripPlan::Kernel kernel, int lanes, int64_t thread_rows) -> StripPlan {
    const int span = max(lanes, device.lanes);
    const int threads = clamp<int64_t>(lanes * ceil_power_of_two(ceil_div(space.rows, thread_rows)),
                                       span, kMostStripThreads);
    const int count = 2 + (is_backward && (kernel == StripPlan::kGeneral || shows_drift(bytes)));
    const int sums =
        (threads > span) * threads / span * columns * count * size_of(accumulator_of(dtype));
    return {kernel,
            {Divisor::of(lanes), Divisor::of(strips), threads, sums},
            {space.groups * strips, threads, sums}};
  };

  bool is_typed = space.width % kThreadColumns == 0 && space.group_rank <= 1 && bytes <= 4;
  bool may_hold = space.width * bytes % 16 == 0 && space.width * bytes < INT32_MAX;
  for (const RowView& view : arrays) {
    is_typed &= !view || (view.dtype == dtype && is_aligned(view));
    may_hold &= !view || view.group_strides[0] == leader.group_strides[0];
  }
  if (is_typed && may_hold) {
    // Meeting the other threads costs about as much as a few rows do.
    StripPlan held = with(StripPlan::kHeld, columns * bytes / 16, 16);
    const int64_t parameters = held.launch.shared_bytes + inputs * space.rows * columns * bytes;
    const int64_t shared_bytes = parameters + (1 + inputs) * space.rows * sizeof(float);
    held.strips.parameters_offset = parameters;
    held.launch.shared_bytes = shared_bytes;
    if (shared_bytes <= min(device.shared_per_block, device.shared_per_multiprocessor / 2))
      return held;
  }
  return with(is_typed ? StripPlan::kTyped : StripPlan::kGeneral, columns / kThreadColumns, 8);
}

int columns_per_part(bool gpu, int64_t rows, int64_t columns) {
  return gpu ? min(strip_columns(rows, columns), kMostColumnsToAPart) : kCpuColumns;
}

int64_t split_bytes(int64_t groups, int64_t rows, int64_t width, int64_t accumulator_bytes) {
  const int64_t segments = gpu::max_segments(width);
  return segments == 1 ? 0 : round_up(groups * rows * segments * 4 * accumulator_bytes, kAlignment);
}

int64_t cpu_slots(int64_t groups, int64_t rows, int64_t width) {
  const int64_t worth_a_task = ceil_div(rows * width, cpu::kTaskElements);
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
