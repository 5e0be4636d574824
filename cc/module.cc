// The Python module: FFI handlers, workspace sizes and facts about the build.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "build_facts.h"
#include "cpu/instruction_sets.h"
#include "gpu/host/device.h"
#include "ops/blocks/handlers.h"
#include "ops/blocks/plan.h"
#include "ops/elementwise/arrangement.h"
#include "ops/elementwise/handlers.h"
#include "ops/matmul/handlers.h"
#include "ops/matmul/plan.h"
#include "ops/norm/handlers.h"
#include "ops/norm/plan.h"
#include "ops/pairs/bytecode.h"
#include "ops/pairs/handlers.h"
#include "ops/reduce/handlers.h"
#include "ops/reduce/plan.h"

namespace jax_ops {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::list targets() {
  xla::Targets targets;
  blocks::add_targets(targets);
  elementwise::add_targets(targets);
  matmul::add_targets(targets);
  norm::add_targets(targets);
  pairs::add_targets(targets);
  reduce::add_targets(targets);

  nb::list list;
  for (const xla::Target& target : targets) {
    nb::object handlers = nb::capsule(target.handler);
    if (target.initializer) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(target.initializer), stages["execute"] = handlers;
      handlers = stages;
    }
    list.append(nb::make_tuple(target.name, target.platform, handlers));
  }
  return list;
}

// What Hopper would do with arrays of these shapes, the result first. It is for the tests.
nb::dict describe_elementwise(const std::vector<std::vector<int64_t>>& shapes,
                              std::string_view places, int element_bytes) {
  using namespace elementwise;
  Buffer buffers[kArrays];
  for (size_t i = 0; i < min<size_t>(shapes.size(), kTiledArrays); ++i)
    buffers[i] = {nullptr, static_cast<DType>(element_bytes), shapes[i].data(),
                  static_cast<int>(shapes[i].size())};
  const Modes modes = Modes::from(buffers, places);
  const GpuPlan& plan = gpu_plan(modes, {32, 132, 1024, 512, 2048, 1 << 16, 227 << 10, 228 << 10});
  nb::list extents, run_bytes;
  for (int mode = 0; mode < modes.rank; ++mode) extents.append(modes.of[mode].extent);
  for (int array = 0; array < modes.arrays; ++array) run_bytes.append(plan.images[array].run_bytes);
  nb::dict facts;
  facts["extents"] = extents, facts["run_bytes"] = run_bytes, facts["tiles"] = plan.grid.tiles;
  facts["workers"] = plan.workers, facts["steps"] = plan.steps;
  facts["shared_bytes"] = plan.shared_bytes, facts["bank_conflicts"] = bank_conflicts(plan, modes);
  return facts;
}

void define_build_facts(nb::module_& module) {
  module.attr("version") = build::kVersion;
  module.attr("source_hash") = JAX_OPS_SOURCE_HASH;
  module.attr("gpu_vendor") = build::kGpuVendor;
  module.attr("gpu_platform") = build::kGpuPlatform;
  module.attr("gpu_has_float64") = build::kGpuHasFloat64;
  module.attr("gpu_architectures") =
      nb::cast(build::kGpuArchitectures).attr("replace")(";", " ").attr("split")();
  module.def("cpu_instruction_sets", cpu::supported_instruction_sets);
  module.def("use_cpu_instruction_set", cpu::use_instruction_set, "name"_a);
  if constexpr (!build::kGpuPlatform.empty()) {
    module.def("gpu_driver_version", [] { return gpu::versions().driver; });
    module.def("gpu_toolkit_version", [] { return gpu::versions().toolkit; });
    module.def("use_portable_gpu_paths", gpu::use_portable_paths, "portable"_a);
    module.def("uses_portable_gpu_paths", gpu::uses_portable_paths);
  }
}

}  // namespace

NB_MODULE(_jax_ops, module) {
  define_build_facts(module);
  module.def("targets", targets);
  module.attr("blocks_max_rank") = blocks::kMaxRank;
  module.def("blocks_cell_extents", blocks::cell_extents, "shape"_a, "block"_a, "windows"_a);
  module.def("describe_elementwise", describe_elementwise, "shapes"_a, "places"_a,
             "element_bytes"_a);
  module.attr("field_names") = std::vector<std::string>(kFieldNames, kFieldNames + kFields);
  module.attr("max_group_rank") = kMaxGroupRank;
  module.attr("matmul_tile_columns") = matmul::kTileColumns;
  module.def("matmul_splits", matmul::splits, "gpu"_a, "groups"_a, "rows"_a, "columns"_a,
             "row_bytes"_a, "k"_a);
  module.def("matmul_list_bytes", matmul::list_bytes, "groups"_a, "rows"_a, "splits"_a, "k"_a,
             "accumulator_bytes"_a, "operand_bytes"_a);
  module.attr("pairs_opcodes") =
      std::vector<std::string>(std::begin(pairs::kOpcodeNames), std::end(pairs::kOpcodeNames));
  module.attr("pairs_cpu_tile") =
      nb::make_tuple(pairs::kTileVectors, pairs::kTileColumns, pairs::kMappedSide);
  module.def("reduce_parts", reduce::parts, "gpu"_a, "groups"_a, "length"_a, "inner"_a);
  module.def("softmax_workspace_bytes", reduce::softmax_workspace_bytes, "rows"_a, "width"_a,
             "accumulator_bytes"_a);
  module.def("norm_columns_per_part", norm::columns_per_part, "gpu"_a, "rows"_a, "columns"_a);
  module.def("norm_workspace_bytes", norm::workspace_bytes, "gpu"_a, "groups"_a, "rows"_a,
             "width"_a, "accumulator_bytes"_a, "parameter_gradients"_a);
}

}  // namespace jax_ops
