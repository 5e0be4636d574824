// Shares the norms' rows among the CPU's threads.
#include "cpu/parallel.h"
#include "ops/norm/cpu_rows.h"
#include "ops/norm/kernels.h"

namespace jax_ops::norm {
namespace {

constexpr int64_t kSumColumns = 1024;

template <class Body>
void for_row_ranges(cpu::Pool& pool, const RowSpace& space, int64_t parts, Body body) {
  const int64_t share = space.rows / parts, longer = space.rows % parts;
  pool.for_parts(space.groups, parts, share * space.width, [&](uint32_t group, int64_t part) {
    const int64_t begin = part * share + min(part, longer);
    body(RowRange{group, begin, begin + share + (part < longer)}, part);
  });
}

int64_t task_sized_parts(const RowSpace& space) {
  // A task converts the parameters before its first row, which several rows should pay for.
  return min(ceil_div(space.rows * space.width, cpu::kTaskElements),
             max<int64_t>(space.rows / 16, min<int64_t>(space.rows, 16)));
}

void prepare_results(const RowSpace& space, std::initializer_list<RowView> results) {
  for (const RowView& result : results) {
    const int64_t bytes = space.groups * space.rows * space.width * size_of(result.dtype);
    if (result) cpu::prefer_huge_pages(result.data, bytes);
  }
}

template <class Arguments>
void for_columns(const Arguments& norm, cpu::Pool& pool,
                 void (*body)(const Arguments&, uint32_t, int64_t)) {
  const RowSpace& space = norm.space;
  pool.for_parts(space.groups, ceil_div(space.width, kCpuColumns), space.rows * kCpuColumns,
                 [&](uint32_t group, int64_t part) { body(norm, group, part); });
}

}  // namespace

void run_down(const Forward& norm, cpu::Pool& pool) {
  prepare_results(norm.space, {norm.y, norm.total});
  for_columns(norm, pool,
              cpu::visit_instruction_set([](auto isa) { return &CpuRows<isa>::forward_columns; }));
}

void run_down(const Backward& norm, cpu::Pool& pool) {
  prepare_results(norm.space, {norm.d_x, norm.d_residual});
  for_columns(norm, pool,
              cpu::visit_instruction_set([](auto isa) { return &CpuRows<isa>::backward_columns; }));
}

void run(const Forward& norm, cpu::Pool& pool) {
  const auto forward = cpu::visit_instruction_set([](auto isa) { return &CpuRows<isa>::forward; });
  prepare_results(norm.space, {norm.y, norm.total});
  for_row_ranges(pool, norm.space, task_sized_parts(norm.space),
                 [&](const RowRange& rows, int64_t) { forward(norm, rows); });
}

void run(const Backward& norm, cpu::Pool& pool) {
  const auto backward =
      cpu::visit_instruction_set([](auto isa) { return &CpuRows<isa>::backward; });
  const auto sum_slots =
      cpu::visit_instruction_set([](auto isa) { return &CpuRows<isa>::sum_slots; });
  const RowSpace& space = norm.space;
  const int64_t slots = norm.parameter_gradients()
                            ? cpu_slots(space.groups, space.rows, space.width)
                            : task_sized_parts(space);
  Backward partial = norm;
  const SlotSums sums = redirect_gradients(partial, norm.workspace, slots);

  prepare_results(space, {norm.d_x, norm.d_residual});
  for_row_ranges(pool, space, slots,
                 [&](const RowRange& rows, int64_t slot) { backward(partial, rows, slot); });
  if (sums.count == 0) return;
  pool.for_parts(space.groups, ceil_div(space.width, kSumColumns),
                 slots * min(space.width, kSumColumns), [&](uint32_t group, int64_t part) {
                   const int64_t column = part * kSumColumns,
                                 end = min(column + kSumColumns, space.width);
                   for (int i = 0; i < sums.count; ++i) {
                     sum_slots(space, sums.partials[i], sums.results[i], group, slots, column, end);
                   }
                 });
}

}  // namespace jax_ops::norm
