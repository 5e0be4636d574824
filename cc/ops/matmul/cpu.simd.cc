// A vector's lanes are rows of the product, so each reduction runs down the lanes with no shuffle,
// and the columns' operand is only ever broadcast, from wherever it lies.
#include "cpu/vector_math.h"
#include "ops/matmul/kernels.h"
#include "ops/matmul/schedule.h"

namespace jax_ops::matmul {
namespace {

using namespace cpu::JAX_OPS_ISA;

// The micro-kernel's sums fill most of the vector registers: 32 of them, or else 16.
constexpr int kMicroVectors = kIsa == cpu::Isa::avx512 || kIsa == cpu::Isa::neon ? 4 : 2;
constexpr int kMicroColumns = 6;
constexpr int kChunkColumns = 2 * kMicroColumns;
constexpr int kBlockColumns = 32 * kChunkColumns;

// `Sum` is what the operands are and products are summed in; `Acc` what the epilogue computes in.
template <class Sum, class Acc>
class Task {
  using Math = VectorMath<Acc>;
  using V = Vector<Acc>;
  using Mask = typename Math::Index;
  using Sums = Vector<Sum>;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr int kMicroRows = kMicroVectors * kWidth;
  static constexpr int kPanels = kCpuTaskRows / kMicroRows;
  static constexpr int kDepth = 1024 / sizeof(Sum);

 public:
  Task(const Product& product, uint32_t group, int split, int64_t first_row)
      : product_(product),
        group_(group),
        split_(split),
        first_row_(first_row),
        rows_(min<int64_t>(product.space.rows - first_row, kCpuTaskRows)) {}

  [[gnu::flatten]] void run() {
    product_.tile_stride = tile_stride(product_, kBlockColumns);
    const TileRange tiles(product_, split_, kBlockColumns);
    RowReducer<Math> reducers[kCpuTaskRows / kWidth];
    for (auto& reducer : reducers) reducer = RowReducer<Math>::identity();

    for (int row = 0; row < kCpuTaskRows; ++row) {
      const bool has_one = row < rows_ && product_.left_out;
      left_out_[row / kWidth][row % kWidth] =
          has_one
              ? max(*reinterpret_cast<const int*>(at(product_.left_out, first_row_ + row, 0)), -1)
              : -1;
      bounds_[row / kWidth][row % kWidth] = row < rows_ ? -Math::kInfinity : Math::kInfinity;
    }
    for (int row = 0; product_.best.k && row < rows_; ++row) {
      for (int i = 0; i < product_.best.k; ++i) heap_of(row).list.set(i, Ranked<Acc>::unfilled());
    }

    for (int tile = tiles.begin; tile >= 0; tile = tiles.after(product_, tile)) {
      const int64_t first = int64_t{tile} * kBlockColumns;
      const int columns = min<int64_t>(product_.space.width - first, kBlockColumns);
      for (int64_t k = 0; k < product_.depth; k += kDepth) {
        const int depth = min<int64_t>(product_.depth - k, kDepth);
        if (tile == tiles.begin || product_.depth > kDepth) pack_rows(k, depth);
        multiply(first, columns, k, depth);
      }
      for (int vector = 0; vector * kWidth < rows_; ++vector) {
        for (int column = 0; column < columns; column += kChunkColumns)
          reduce(reducers[vector], vector, first, column);
      }
    }

    for (int row = 0; product_.best.k && row < rows_; ++row) heap_of(row).sort();
    for (int vector = 0; vector * kWidth < rows_; ++vector) {
      reducers[vector].finish([&](Field field, auto values) {
        using T = std::conditional_t<std::is_same_v<decltype(values), V>, Acc, int>;
        for (int lane = 0; lane < lanes_in(vector); ++lane) {
          product_.store(field, group_, split_, first_row_ + vector * kWidth + lane,
                         static_cast<T>(values[lane]));
        }
      });
    }
  }

 private:
  int lanes_in(int vector) const { return min(rows_ - vector * kWidth, kWidth); }

  char* at(const MatrixView& view, int64_t row, int64_t column) const {
    return view.at(product_.space, group_, row) + column * view.column_stride;
  }

  Acc scalar(int step) const {
    return *reinterpret_cast<const Acc*>(at(product_.terms[step], 0, 0));
  }

  void pack_rows(int64_t first_k, int depth) {
    const MatrixView& view = product_.rows;
    const char* first = at(view, first_row_, first_k);
    for (int row = 0; row < round_up(rows_, kMicroRows); ++row) {
      Sum* to = reinterpret_cast<Sum*>(packed_[row / kMicroRows]) + row % kMicroRows;
      const char* from = first + min(row, rows_ - 1) * view.row_stride;
      for (int k = 0; k < depth; ++k)
        to[k * kMicroRows] = *reinterpret_cast<const Sum*>(from + k * view.column_stride);
    }
  }

  // Columns that lie along K are read in place. Others are far apart, and are gathered first.
  void multiply(int64_t first, int columns, int64_t k, int depth) {
    constexpr int kGathered = 8 * kMicroColumns;
    const MatrixView& view = product_.columns;
    Sum gathered[kDepth][kGathered];
    for (int start = 0; start < columns; start += kGathered) {
      const int count = min(columns - start, kGathered);
      const char* source = at(view, first + start, k);
      int64_t column_stride = view.row_stride, k_stride = view.column_stride;
      if (k_stride > int64_t{sizeof(Sum)}) {
        for (int i = 0; i < depth; ++i)
          __builtin_memcpy(gathered[i], source + i * k_stride, count * sizeof(Sum));
        source = reinterpret_cast<const char*>(gathered), column_stride = sizeof(Sum),
        k_stride = sizeof(gathered[0]);
      }
      for (int panel = 0; panel * kMicroRows < rows_; ++panel) {
        for (int column = 0; column < count; column += kMicroColumns) {
          const char* from[kMicroColumns];
          for (int i = 0; i < kMicroColumns; ++i)
            from[i] = source + min(column + i, count - 1) * column_stride;
          const auto run =
              product_.differences ? &Task::micro_kernel<true> : &Task::micro_kernel<false>;
          (this->*run)(panel, start + column, from, k_stride, depth, k > 0);
        }
      }
    }
  }

  template <bool kDifferences>
  [[gnu::noinline]] void micro_kernel(int panel, int column,
                                      const char* const (&from)[kMicroColumns], int64_t k_stride,
                                      int depth, bool continues) {
    Sums sums[kMicroColumns][kMicroVectors];
    const auto each = [&](auto use) {
#pragma GCC unroll 6
      for (int c = 0; c < kMicroColumns; ++c) {
#pragma GCC unroll 4
        for (int v = 0; v < kMicroVectors; ++v) use(c, v);
      }
    };
    each([&](int c, int v) { sums[c][v] = Sums{}; });
    const auto* rows = packed_[panel];
    for (int64_t offset = 0; depth > 0; --depth, ++rows, offset += k_stride) {
      each([&](int c, int v) {
        const Sums a = (*rows)[v];
        const Sum b = *reinterpret_cast<const Sum*>(from[c] + offset);
        kDifferences ? sums[c][v] -= (a - b) * (a - b) : sums[c][v] += a * b;
      });
    }
    each([&](int c, int v) {
      Sums& total = block_[panel * kMicroVectors + v][column + c];
      total = continues ? total + sums[c][v] : sums[c][v];
    });
  }

  // Calls `use(i, vector)` with each of a chunk's `count` columns of an array, as one value if the
  // rows share it.
  template <class T, class Use>
  void read(const MatrixView& view, int vector, int64_t column, int count, Use use) const {
    const char* first = at(view, first_row_ + vector * kWidth, column);
    for (int i = 0; i < count; ++i) {
      Stored<T, Acc> stored{};
      using Element = std::decay_t<decltype(stored.bits[0])>;
      const auto element = [&](int lane) {
        return *reinterpret_cast<const Element*>(first + lane * view.row_stride +
                                                 i * view.column_stride);
      };
      if (view.row_stride == 0) stored.bits += element(0);
      for (int lane = 0; view.row_stride != 0 && lane < lanes_in(vector); ++lane)
        stored.bits[lane] = element(lane);
      use(i, stored.widen());
    }
  }

  void reduce(RowReducer<Math>& reducer, int vector, int64_t block_start, int offset) {
    const int64_t column = block_start + offset;
    const int count = min<int64_t>(product_.space.width - column, kChunkColumns);
    V values[kChunkColumns];
#pragma GCC unroll 12
    for (int i = 0; i < kChunkColumns; ++i)
      values[i] = __builtin_convertvector(block_[vector][offset + i], V);
    if (product_.differences) {
      for (V& value : values) value = nearness<Math>(value);
    }

    Mask counts[kChunkColumns];
    const bool has_all = find_counts(counts, vector, column, count);
    V added = Math::splat(has_all ? kChunkColumns : 0);
    for (int i = 0; !has_all && i < count; ++i) added = counts[i] ? added + 1 : added;
    const auto leave_out = [&](V identity) {
      for (int i = 0; !has_all && i < kChunkColumns; ++i)
        values[i] = counts[i] ? values[i] : identity;
    };

    const auto apply_steps = [&](bool normalizing) {
      for (uint32_t left = product_.steps_of(normalizing); left; left &= left - 1)
        apply(__builtin_ctz(left), values, vector, column, count);
    };

    apply_steps(false);
    reducer.add(
        product_.wanted, values, added, [&](int i) { return static_cast<int>(column) + i; },
        leave_out);
    if (product_.product) {
      apply_steps(true);
      if (product_.has(kExponential)) leave_out(V{});
      store_product(values, vector, column, count);
    }
    if (!product_.best.k) return;
    Mask reaches{};
#pragma GCC unroll 12
    for (const V& value : values) reaches |= !(value < bounds_[vector]);
    if (any_lane(reaches)) offer(values, has_all ? nullptr : counts, vector, column);
  }

  // Returns true, and may leave `counts` unset, if every element counts.
  bool find_counts(Mask (&counts)[kChunkColumns], int vector, int64_t column, int count) const {
    const int64_t end = product_.width() - column;
    const Mask left_out = left_out_[vector] - static_cast<int>(column);
    if (end >= kChunkColumns && !product_.where &&
        !(product_.left_out && any_lane(left_out >= 0 && left_out < kChunkColumns)))
      return true;
    for (int i = 0; i < kChunkColumns; ++i) counts[i] = i < end ? left_out != i : Mask{};
    if (product_.where) {
      read<unsigned char>(product_.where, vector, column, count,
                          [&](int i, V kept) { counts[i] &= kept != 0; });
    }
    return false;
  }

  // A row's results are a heap with the worst on top, until they are sorted at the end.
  using RowHeap = Heap<BestRow<Acc>, false>;

  RowHeap heap_of(int row) const {
    return {product_.best_row<Acc>(group_, split_, first_row_ + row), product_.best.k};
  }

  [[gnu::noinline]] void offer(const V* values, const Mask* counts, int vector, int column) {
    for (int i = 0; i < kChunkColumns; ++i) {
      const Mask reaches = !(values[i] < bounds_[vector]) & (counts ? counts[i] : ~Mask{});
      if (!any_lane(reaches)) continue;
      for (int lane = 0; lane < lanes_in(vector); ++lane) {
        if (!reaches[lane]) continue;
        const RowHeap heap = heap_of(vector * kWidth + lane);
        const Ranked<Acc> entry{values[i][lane], column + i};
        if (entry.outranks(heap.list.get(0))) heap.replace(0, entry);
        bounds_[vector][lane] = heap.list.get(0).value;
      }
    }
  }

  void apply(int step, V* values, int vector, int64_t column, int count) const {
    if (step == kActivation) {
      return visit_unary<Math>(product_.activation, [&](auto function) {
        for (int i = 0; i < count; ++i) values[i] = function(values[i]);
      });
    }
    if (step == kExponential) {
      V shift;
      read<Acc>(product_.terms[step], vector, 0, 1, [&](int, V term) { shift = term; });
      const Acc inverse = product_.has(kGain) ? 1 / scalar(kGain) : 0;
      for (int i = 0; i < count; ++i) {
        const V tanh = values[i] * inverse, exponential = Math::exp(values[i] + shift);
        values[i] = product_.has(kGain) ? exponential * (1 - tanh * tanh) : exponential;
      }
      return;
    }
    const MatrixView& view = product_.terms[step];
    if (step == kScale || step == kGain) {
      const Acc scale = scalar(step);
      for (int i = 0; i < kChunkColumns; ++i) values[i] *= scale;
      return;
    }
    if (multiplies(step))
      return read<Acc>(view, vector, column, count, [&](int i, V term) { values[i] *= term; });
    visit_float<sizeof(Acc)>(view.dtype, [&](auto element) {
      read<decltype(element)>(view, vector, column, count,
                              [&](int i, V term) { values[i] += term; });
    });
  }

  void store_product(const V* values, int vector, int64_t column, int count) const {
    const MatrixView& view = product_.product;
    char* first = at(view, first_row_ + vector * kWidth, column);
    visit_float<sizeof(Acc)>(view.dtype, [&](auto element) {
      for (int i = 0; i < count; ++i) {
        const auto bits = Stored<decltype(element), Acc>::round(values[i]).bits;
        for (int lane = 0; lane < lanes_in(vector); ++lane) {
          const auto value = bits[lane];
          __builtin_memcpy(first + lane * view.row_stride + i * view.column_stride, &value,
                           sizeof value);
        }
      }
    });
  }

  Product product_;
  uint32_t group_;
  int split_;
  int64_t first_row_;
  int rows_;
  Mask left_out_[kCpuTaskRows / kWidth];
  V bounds_[kCpuTaskRows / kWidth];  // The value on top of each row's heap.
  Sums packed_[kPanels][kDepth][kMicroVectors];
  // One more column keeps a panel's rows out of each other's cache sets.
  Sums block_[kCpuTaskRows / kWidth][kBlockColumns + 1];
};

template <class Sum, class Acc>
[[gnu::noinline]] void run_task(const Product& product, uint32_t group, int split,
                                int64_t first_row) {
  Task<Sum, Acc>(product, group, split, first_row).run();
}

}  // namespace

template <>
void CpuTask<kIsa>::run(const Product& product, uint32_t group, int split, int64_t first_row) {
  const DType dtype = product.rows.dtype;
  const auto run = dtype == DType::kFloat64 ? run_task<double, double>
                   : dtype == DType::kInt32 ? run_task<int, float>
                                            : run_task<float, float>;
  run(product, group, split, first_row);
}

}  // namespace jax_ops::matmul
