// What the reductions' GPU kernels share. A thread adds values to its state in batches. kFields is
// what a kernel works out, or 0 for whatever the call wants.
#pragma once

#include "build_facts.h"
#include "core/buffer.h"
#include "gpu/device/pack.h"
#include "gpu/device/scalar_math.h"
#include "gpu/tile/mask.h"
#include "ops/reduce/kernels.h"

namespace jax_ops::reduce {

using namespace gpu;

template <class Acc>
using State = RowReducer<ScalarMath<Acc>>;

template <class Acc, class Visitor>
JAX_OPS_DEVICE void visit_element(DType dtype, Visitor visit) {
  if constexpr (sizeof(Acc) == 8) {
    visit(double{});
  } else {
    visit_float<4>(dtype, visit);
  }
}

// `counts` has a bit for each value.
template <class Acc, int kCount, class Place>
JAX_OPS_DEVICE void add(State<Acc>& state, uint32_t fields, Acc (&values)[kCount], uint32_t counts,
                        Place place) {
  state.add(fields, values, vendor::count_ones(counts), place, [&](Acc identity) {
    if (counts == ~0u >> (32 - kCount)) return;
    vendor::obscure(counts);  // Or every test is kept for the next call.
    unrolled<kCount>([&](int i) { values[i] = counts >> i & 1 ? values[i] : identity; });
  });
}

// Of `value(i)` at the places from `first` on, which all count.
template <int kCount, class Acc, class Value>
JAX_OPS_DEVICE void add_all(State<Acc>& state, uint32_t fields, int first, Value value) {
  const auto batch = Fragment<Acc, kCount>::generate(value);
  state.count = first;  // So that states which go in step share their divisions.
  state.add(fields, batch.values, kCount, [&](int i) { return first + i; }, [](Acc) {});
}

template <class Acc>
JAX_OPS_DEVICE void store(const Reduction& reduction, uint32_t fields, const State<Acc>& state,
                          int64_t place) {
  reduction.finish(fields, state, [&](int output, auto value) {
    reinterpret_cast<decltype(value)*>(reduction.outputs[output])[place] = value;
  });
}

template <class Accumulator, uint32_t kWorkedOut>
struct Work {
  using Acc = Accumulator;
  static constexpr uint32_t kFields = kWorkedOut;
};

template <uint32_t kFields, uint32_t... kOthers, class Visitor>
void visit_first_of(const Reduction& reduction, Visitor visit) {
  if constexpr (kFields != 0) {
    if (reduction.where || reduction.wanted & ~kFields)
      return visit_first_of<kOthers...>(reduction, visit);
  }
  visit(Work<float, kFields>{});
}

// Calls `visit` with the first Work that has all that is wanted. The last takes any call.
template <class Visitor>
void visit_work(const Reduction& reduction, Visitor visit) {
  if constexpr (build::kGpuHasFloat64) {
    if (reduction.dtype == DType::kFloat64) return visit(Work<double, 0>{});
  }
  visit_first_of<bit(kSum) | bit(kSquares) | bit(kCount), bit(kMax), bit(kMax) | bit(kArgMax),
                 bit(kSum) | bit(kCount) | bit(kMean) | bit(kDrift) | bit(kDeviations),
                 bit(kLevel) | bit(kExponentials), 0>(reduction, visit);
}

}  // namespace jax_ops::reduce
