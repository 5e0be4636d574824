// The elementwise kernels. They differ only in what they do between the images.
#include "gpu/device/vendor.h"
// The vendor header comes first.
#include "build_facts.h"
#include "gpu/device/scalar_math.h"
#include "ops/elementwise/images.h"
#include "ops/elementwise/kernels.h"

namespace jax_ops::elementwise {

using namespace gpu;

// All of a batch is loaded before any is stored, which the compiler could not know to be safe.
// Unrolled, the steps' offsets are operands of the instructions, rather than loads of their own.
template <class T, class Make>
JAX_OPS_DEVICE void store_each(const Elements& elements, Make make) {
  JAX_OPS_UNROLL
  for (int first = 0; first < kMaxSteps; first += kStepsAtOnce) {
    if (first >= elements.plan.steps) return;
    T values[kStepsAtOnce];
    unrolled<kStepsAtOnce>([&](int i) { values[i] = make(first + i); });
    unrolled<kStepsAtOnce>([&](int i) { elements.at<T>(kResult, first + i) = values[i]; });
  }
}

template <class Bits>
JAX_OPS_KERNEL(kMaxThreads)
void move(const JAX_OPS_IN_PLACE Launch launch) {
  walk_tiles<1>(launch, [](const Elements& elements, const char*) {
    store_each<Bits>(elements, [&](int step) { return elements.at<Bits>(1, step); });
  });
}

// A sum of scaled operands that have the result's type.
template <class T, int kTerms>
JAX_OPS_KERNEL(kMaxThreads)
void linear(const JAX_OPS_IN_PLACE Launch launch) {
  walk_tiles<kTerms>(launch, [](const Elements& elements, const char* from) {
    const auto scales = Fragment<float, kTerms>::generate(
        [&](int term) { return reinterpret_cast<const float*>(from)[term]; });
    const auto sum = [&](int step, bool may_be_zero) {
      float total = -0.f;
      unrolled<kTerms>([&](int term) {
        const float x = widen<float>(elements.at<T>(1 + term, step));
        if (!may_be_zero || scales[term] != 0) total += scales[term] * x;
      });
      return narrow<T>(total);
    };
    bool has_zero = false;
    unrolled<kTerms>([&](int term) { has_zero |= scales[term] == 0; });
    if (!has_zero) return store_each<T>(elements, [&](int step) { return sum(step, false); });
    JAX_OPS_ROLLED
    for (int step = 0; step < elements.plan.steps; ++step)
      elements.at<T>(kResult, step) = sum(step, true);
  });
}

template <class Acc>
struct AccurateMath : ScalarMath<Acc> {
  JAX_OPS_DEVICE static Acc exp(Acc x) { return std::exp(x); }

  // For float64 a rolled loop keeps the code small. It works on the first values, and moves the
  // rest along.
  template <int kCount, class Function>
  JAX_OPS_DEVICE static void map(Acc (&values)[kCount], Function function) {
    constexpr int kPart = sizeof(Acc) == 8 ? 1 : kCount;
    JAX_OPS_ROLLED
    for (int turn = 0; turn < kCount / kPart; ++turn) {
      const auto part = Fragment<Acc, kPart>::generate([&](int i) { return function(values[i]); });
      unrolled<kCount - kPart>([&](int i) { values[i] = values[i + kPart]; });
      unrolled<kPart>([&](int i) { values[kCount - kPart + i] = part[i]; });
    }
  }
};

template <class Arithmetic>
JAX_OPS_KERNEL(kMaxThreads)
void general(const JAX_OPS_IN_PLACE Launch launch) {
  using Value = typename Arithmetic::Value;
  walk_tiles<0>(launch, [&](const Elements& elements, const char* scales) {
    const Formula& formula = vendor::first_argument(launch).formula;
    const auto visit_type = [&](int array, auto use) {
      if constexpr (std::is_floating_point_v<Value>) {
        formula.dtypes[array] == DType::kUInt8&& array != kResult
            ? use(uint8_t{})
            : visit_float<sizeof(Value)>(formula.dtypes[array], use);
      } else {
        use(Value{});
      }
    };
    JAX_OPS_ROLLED
    for (int first = 0; first < elements.plan.steps; first += kStepsAtOnce) {
      const auto load = [&](int array, Value(&values)[kStepsAtOnce]) {
        visit_type(array, [&](auto element) {
          unrolled<kStepsAtOnce>([&](int i) {
            values[i] = widen<Value>(elements.at<decltype(element)>(array, first + i));
          });
        });
      };
      Value totals[kStepsAtOnce] = {};
      evaluate<Arithmetic>(formula, scales, load, totals);
      visit_type(kResult, [&](auto element) {
        using T = decltype(element);
        unrolled<kStepsAtOnce>(
            [&](int i) { elements.at<T>(kResult, first + i) = narrow<T>(totals[i]); });
      });
    }
  });
}

using Kernel = void (*)(Launch);

template <class T>
constexpr Kernel kLinear[kMaxTerms] = {linear<T, 1>, linear<T, 2>, linear<T, 3>};

Kernel kernel_for(const Formula& formula) {
  const DType result = formula.dtypes[kResult], wide = formula.dtypes[kScales];
  if (formula.only_moves())
    return visit_bits(size_of(result), [](auto bits) -> Kernel { return move<decltype(bits)>; });
  bool is_linear = wide == DType::kFloat32;
  for (int term = 0; term < formula.terms; ++term) {
    is_linear &= formula.dtypes[1 + term] == result && formula.unary[term] == Unary::kIdentity &&
                 formula.combine[term] == Combine::kAdd;
  }
  if (is_linear) {
    const Kernel* kernels = result == DType::kFloat32   ? kLinear<float>
                            : result == DType::kFloat16 ? kLinear<Float16>
                                                        : kLinear<BFloat16>;
    return kernels[formula.terms - 1];
  }
  if constexpr (build::kGpuHasFloat64) {
    if (wide == DType::kFloat64) return general<RealArithmetic<AccurateMath<double>>>;
    if (wide == DType::kComplex128) return general<ComplexArithmetic<double>>;
  }
  return wide == DType::kComplex64 ? general<ComplexArithmetic<float>>
                                   : general<RealArithmetic<AccurateMath<float>>>;
}

void launch(const Formula& formula, const GpuPlan& plan, Stream stream) {
  static_assert(sizeof(Launch) <= 4096, "the most that every maker's kernels take");
  const LaunchShape shape{plan.blocks, plan.threads, plan.shared_bytes};
  vendor::launch(kernel_for(formula), shape, stream, Launch{formula, plan});
}

}  // namespace jax_ops::elementwise
