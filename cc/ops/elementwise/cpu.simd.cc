// One tile of an elementwise call on the CPU.
#include <utility>

#include "cpu/vector_math.h"
#include "ops/elementwise/kernels.h"

namespace jax_ops::elementwise {
namespace {

using namespace cpu::JAX_OPS_ISA;

constexpr int kRowsAhead = 16, kMostPrefetched = 512, kBytesAhead = 2048;

template <class V, int kFirst, int... kLane>
JAX_OPS_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...>) {
  return V{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// Interleaving the first half of the rows with the second, log2(n) times, transposes n × n.
template <class V, int kSide>
JAX_OPS_INLINE void transpose(V (&rows)[kSide]) {
  constexpr auto kAll = std::make_integer_sequence<int, kSide>{};
  JAX_OPS_UNROLL
  for (int done = 1; done < kSide; done *= 2) {
    V mixed[kSide];
    JAX_OPS_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave<V, 0>(rows[i], rows[i + kSide / 2], kAll);
      mixed[2 * i + 1] = interleave<V, kSide / 2>(rows[i], rows[i + kSide / 2], kAll);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
}

// Between a few planes and their interleaving, as for an image's channels. The compiler finds the
// shuffles.
template <class T, int kPlanes, bool kFromPlanes>
[[gnu::optimize("O3")]] void weave(const char* __restrict from, char* __restrict to,
                                   const int64_t* planes, int count) {
  int64_t starts[kPlanes];
  for (int plane = 0; plane < kPlanes; ++plane) starts[plane] = planes[plane];
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    JAX_OPS_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int64_t apart = starts[plane] + i * sizeof(T),
                    woven = (i * kPlanes + plane) * sizeof(T);
      *reinterpret_cast<T*>(to + (kFromPlanes ? woven : apart)) =
          *reinterpret_cast<const T*>(from + (kFromPlanes ? apart : woven));
    }
  }
}

// By squares of 16 bytes a side, which every instruction set shuffles quickly. The last square of a
// row or a column is moved back to fit.
template <class T>
void turn_matrix(const Copy& copy, const char* from, char* to) {
  constexpr int kSide = 16 / sizeof(T);
  const int64_t *sources = copy.source_rows.data(), *targets = copy.target_rows.data();
  const int height = copy.source_rows.size(), width = copy.target_rows.size();
  if constexpr (kSide > 1) {
    if (height >= kSide && width >= kSide) {
      for (int top = 0; top < height; top += kSide) {
        const int row = min(top, height - kSide);
        for (int later = top + kRowsAhead; later < min(top + kRowsAhead + kSide, height); ++later)
          prefetch(from + sources[later], min<int>(width * sizeof(T), kMostPrefetched));
        for (int left = 0; left < width; left += kSide) {
          const int column = min(left, width - kSide);
          Vector<T, kSide> square[kSide];
          JAX_OPS_UNROLL
          for (int i = 0; i < kSide; ++i)
            __builtin_memcpy(&square[i], from + sources[row + i] + column * sizeof(T), 16);
          transpose(square);
          JAX_OPS_UNROLL
          for (int i = 0; i < kSide; ++i)
            __builtin_memcpy(to + targets[column + i] + row * sizeof(T), &square[i], 16);
        }
      }
      return;
    }
  }
  if (height < kSide && copy.is_target_dense) {
    if (height == 2) return weave<T, 2, true>(from, to, sources, width);
    if (height == 3) return weave<T, 3, true>(from, to, sources, width);
  }
  if (width < kSide && copy.is_source_dense) {
    if (width == 2) return weave<T, 2, false>(from, to, targets, height);
    if (width == 3) return weave<T, 3, false>(from, to, targets, height);
  }
  const auto move = [&](int row, int column) {
    __builtin_memcpy(to + targets[column] + row * sizeof(T),
                     from + sources[row] + column * sizeof(T), sizeof(T));
  };
  for (int outer = 0; outer < min(height, width); ++outer) {
    if (height < width) {
      for (int column = 0; column < width; ++column) move(outer, column);
    } else {
      for (int row = 0; row < height; ++row) move(row, outer);
    }
  }
}

void run_copy(const Copy& copy, const char* from, char* to) {
  if (copy.source_rows.empty()) {
    const auto& runs = copy.matrices;
    for (size_t i = 0; i < runs.size(); ++i) {
      const auto& later = runs[min(i + kRowsAhead, runs.size() - 1)];
      const int64_t bytes = min<int64_t>(copy.run_bytes, kMostPrefetched);
      prefetch(from + later.from, bytes), prefetch(to + later.to, bytes);
      __builtin_memcpy(to + runs[i].to, from + runs[i].from, copy.run_bytes);
    }
    return;
  }
  visit_bits(copy.element_bytes, [&](auto bits) {
    for (const auto& matrix : copy.matrices) {
      const auto& next = *min(&matrix + 1, &copy.matrices.back());
      const int64_t bytes = min<int64_t>(copy.target_rows.size() * sizeof(bits), kMostPrefetched);
      for (size_t row = 0; row < min<size_t>(copy.source_rows.size(), kRowsAhead); ++row)
        prefetch(from + next.from + copy.source_rows[row], bytes);
      turn_matrix<decltype(bits)>(copy, from + matrix.from, to + matrix.to);
    }
  });
}

using Places = char* [kTiledArrays];
constexpr int kAtOnce = 8, kLargestBatch = kAtOnce * kLanes<float>;

// The last batch is moved back to fit. A tile of less than one is in buffers, which have room.
template <class Use>
JAX_OPS_INLINE void for_batches(int elements, int batch, Use use) {
  for (int first = 0; first < elements; first += batch) use(max(min(first, elements - batch), 0));
}

template <class Acc>
struct Lanes : VectorMath<Acc> {
  template <class Function>
  JAX_OPS_INLINE static void map(Vector<Acc> (&values)[kAtOnce], Function function) {
    for (auto& value : values) value = function(value);
  }
};

template <class Acc>
[[gnu::flatten]] void compute_real(const Formula& formula, const char* scales, int elements,
                                   const Places& places) {
  constexpr int kWidth = kLanes<Acc>;
  for_batches(elements, kAtOnce * kWidth, [&](int first) {
    const auto each = [&](int array, auto element, auto use) {
      char* const start = places[array] + first * sizeof(element);
      prefetch(start + kBytesAhead, kAtOnce * kWidth * sizeof(element));
      JAX_OPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) use(i, start + i * kWidth * sizeof(element));
    };
    const auto load = [&](int array, Vector<Acc>(&values)[kAtOnce]) {
      const auto as = [&](auto element) {
        each(array, element, [&](int i, const char* from) {
          values[i] = Stored<decltype(element), Acc>::load(from, kWidth).widen();
        });
      };
      formula.dtypes[array] == DType::kUInt8 ? as(uint8_t{})
                                             : visit_float<sizeof(Acc)>(formula.dtypes[array], as);
    };
    Vector<Acc> totals[kAtOnce] = {};
    evaluate<RealArithmetic<Lanes<Acc>>>(formula, scales, load, totals);
    visit_float<sizeof(Acc)>(formula.dtypes[kResult], [&](auto element) {
      each(kResult, element, [&](int i, char* to) {
        Stored<decltype(element), Acc>::round(totals[i]).store(to, kWidth);
      });
    });
  });
}

template <class T>
[[gnu::flatten]] void compute_complex(const Formula& formula, const char* scales, int elements,
                                      const Places& places) {
  using Batch = Complex<T>[kAtOnce];
  for_batches(elements, kAtOnce, [&](int first) {
    const size_t byte = first * sizeof(Complex<T>);
    Batch totals = {};
    const auto load = [&](int array, Batch& values) {
      __builtin_memcpy(values, places[array] + byte, sizeof(Batch));
    };
    evaluate<ComplexArithmetic<T>>(formula, scales, load, totals);
    __builtin_memcpy(places[kResult] + byte, totals, sizeof(Batch));
  });
}

}  // namespace

template <>
void CpuTile<kIsa>::run(const Formula& formula, const CpuPlan& plan, uint32_t tile) {
  const auto corner = [&](int array) {
    return formula.data[array] + plan.grid.offset(array, tile);
  };
  if (formula.only_moves()) return run_copy(plan.copies[1], corner(1), corner(kResult));

  alignas(64) char buffers[kTiledArrays][kBufferBytes];
  const auto is_buffered = [&](int array) {
    return !plan.copies[array].is_one_run() || plan.elements < kLargestBatch;
  };
  Places places;
  for (int array = 0; array <= formula.terms; ++array) {
    places[array] = is_buffered(array) ? buffers[array] : corner(array);
    if (array != kResult && is_buffered(array))
      run_copy(plan.copies[array], corner(array), buffers[array]);
  }
  const DType wide = formula.dtypes[kScales];
  const auto compute = wide == DType::kFloat32     ? compute_real<float>
                       : wide == DType::kFloat64   ? compute_real<double>
                       : wide == DType::kComplex64 ? compute_complex<float>
                                                   : compute_complex<double>;
  compute(formula, corner(kScales), plan.elements, places);
  if (is_buffered(kResult)) run_copy(plan.copies[kResult], buffers[kResult], corner(kResult));
}

}  // namespace jax_ops::elementwise
