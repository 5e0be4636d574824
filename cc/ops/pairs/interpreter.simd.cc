// The CPU's interpreter: one task takes a tile's rows through one split of the columns.
#include <algorithm>
#include <memory>

#include "core/ranked.h"
#include "core/row_reducer.h"
#include "cpu/vector_functions.h"
#include "ops/pairs/bytecode.h"

namespace jax_ops::pairs {
namespace {

using namespace cpu::JAX_OPS_ISA;

template <class To>
struct ConvertVector {
  template <class From>
  JAX_OPS_INLINE static To of(From from) {
    return __builtin_convertvector(from, To);
  }
};

template <int kCount>
using Count = std::integral_constant<int, kCount>;

template <class Acc>
class Task {
 public:
  static constexpr int kWidth = kLanes<Acc>, kRows = kTileVectors * kWidth;

  Task(const Launch& launch, int64_t group, int64_t split, int64_t first_row, int64_t part)
      : launch_(launch),
        group_(group),
        split_(split),
        first_row_(first_row),
        part_(part),
        rows_(min<int64_t>(kRows, launch.rows - first_row)),
        memory_(new Slot[launch.vectors]) {}

  void run() {
    const Instruction *const first = launch_.instructions, *const middle = launch_.for_each_tile;
    offsets_.reset(new int64_t[launch_.buffers.size()]);
    for (size_t buffer = 0; buffer < launch_.buffers.size(); ++buffer)
      offsets_[buffer] = group_offset(buffer);
    for (auto* each = first; each != middle; ++each) execute(*each);
    for (auto* each = middle; each != launch_.end; ++each) start(*each);
    const int64_t end = min((split_ + 1) * launch_.split_columns, launch_.columns);
    for (column_ = split_ * launch_.split_columns; column_ < end; column_ += kTileColumns) {
      if (is_ruled_out()) continue;
      columns_ = min<int64_t>(kTileColumns, end - column_);
      for (auto* each = middle; each != launch_.end; ++each) execute(*each);
    }
    for (auto* each = middle; each != launch_.end; ++each) finish(*each);
  }

 private:
  using Floats = VectorFunctions<Acc>;
  using V = typename Floats::Value;
  using Index = typename Floats::Index;
  using Integer = Conditional<sizeof(Acc) == 8, int64_t, int32_t>;
  using Math = Arithmetic<Floats, Index, typename Floats::Bits, ConvertVector, 8 * sizeof(Acc)>;
  using RowHeap = Heap<BestRow<Acc>, false>;  // The worst is on top, until it is sorted at the end.

  struct alignas(kVectorBytes) Slot {
    V vector;
  };

  // Registers hold floats, integers and masks alike.
  V* vectors(const Register& held) const { return &memory_[held.first].vector; }

  const int64_t* strides(int64_t buffer) const {
    return launch_.strides + buffer * (launch_.rank + 2);
  }

  int64_t column_stride(int64_t buffer) const { return strides(buffer)[launch_.rank + 1]; }

  int64_t group_offset(int64_t buffer) const {
    int64_t offset = 0, left = group_;
    for (int axis = launch_.rank - 1; axis >= 0; left /= launch_.extents[axis--])
      offset += left % launch_.extents[axis] * strides(buffer)[axis];
    return offset;
  }

  bool is_ruled_out() const {
    const int64_t map = launch_.tile_map, square = column_ / kMappedSide;
    if (map < 0) return false;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(launch_.buffers[map]) +
                            offsets_[map] + first_row_ / kMappedSide * strides(map)[launch_.rank];
    return !(words[square / 16] >> square % 16 * 2 & 1);
  }

  // Of one of the task's rows. Past the last it repeats.
  template <class T>
  T* address(int64_t buffer, int row, int64_t column) const {
    const int64_t* own = strides(buffer) + launch_.rank;
    return reinterpret_cast<T*>(launch_.buffers[buffer]) + offsets_[buffer] +
           (first_row_ + min(row, rows_ - 1)) * own[0] + column * own[1];
  }

  template <class Operand, int kArity, class Operation>
  JAX_OPS_INLINE void map(const Instruction& at, Operation operation) const {
    const Register to = at.result, a = at.a, b = at.b, c = at.c;
    const V *first = vectors(a), *second = vectors(b), *third = vectors(c);
    const auto apply = [&](int r) __attribute__((always_inline)) {
      return V(operation(Operand(first[r * a.row_stride]),
                         kArity > 1 ? Operand(second[r * b.row_stride]) : Operand{},
                         kArity > 2 ? Operand(third[r * c.row_stride]) : Operand{}));
    };
    V* result = vectors(to);
    for (int left = to.column_stride ? columns_ : 1; left > 0; --left) {
      if (to.row_stride) {
#pragma GCC unroll 4
        for (int r = 0; r < kTileVectors; ++r) result[r] = apply(r);
      } else {
        *result = apply(0);
      }
      result += to.column_stride, first += a.column_stride;
      second += b.column_stride, third += c.column_stride;
    }
  }

  void execute(const Instruction& at) {
#define JAX_OPS_CASE(opcode, Operand, function, arity)                                         \
  case Opcode::opcode:                                                                         \
    return map<Operand, arity>(at, [](auto a, auto b, auto c) __attribute__((always_inline)) { \
      return function<Math>(a, b, c);                                                          \
    });
#define JAX_OPS_FLOAT(name, arity, ...) JAX_OPS_CASE(float_##name, V, floats::name, arity)
#define JAX_OPS_INTEGER(name, arity, ...) JAX_OPS_CASE(integer_##name, Index, integers::name, arity)
    switch (at.opcode) {
      JAX_OPS_FLOAT_OPERATIONS(JAX_OPS_FLOAT)
      JAX_OPS_INTEGER_OPERATIONS(JAX_OPS_INTEGER)
      case Opcode::select:
        return map<Index, 3>(at, [](Index a, Index b, Index c) { return (a & b) | (~a & c); });
      case Opcode::number: *vectors(at.result) = V(Index{} + Integer(at.details[0])); return;
      case Opcode::read_float:
      case Opcode::read_integer: return read<Integer>(at);
      case Opcode::read_boolean: return read<bool>(at);
      case Opcode::look_up: return look_up(at);
      case Opcode::dot: return multiply(at, [](V& sum, V a, Acc b, int64_t) { sum += a * b; });
      case Opcode::distance: return add_squares(at);
      case Opcode::sum: return add_to_sum(at);
      case Opcode::weighted_sum: return add_values(at, vectors(at.result));
      case Opcode::softmax: return add_to_softmax(at);
      case Opcode::add_to_columns: return add_to_columns(at);
      case Opcode::add_to_element: return add_to_element(at);
      case Opcode::add_to_table: return add_to_table(at);
      case Opcode::best: return offer(at);
      case Opcode::product: return each_weight(at, [&](int r, V x) { vectors(at.result)[r] *= x; });
    }
#undef JAX_OPS_INTEGER
#undef JAX_OPS_FLOAT
#undef JAX_OPS_CASE
  }

  template <class T>
  void read(const Instruction& at) const {
    const int64_t buffer = at.details[0], step = column_stride(buffer);
    const auto bits = [](T element) { return kIsSame<T, bool> ? -Integer{element} : element; };
    const Register to = at.result;
    const int columns = to.column_stride ? columns_ : 1;
    V* const result = vectors(to);
    for (int row = 0; row < (to.row_stride ? kRows : 1); ++row) {
      const T* from = address<T>(buffer, row, column_) + at.details[1];
      for (int c = 0; c < columns; ++c) {
        const Integer element = bits(from[c * step]);
        V* const first = result + c * to.column_stride;
        if (!to.row_stride) *first = V(Index{} + element);
        if (to.row_stride)
          __builtin_memcpy(reinterpret_cast<Acc*>(first) + row, &element, sizeof(Acc));
      }
    }
  }

  void look_up(const Instruction& at) const {
    const int64_t buffer = at.details[0], row_step = strides(buffer)[launch_.rank];
    const Register to = at.result;
    for (int c = 0; c < (to.column_stride ? columns_ : 1); ++c) {
      const Integer* const table = address<Integer>(buffer, 0, column_ + c);
      for (int r = 0; r < (to.row_stride ? kTileVectors : 1); ++r) {
        const Index places = Index(vectors(at.a)[c * at.a.column_stride + r * at.a.row_stride]);
        Index found;
        for (int lane = 0; lane < kWidth; ++lane)
          found[lane] = table[min(r * kWidth + lane, rows_ - 1) * row_step + places[lane]];
        vectors(to)[c * to.column_stride + r] = V(found);
      }
    }
  }

  // For each of `count` numbers x, and each vector of rows r: the sum over k of terms made of
  // `rows[k][r]` and `numbers[x * stride + k * step]`, in `result[x][r]`.
  template <bool kAdds, class Add>
  JAX_OPS_INLINE static void accumulate(V* result, int64_t count, const V* rows, int64_t depth,
                                        const Acc* numbers, int64_t stride, int64_t step, Add add) {
    // As many as the processor has registers for. Each loaded vector then serves four numbers.
    constexpr int kVectors = kIsa == cpu::Isa::avx512 || kIsa == cpu::Isa::neon ? 4 : 2;
    const auto block = [&](auto numbers_at_once, auto vectors_at_once, int64_t first,
                           int vector) __attribute__((always_inline)) {
      constexpr int kNumbers = numbers_at_once, kCount = vectors_at_once;
      V sums[kNumbers][kCount] = {};
      const Acc* own = numbers + first * stride;
      for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
        for (int i = 0; i < kNumbers * kCount; ++i) {
          const int x = i / kCount, r = i % kCount;
          add(sums[x][r], rows[k * kTileVectors + vector + r], own[x * stride + k * step], k);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kNumbers * kCount; ++i) {
        const int x = i / kCount, r = i % kCount;
        V& to = result[(first + x) * kTileVectors + vector + r];
        to = kAdds ? to + sums[x][r] : sums[x][r];
      }
    };
    int64_t first = 0;
    for (; first + 4 <= count; first += 4) {
      for (int vector = 0; vector < kTileVectors; vector += kVectors)
        block(Count<4>{}, Count<kVectors>{}, first, vector);
    }
    for (; first < count; ++first) block(Count<1>{}, Count<kTileVectors>{}, first, 0);
  }

  template <class Add>
  JAX_OPS_INLINE void multiply(const Instruction& at, Add add) const {
    const int64_t length = at.details[2];
    accumulate<false>(vectors(at.result), columns_, vectors(at.a), length,
                      address<Acc>(at.details[1], 0, column_), column_stride(at.details[1]), 1,
                      add);
  }

  void add_squares(const Instruction& at) const {
    if (at.details[3] < 0)
      return multiply(at, [](V& sum, V a, Acc b, int64_t) { sum += (a - b) * (a - b); });
    const Acc* scales = address<Acc>(at.details[3], 0, 0);
    multiply(at, [=](V& sum, V a, Acc b, int64_t k) { sum += scales[k] * (a - b) * (a - b); });
  }

  template <class Use>
  JAX_OPS_INLINE void each_weight(const Instruction& at, Use use) const {
    const V* weights = vectors(at.a);
    for (int c = 0; c < columns_; ++c, weights += at.a.column_stride) {
#pragma GCC unroll 4
      for (int r = 0; r < kTileVectors; ++r) use(r, weights[r * at.a.row_stride]);
    }
  }

  // Each tile is summed apart, which keeps a long sum accurate.
  void add_to_sum(const Instruction& at) const {
    V sums[kTileVectors] = {};
    const V* factors = vectors(at.b);
    each_weight(at, [&](int r, V weight) {
      sums[r] += weight * factors[r * at.b.row_stride];
      if (r == kTileVectors - 1) factors += at.b.column_stride;
    });
    for (int r = 0; r < kTileVectors; ++r) vectors(at.result)[r] += sums[r];
  }

  // The weights, in `b`, have a whole tile of their own.
  void add_values(const Instruction& at, V* sums) const {
    const int64_t length = at.details[2], values = at.details[1];
    for (int first = 0, end; first < columns_; first = end + 1) {
      for (end = first; end < columns_ && is_present(column_ + end);) ++end;
      accumulate<true>(sums, length, vectors(at.b) + first * kTileVectors, end - first,
                       address<Acc>(values, 0, column_ + first), 1, column_stride(values),
                       [](V& sum, V a, Acc b, int64_t) { sum += a * b; });
    }
  }

  bool is_present(int64_t column) const {
    return launch_.present_columns < 0 || *address<bool>(launch_.present_columns, 0, column);
  }

  // Here the lanes are elements of the values. Its state has those of each row, kRows at a time.
  void add_to_columns(const Instruction& at) const {
    const int64_t buffer = at.details[0], length = at.details[2];
    for (int64_t first = 0; first < length; first += kRows) {
      V sums[kTileColumns * kTileVectors];
      accumulate<false>(sums, columns_, vectors(at.result) + first * kTileVectors, rows_,
                        reinterpret_cast<const Acc*>(vectors(at.b)), kRows, 1,
                        [](V& sum, V a, Acc b, int64_t) { sum += a * b; });
      const int count = min<int64_t>(kRows, length - first);
      for (int c = 0; c < columns_; ++c) {
        Acc* const to = address<Acc>(buffer, 0, column_ + c) + part_ * at.details[3] + first;
        const Acc* const from = reinterpret_cast<const Acc*>(sums + c * kTileVectors);
        for (int i = 0; i < count; ++i) to[i] += from[i];
      }
    }
  }

  void hold_values_of_rows(const Instruction& at) const {
    const int64_t length = at.details[2], present = launch_.present_rows;
    for (int row = 0; row < rows_; ++row) {
      const Acc* const from = address<Acc>(at.details[1], row, 0);
      const bool counts = present < 0 || *address<bool>(present, row, 0);
      for (int64_t first = 0; first < length; first += kRows) {
        Acc* const to = reinterpret_cast<Acc*>(vectors(at.result) + (first + row) * kTileVectors);
        const int count = counts ? min<int64_t>(kRows, length - first) : 0;
        std::fill(std::copy_n(from + first, count, to), to + kRows, 0);
      }
    }
  }

  template <class T>
  T element(const Register& held, int row, int c) const {
    const V* vector = vectors(held) + c * held.column_stride + row / kWidth * held.row_stride;
    return bit_cast<T>(reinterpret_cast<const Acc*>(vector)[row % kWidth]);
  }

  void add_to_element(const Instruction& at) const {
    const int64_t buffer = at.details[0], step = column_stride(buffer);
    for (int row = 0; row < rows_; ++row) {
      Acc* const to = address<Acc>(buffer, row, column_) + at.details[1] + part_ * at.details[2];
      for (int c = 0; c < columns_; ++c) to[c * step] += element<Acc>(at.a, row, c);
    }
  }

  // An entry may take billions of weights, so it keeps what each addition rounds away. A run of
  // pairs with one place is first summed in a register.
  void add_to_table(const Instruction& at) const {
    const int64_t buffer = at.details[0], step = column_stride(buffer);
    Acc *entry = nullptr, run = 0;
    const auto flush = [&] {
      if (run == 0) return;
      const Acc sum = entry[0] + run, added = sum - entry[0];
      entry[1] += (entry[0] - (sum - added)) + (run - added);
      entry[0] = sum, run = 0;
    };
    for (int row = 0; row < rows_; ++row) {
      Acc* const table = address<Acc>(buffer, row, column_) + part_ * at.details[1];
      for (int c = 0; c < columns_; ++c) {
        Acc* const own = table + c * step + 2 * int64_t{element<Integer>(at.b, row, c)};
        if (own != entry) flush(), entry = own;
        run += element<Acc>(at.a, row, c);
      }
    }
    flush();
  }

  // Its state is the maximum, the total, and then the sums of the values. `b` is for its own use.
  void add_to_softmax(const Instruction& at) const {
    V *const state = vectors(at.result), *const sums = state + 2 * kTileVectors;
    V largest[kTileVectors], totals[kTileVectors] = {};
    for (int r = 0; r < kTileVectors; ++r) largest[r] = state[r];
    each_weight(at, [&](int r, V score) { largest[r] = Math::max_number(largest[r], score); });
    for (int r = 0; r < kTileVectors; ++r) {
      if (!any_lane(largest[r] > state[r])) continue;
      LogSumExp<Math> row{state[r], state[kTileVectors + r]};
      const V factor = row.make_room(largest[r]);
      state[r] = largest[r] = row.level, state[kTileVectors + r] = row.sum;
      for (int64_t i = 0; i < at.details[2]; ++i) sums[i * kTileVectors + r] *= factor;
    }
    V* weights = vectors(at.b);
    each_weight(at,
                [&](int r, V score) { totals[r] += * weights++ = Math::exp(score - largest[r]); });
    for (int r = 0; r < kTileVectors; ++r) state[kTileVectors + r] += totals[r];
    if (at.details[1] >= 0) add_values(at, sums);
  }

  RowHeap heap_of(const Instruction& at, int row) const {
    const int64_t values = at.details[0];
    return {{address<Acc>(values, row, split_), address<int>(values + 1, row, split_)},
            static_cast<int>(at.details[1])};
  }

  // Its state is the value that each row's worst entry has.
  void offer(const Instruction& at) const {
    V* const bounds = vectors(at.result);
    for (int c = 0; c < columns_; ++c) {
      for (int r = 0; r < kTileVectors; ++r) {
        const auto of = [&](const Register& held) {
          return vectors(held)[c * held.column_stride + r * held.row_stride];
        };
        const V values = of(at.a);
        const Index reaches = ~(values < bounds[r]) & Index(of(at.b));
        if (!any_lane(reaches)) continue;
        for (int lane = 0; lane < min(kWidth, rows_ - r * kWidth); ++lane) {
          if (!reaches[lane]) continue;
          const RowHeap heap = heap_of(at, r * kWidth + lane);
          const Ranked<Acc> entry{values[lane], static_cast<int>(column_ + c)};
          if (entry.outranks(heap.list.get(0))) heap.replace(0, entry);
          bounds[r][lane] = heap.list.get(0).value;
        }
      }
    }
  }

  static void fill(V* first, int64_t count, Acc value) {
    std::fill(first, first + count * kTileVectors, Math::splat(value));
  }

  void start(const Instruction& at) const {
    V* const state = vectors(at.result);
    switch (at.opcode) {
      case Opcode::dot:
      case Opcode::distance:
        for (int row = 0; row < kRows; ++row) {
          const Acc* from = address<Acc>(at.details[0], row, 0);
          for (int64_t k = 0; k < at.details[2]; ++k)
            vectors(at.a)[k * kTileVectors + row / kWidth][row % kWidth] = from[k];
        }
        return;
      case Opcode::add_to_columns: return hold_values_of_rows(at);
      case Opcode::sum: return fill(state, 1, 0);
      case Opcode::product: return fill(state, 1, 1);
      case Opcode::weighted_sum: return fill(state, at.details[2], 0);
      case Opcode::softmax:
        fill(state, 1, -Math::kLargest);
        return fill(state + kTileVectors, 1 + at.details[2], 0);
      case Opcode::best:
        fill(state, 1, Math::kInfinity);  // Nothing reaches the bound of a row past the last.
        for (int row = 0; row < rows_; ++row) {
          state[row / kWidth][row % kWidth] = -Math::kInfinity;
          for (int i = 0; i < at.details[1]; ++i)
            heap_of(at, row).list.set(i, Ranked<Acc>::unfilled());
        }
        return;
      default: return;
    }
  }

  void store(int64_t buffer, int64_t first, int64_t count, const V* state) const {
    for (int row = 0; row < rows_; ++row) {
      Acc* to = address<Acc>(buffer, row, split_) + first;
      for (int64_t i = 0; i < count; ++i)
        to[i] = state[i * kTileVectors + row / kWidth][row % kWidth];
    }
  }

  void finish(const Instruction& at) const {
    const V* const state = vectors(at.result);
    const int64_t buffer = at.details[0];
    switch (at.opcode) {
      case Opcode::sum: return store(buffer, at.details[1], 1, state);
      case Opcode::product: return store(buffer, 0, 1, state);
      case Opcode::weighted_sum: return store(buffer, 0, at.details[2], state);
      case Opcode::softmax:
        store(buffer, 0, 1, state), store(buffer + 1, 0, 1, state + kTileVectors);
        if (at.details[1] >= 0) store(buffer + 2, 0, at.details[2], state + 2 * kTileVectors);
        return;
      case Opcode::best:
        for (int row = 0; row < rows_; ++row) heap_of(at, row).sort();
        return;
      default: return;
    }
  }

  const Launch& launch_;
  const int64_t group_, split_, first_row_, part_;
  const int rows_;
  const std::unique_ptr<Slot[]> memory_;
  std::unique_ptr<int64_t[]> offsets_;  // Of the group, in each buffer.
  int64_t column_ = 0;                  // The tile's first.
  int columns_ = 1;
};

}  // namespace

template <>
int CpuTask<kIsa>::rows(const Launch& launch) {
  return launch.is_double ? Task<double>::kRows : Task<float>::kRows;
}

template <>
void CpuTask<kIsa>::run(const Launch& launch, int64_t group, int64_t split, int64_t first_row,
                        int64_t part) {
  launch.is_double ? Task<double>(launch, group, split, first_row, part).run()
                   : Task<float>(launch, group, split, first_row, part).run();
}

}  // namespace jax_ops::pairs
