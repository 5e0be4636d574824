#include "ops/blocks/handlers.h"

#include <algorithm>

#include "ops/blocks/kernels.h"
#include "xla/handlers.h"

namespace jax_ops::blocks {
namespace {

Windows decode_windows(const xla::Call& call, const Buffer& array, const Buffer& blocks) {
  const auto shape = call.attribute<xla::Numbers>("shape"),
             strides = call.attribute<xla::Numbers>("strides");
  const Buffer offsets = call.operand("offsets");
  Windows windows{static_cast<int>(shape.size()),
                  {},
                  offsets.shape[0],
                  1,
                  {array.data, array.dtype},
                  {blocks.data, array.dtype},
                  offsets.data,
                  size_of(offsets.dtype) == 8};
  require(windows.rank <= kMaxRank && blocks.rank == 1 + windows.rank &&
              offsets.shape[1] == windows.rank,
          "bad rank");
  for (int axis = windows.rank - 1; axis >= 0; --axis) {
    windows.axes[axis] = {shape[axis], strides[axis], blocks.shape[1 + axis],
                          windows.block_elements};
    windows.block_elements *= blocks.shape[1 + axis];
  }
  windows.blocks.row_stride = windows.block_elements * size_of(array.dtype);
  return windows;
}

template <class Arguments>
struct BlocksOp {
  static void run_cpu(const Arguments& arguments, cpu::Pool& pool) { blocks::run(arguments, pool); }
  static void run_gpu(const Arguments& arguments, gpu::Stream stream) { launch(arguments, stream); }
};

struct LoadOp : BlocksOp<Load> {
  static constexpr char kName[] = "block_load";

  static Load decode(const xla::Call& call) {
    return {decode_windows(call, call.operand("array"), call.result("loaded")),
            call.operand("fill").data};
  }
};

template <bool kAdds>
struct UpdateOp : BlocksOp<Update> {
  static constexpr const char* kName = kAdds ? "block_add" : "block_store";

  // The result has the array's buffer, if there is an array.
  static Update decode(const xla::Call& call) {
    Update update{decode_windows(call, call.result("updated"), call.operand("blocks")), kAdds,
                  !call.operand("array")};
    std::copy_n(call.attribute<xla::Numbers>("cells").begin(), update.rank, update.cells);
    update.order = reinterpret_cast<const int*>(call.operand("order").data);
    update.cell_starts = reinterpret_cast<const int*>(call.operand("cell_starts").data);
    return update;
  }
};

}  // namespace

void add_targets(xla::Targets& targets) {
  xla::add_targets<LoadOp>(targets);
  xla::add_targets<UpdateOp<true>>(targets);
  xla::add_targets<UpdateOp<false>>(targets);
}

}  // namespace jax_ops::blocks
