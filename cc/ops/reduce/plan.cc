#include "ops/reduce/plan.h"

#include <numeric>

#include "core/memo.h"

namespace jax_ops::reduce {
namespace {

// Hopper's figures: eight waves of warps along rows, and one wave of threads down columns, where
// each part costs a row of fields.
constexpr int64_t kWarps = 132 * 32 * 8, kColumnsAtOnce = 132 * 768 * 4;
constexpr int64_t kCpuTasks = 16;
// One running sum takes no more than this many terms, which keeps float32's accuracy.
constexpr int64_t kLongestStretch = 1 << 18, kLongestColumn = 1 << 14;

}  // namespace

int64_t parts(bool gpu, int64_t groups, int64_t length, int64_t inner) {
  if (inner == 1) {
    const int64_t wanted = (gpu ? kWarps : kCpuTasks) / groups;
    return max(min(wanted, length / (gpu ? 4096 : 32768)), ceil_div(length, kLongestStretch));
  }
  const int64_t columns =
      gpu ? kColumnsAtOnce / groups : max(kCpuTasks * 256 / groups, int64_t{256});
  const int64_t wanted = min(columns / inner, length / (gpu ? 32 : 64));
  const int64_t count = max(wanted, ceil_div(length, kLongestColumn));
  // Rows of whole cache lines, or of whole packs where that is still few parts.
  const int64_t whole = count >= 1024 ? 64 : 4;
  const int64_t unit = gpu && length >= 256 ? whole / std::gcd(inner, whole) : 1;
  return max(count / unit * unit, unit);
}

RowsPlan plan_rows(const Reduction& reduction, const gpu::Device& device) {
  const int64_t length = min(reduction.length, reduction.stretch());
  const bool is_long = length >= 64 && reduction.dtype != DType::kFloat64;
  // A lane should have two batches or more, since merging the lanes costs about as much as one.
  const int64_t lanes = ceil_power_of_two(length / (is_long ? 64 : 24) + 1) / 2;
  // Rows that are a multiple of 32 bytes would meet in few banks of shared memory.
  const int64_t row_bytes = length * size_of(reduction.dtype);
  const bool is_short =
      length < 64 && row_bytes % 32 != 0 && row_bytes * kRowThreads <= device.shared_per_block;
  const int64_t each =
      clamp<int64_t>(192 / row_bytes, 1, ceil_div(reduction.space.groups, kWarps * 32));
  return {static_cast<int>(clamp<int64_t>(lanes, is_long ? 2 : 1, device.lanes)), is_long,
          static_cast<int>(is_short * each * kRowThreads)};
}

SoftmaxPlan plan(const Softmax& softmax, const gpu::Device& device) {
  struct Problem {
    gpu::RowWork work;
    gpu::Device device;
    int is_forward;
  };
  gpu::RowWork work = gpu::row_work(softmax.space,
                                    {{softmax.x, false, true},
                                     {softmax.d_y, false, true},
                                     {softmax.y, false, false},
                                     {softmax.d_x, false, false}},
                                    kSoftmaxPacks);
  work.starts_cheaply = true;
  static auto& plans = *new Memo<Problem, SoftmaxPlan>;
  return plans.get({work, device, !softmax.d_y}, [&]() -> SoftmaxPlan {
    const auto held = softmax.d_y ? std::nullopt : gpu::plan_hold(work, device);
    return {held.has_value(), held ? *held : gpu::plan_walk(work, device)};
  });
}

int64_t softmax_workspace_bytes(int64_t rows, int64_t width, int64_t accumulator_bytes) {
  const int64_t segments = gpu::max_segments(width);
  return segments == 1 ? 0 : rows * segments * 2 * accumulator_bytes;
}

}  // namespace jax_ops::reduce
