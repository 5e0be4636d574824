#include "ops/matmul/handlers.h"

#include <utility>

#include "core/row_shape.h"
#include "ops/matmul/kernels.h"
#include "xla/handlers.h"

namespace jax_ops::matmul {
namespace {

struct ProductOp {
  static constexpr char kName[] = "matmul_reduce";

  static Product decode(const xla::Call& call) {
    const Buffer rows = call.operand("rows"), columns = call.operand("columns");
    // Every result has all of the leading axes. The last has size 1, and stands for the rows.
    const int rank = rows.rank - 2;
    const RowShape shape(rank, {call.first_result()}, rank - 1);
    const auto matrix = [&](const Buffer& buffer, bool is_transposed) -> MatrixView {
      if (!buffer) return {};
      require(buffer.rank == rank + 2, "operands of different ranks");
      const int64_t height = buffer.shape[rank], width = buffer.shape[rank + 1],
                    bytes = size_of(buffer.dtype);
      MatrixView view{shape.view(buffer, height * width), width == 1 ? 0 : bytes};
      view.row_stride = height == 1 ? 0 : width * bytes;
      if (is_transposed) std::swap(view.row_stride, view.column_stride);
      return view;
    };
    const bool rows_transposed = call.attribute<bool>("rows_transposed");
    const bool columns_transposed = call.attribute<bool>("columns_transposed");
    const bool swapped = call.attribute<bool>("swapped");

    Product product{shape.space()};
    product.space.rows = rows.shape[rank + rows_transposed];
    product.space.width = columns.shape[rank + columns_transposed];
    product.depth = rows.shape[rank + !rows_transposed];
    product.rows = matrix(rows, rows_transposed);
    product.columns = matrix(columns, columns_transposed);
    product.exact = call.attribute<bool>("exact");
    product.differences = call.attribute<bool>("differences");
    product.gate = reinterpret_cast<const int*>(call.operand("gate").data);

    for (int step = 0; step < kSteps; ++step) {
      product.terms[step] = matrix(call.operand(kStepNames[step]), swapped);
      product.steps |= bool(product.terms[step]) << step;
    }
    product.activation = static_cast<Unary>(call.attribute<int64_t>("activation"));
    product.steps |= (product.activation != Unary::kIdentity) << kActivation;
    product.where = matrix(call.operand("where"), swapped);
    product.where_bits = matrix(call.operand("where_bits"), false);
    product.left_out = matrix(call.operand("left_out"), swapped);
    product.limit = reinterpret_cast<const int*>(call.operand("limit").data);

    product.product = matrix(call.result("product"), swapped);
    product.splits = call.attribute<int64_t>("splits");
    product.band_rows = band_rows(product.depth * size_of(rows.dtype));
    for (int field = 0; field < kFields; ++field) {
      product.fields[field] = call.result(kFieldNames[field]).data;
      if (product.fields[field]) product.wanted |= bit(static_cast<Field>(field));
    }
    const Buffer lists = call.result("workspace");
    product.best = {{static_cast<int>(call.attribute<int64_t>("k")), lists.data},
                    call.result("values").data,
                    reinterpret_cast<int*>(call.result("indices").data),
                    lists.bytes()};
    return product;
  }

  static void run_cpu(const Product& product, cpu::Pool& pool) {
    if (product.is_skipped()) return;
    const auto run = cpu::visit_instruction_set([](auto isa) { return &CpuTask<isa>::run; });
    const int64_t blocks = ceil_div(product.space.rows, kCpuTaskRows);
    pool.for_each(product.space.groups * product.splits * blocks, [&](int64_t task) {
      const int64_t part = task / blocks;
      run(product, part / product.splits, part % product.splits, task % blocks * kCpuTaskRows);
    });
  }

  static void run_gpu(const Product& product, gpu::Stream stream) {
    auto addresses = reinterpret_cast<uintptr_t>(product.product.data);
    const auto add = [&](const MatrixView& view) {
      addresses |= reinterpret_cast<uintptr_t>(view.data);
    };
    add(product.rows), add(product.columns), add(product.where_bits);
    for (const MatrixView& view : product.terms) add(view);
    require(addresses % 16 == 0, "operands are not aligned");

    const auto [epilogue, uses_warpgroups] = plan(product, gpu::current_device());
    require(uses_warpgroups || !has_columns_across(product),
            "the program was lowered for another GPU");
    require(product.depth * size_of(product.rows.dtype) < 1 << 30, "K is too large");
    if constexpr (build::kHasHopperKernels) {
      if (epilogue == Epilogue::kSoftmax) return launch_warpgroups_softmax(product, stream);
      if (uses_warpgroups) {
        return epilogue == Epilogue::kGeneral ? launch_warpgroups_general(product, stream)
                                              : launch_warpgroups(product, epilogue, stream);
      }
    }
    if (epilogue == Epilogue::kBest) return launch_tiled_best(product, stream);
    if (epilogue == Epilogue::kGeneral) return launch_tiled_general(product, stream);
    launch_tiled(product, epilogue, stream);
  }
};

}  // namespace

void add_targets(xla::Targets& targets) { xla::add_targets<ProductOp>(targets); }

}  // namespace jax_ops::matmul
