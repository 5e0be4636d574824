// Launches a row kernel once, or twice around a merge of its segments' partial results.
#pragma once

#include "gpu/tile/collectives.h"

namespace jax_ops::gpu {

// One warp for each row. Lane 0 has read the first place, which it overwrites.
template <class Reducer>
JAX_OPS_KERNEL(vendor::kMaxWalkThreads)
void merge_segments(Reducer* partials, int64_t segments) {
  Reducer* row = partials + vendor::block_index() * segments;
  Reducer state = Reducer::identity();
  for (int64_t i = vendor::thread_index(); i < segments; i += vendor::lanes()) state.merge(row[i]);
  const Reducer merged = merge_warp(state);
  if (vendor::thread_index() == 0) *row = merged;
}

// Where each segment of each row leaves its reducer.
template <class Reducer>
RowView segment_partials(const RowSpace& space, const TeamPlan& plan, char* workspace) {
  return dense_view(workspace, DType::kUInt8, space, space.rows,
                    plan.layout.segments.value * sizeof(Reducer));
}

template <class Reducer>
void launch_merge(const RowSpace& space, const TeamPlan& plan, char* partials, Stream stream) {
  vendor::launch(merge_segments<Reducer>, {space.groups * space.rows, current_device().lanes},
                 stream, reinterpret_cast<Reducer*>(partials), int64_t{plan.layout.segments.value});
}

// `measuring` is for the first of two passes: `arguments` without the arrays that it does not need.
template <class Reducer, class Arguments>
void launch_rows(void (*kernel)(Arguments, TeamLayout, Split), const Arguments& measuring,
                 const Arguments& arguments, const TeamPlan& plan, char* partials, Stream stream) {
  const auto run = [&](Split split) {
    vendor::launch(kernel, plan.launch, stream,
                   split.pass == Pass::kMeasure ? measuring : arguments, plan.layout, split);
  };
  if (!plan.takes_two_passes()) return run({Pass::kOnly, {}});
  const RowView view = segment_partials<Reducer>(arguments.space, plan, partials);
  run({Pass::kMeasure, view});
  launch_merge<Reducer>(arguments.space, plan, partials, stream);
  run({Pass::kApply, view});
}

}  // namespace jax_ops::gpu
