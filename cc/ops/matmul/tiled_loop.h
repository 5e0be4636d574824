// The main loop for any GPU: a block takes some rows, and one split's tiles of columns in turn.
#pragma once

#include "gpu/device/matrix.h"
#include "gpu/device/scalar_math.h"
#include "gpu/device/slice_source.h"
#include "ops/matmul/schedule.h"

namespace jax_ops::matmul {

constexpr int kTiledThreads = 128;
constexpr int kTiledSlices = 4, kSlicesAtOnce = 2;

template <class T, int kThreadRows, int kThreadColumns, class Instruction = gpu::Instruction<T>>
struct TiledLoop {
  using Layout = Instruction;
  using Acc = std::conditional_t<sizeof(T) == 8, double, float>;
  using Sum = std::conditional_t<sizeof(T) == 1, int, Acc>;
  static constexpr int kRows = 32 * kThreadRows, kColumns = 4 * kThreadColumns;
  static constexpr int kSliceBytes = (kRows + kColumns) * gpu::Slice::kRowBytes;

  template <class Kernel>
  static void launch(Kernel kernel, const Product& product, gpu::Stream stream) {
    const int slices = gpu::current_device().has_async_copy ? kTiledSlices : 1;
    Product dealt = deal(product, kRows, kColumns, kColumns, INT32_MAX);
    // It takes several launches only where the workspace has no lists for more blocks.
    for (; dealt.first_item < dealt.items; dealt.first_item += dealt.blocks) {
      const int64_t blocks = min(dealt.blocks, dealt.items - dealt.first_item);
      gpu::vendor::launch(kernel, {blocks, kTiledThreads, slices * kSliceBytes}, stream, dealt);
    }
  }

  JAX_OPS_DEVICE static Item item(const Product& product) {
    return {product, product.first_item + gpu::vendor::block_index(), kRows};
  }

  template <class Epilogue>
  JAX_OPS_DEVICE static void run(const Product& product, const Item& item, Epilogue& epilogue) {
    using namespace gpu;
    const TileRange tiles(product, item.split, kColumns);
    const int row_bytes = product.depth * sizeof(T);
    const auto slice = [&](int number, int row) {
      return Slice{vendor::shared_memory() + number * kSliceBytes + row * Slice::kRowBytes};
    };
    const char* const all_columns = product.columns.at(product.space, item.group, 0);
    const auto columns_of = [&](int tile) {
      return Source<kColumns>(all_columns, tile * kColumns, product.space.width, row_bytes);
    };
    const Source<kRows> rows(product.rows.at(product.space, item.group, 0), item.first_row,
                             product.space.rows, row_bytes);
    Source<kColumns> columns = columns_of(tiles.begin);

    // A step is the slices between two barriers. With asynchronous copies there is room for
    // several.
    const bool is_async = vendor::has_async_copy();
    const int at_once = is_async ? kSlicesAtOnce : 1,
              stages = is_async ? kTiledSlices / kSlicesAtOnce : 1;
    const int step_bytes = at_once * Slice::kRowBytes,
              steps = (row_bytes + step_bytes - 1) / step_bytes;
    // Where the stages hold K a whole number of times, each keeps its part of the rows.
    int tiles_to_fill = stages % steps == 0 ? stages / steps : INT32_MAX;
    const auto each_slice = [&](int stage, auto use) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kSlicesAtOnce; ++i) {
        if (i < at_once)
          use(slice(stage * at_once + i, 0), slice(stage * at_once + i, kRows),
              i * Slice::kRowBytes);
      }
    };

    int next_tile = tiles.begin, next_byte = 0;
    const auto fetch = [&](int stage) {
      if (next_tile >= 0) {
        each_slice(stage, [&](Slice, Slice to, int byte) {
          columns.copy(to, next_byte + byte, row_bytes);
        });
        if (tiles_to_fill > 0) {
          each_slice(stage, [&](Slice to, Slice, int byte) {
            rows.copy(to, next_byte + byte, row_bytes);
          });
        }
        next_byte += step_bytes;
        if (next_byte >= row_bytes) {
          next_byte = 0, next_tile = tiles.after(vendor::first_argument(product), next_tile),
          --tiles_to_fill;
          columns = columns_of(next_tile);
        }
      }
      is_async ? vendor::commit_copies() : vendor::sync_block();
    };
    JAX_OPS_ROLLED
    for (int stage = 0; stage < stages - 1; ++stage) fetch(stage);

    unsigned stage = 0;
    for (int tile = tiles.begin; tile >= 0;
         tile = tiles.after(vendor::first_argument(product), tile)) {
      Sum sums[kThreadRows][kThreadColumns] = {};
      JAX_OPS_ROLLED
      for (int left = row_bytes; left > 0; left -= step_bytes, stage = (stage + 1) % stages) {
        if (is_async) vendor::wait_copies<kTiledSlices / kSlicesAtOnce - 2>();
        vendor::sync_block();  // Everyone's copies are in, and everyone has left the last stage.
        fetch((stage + stages - 1) % stages);
        each_slice(stage, [&](Slice a, Slice b, int byte) {
          if constexpr (kDifferences) {
            Layout::subtract_squares(sums, a, b, left - byte);
          } else {
            Layout::multiply(sums, a, b);
          }
        });
      }
      Acc values[kThreadRows][kThreadColumns];
      unrolled<kThreadRows>([&](int r) {
        unrolled<kThreadColumns>([&](int c) {
          values[r][c] =
              kDifferences ? in_turn(nearness<ScalarMath<Acc>>(in_turn(sums[r][c]))) : sums[r][c];
        });
      });
      epilogue.add(values, tile * kColumns);
    }
    epilogue.finish();
  }

 private:
  template <int kCount>
  using Source = gpu::SliceSource<kCount, kTiledThreads>;

  static constexpr bool kDifferences = std::is_same_v<Layout, gpu::DifferenceInstruction<T>>;

  // Or a whole tile's comparisons are made first, and overflow the scalar registers.
  JAX_OPS_DEVICE static Acc in_turn(Acc value) {
    if constexpr (sizeof(Acc) == 4) {
      auto bits = bit_cast<uint32_t>(value);
      gpu::vendor::obscure(bits);
      return bit_cast<Acc>(bits);
    } else {
      return value;
    }
  }
};

// Calls `visit` with a value of the type that the instruction takes.
template <class Visitor>
void visit_operand(const Product& product, Visitor visit) {
  switch (product.rows.dtype) {
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kFloat32: return product.exact ? visit(float{}) : visit(gpu::TensorFloat32{});
    default: require(false, "unsupported operands");
  }
}

}  // namespace jax_ops::matmul
