#include "ops/elementwise/handlers.h"

#include "ops/elementwise/kernels.h"
#include "xla/handlers.h"

namespace jax_ops::elementwise {
namespace {

struct Arguments {
  Formula formula;
  Modes modes;
};

struct ElementwiseOp {
  static constexpr char kName[] = "elementwise";

  static Arguments decode(const xla::Call& call) {
    const Buffer buffers[kArrays] = {call.result("y"), call.operand("x0"), call.operand("x1"),
                                     call.operand("x2"), call.operand("scales")};
    const Modes modes = Modes::from(buffers, call.attribute<std::string_view>("places"));
    Formula formula{static_cast<int>(modes.arrays) - 1};
    for (int array = 0; array < kArrays; ++array)
      formula.data[array] = buffers[array].data, formula.dtypes[array] = buffers[array].dtype;
    const auto unary = call.attribute<xla::Numbers>("unary"),
               combine = call.attribute<xla::Numbers>("combine");
    for (int term = 0; term < formula.terms; ++term) {
      formula.unary[term] = static_cast<Unary>(unary[term]);
      formula.combine[term] = static_cast<Combine>(combine[term]);
    }
    return {formula, modes};
  }

  static void run_cpu(const Arguments& arguments, cpu::Pool& pool) {
    const Formula& formula = arguments.formula;
    const CpuPlan& plan =
        cpu_plan(arguments.modes, formula.only_moves() ? 0 : size_of(formula.dtypes[kScales]));
    cpu::prefer_huge_pages(formula.data[kResult],
                           arguments.modes.elements() * size_of(formula.dtypes[kResult]));
    const auto run = cpu::visit_instruction_set([](auto isa) { return &CpuTile<isa>::run; });
    pool.for_each(plan.grid.tiles, [&](int64_t tile) { run(formula, plan, tile); });
  }

  static void run_gpu(const Arguments& arguments, gpu::Stream stream) {
    for (int array = 0; array < kTiledArrays; ++array)
      require(reinterpret_cast<uintptr_t>(arguments.formula.data[array]) % kPackBytes == 0,
              "operands are not aligned");
    launch(arguments.formula, gpu_plan(arguments.modes, gpu::current_device()), stream);
  }
};

}  // namespace

void add_targets(xla::Targets& targets) { xla::add_targets<ElementwiseOp>(targets); }

}  // namespace jax_ops::elementwise
