#include "ops/pairs/handlers.h"

#include "gpu/host/kernels.h"
#include "ops/pairs/bytecode.h"
#include "xla/handlers.h"

namespace jax_ops::pairs {
namespace {

constexpr char kTarget[] = "pairs";

gpu::Binary binary_of(const xla::Call& call) {
  return {call.attribute<std::string_view>("binary"), call.attribute<std::string_view>("digest"),
          static_cast<int>(call.attribute<int64_t>("shared_bytes"))};
}

struct LoadKernel {
  static constexpr auto& kName = kTarget;
  static void run(const xla::Call& call) { gpu::loaded(binary_of(call)); }
};

// Python has made every decision, for a GPU as for the CPU.
struct PairsOp {
  static constexpr auto& kName = kTarget;

  static const xla::Call& decode(const xla::Call& call) { return call; }

  static void run_cpu(const xla::Call& call, cpu::Pool& pool) {
    const auto number = [&](const char* name) { return call.attribute<int64_t>(name); };
    const auto extents = call.attribute<xla::Numbers>("extents");
    const auto code = call.attribute<xla::Numbers>("code");
    Launch launch{number("rows"),          number("columns"), number("splits"),
                  number("split_columns"), number("vectors"), call.attribute<bool>("is_double")};
    for (int i = 0; i < call.buffers(); ++i) launch.buffers.push_back(call.buffer(i).data);
    launch.tile_map = number("tile_map");
    launch.present_rows = number("present_rows");
    launch.present_columns = number("present_columns");
    launch.extents = extents.begin(), launch.rank = extents.size();
    launch.strides = call.attribute<xla::Numbers>("strides").begin();
    launch.instructions = reinterpret_cast<const Instruction*>(code.begin());
    launch.for_each_tile = launch.instructions + number("for_each_task");
    launch.end = reinterpret_cast<const Instruction*>(code.end());

    int64_t groups = 1;
    for (const int64_t extent : extents) groups *= extent;
    cpu::visit_instruction_set([&](auto isa) {
      const int64_t rows = CpuTask<isa>::rows(launch), blocks = ceil_div(launch.rows, rows);
      const int64_t pairs = rows * min(launch.split_columns, launch.columns);
      const auto run = [&](int64_t group, int64_t task, int64_t part) {
        CpuTask<isa>::run(launch, group, task / blocks, task % blocks * rows, part);
      };
      const int64_t tasks = launch.splits * blocks;
      const int64_t parts = number("parts"), sharing = number("sharing");
      if (parts == 0)
        return pool.for_parts(groups, tasks, pairs, [&](int64_t g, int64_t t) { run(g, t, 0); });
      // So many neighbouring groups are `sharing` results. A part has whole groups if it can.
      const int64_t unit = parts <= sharing ? tasks : 1, units = sharing * tasks / unit;
      const auto run_part = [&](int64_t owner, int64_t part) {
        for (int64_t i = units * part / parts * unit; i < units * (part + 1) / parts * unit; ++i)
          run(owner * sharing + i / tasks, i % tasks, part);
      };
      pool.for_parts(groups / sharing, parts, ceil_div(pairs * sharing * tasks, parts), run_part);
    });
  }

  // The kernel's argument is laid out as in device/arguments.h. The first buffers have tensor maps.
  static void run_gpu(const xla::Call& call, gpu::Stream stream) {
    const auto box_rows = call.attribute<xla::Numbers>("box_rows");
    const auto numbers = call.attribute<xla::Numbers>("numbers");
    alignas(TensorMapBits) char argument[4096];
    char* next = argument;
    const auto append = [&](const auto& value) {
      require(next + sizeof(value) <= std::end(argument), "too many operands");
      std::memcpy(next, &value, sizeof(value));
      next += sizeof(value);
    };
    for (size_t i = 0; i < box_rows.size(); ++i) {
      const Buffer buffer = call.buffer(i);
      const int64_t* shape = buffer.shape;
      append(gpu::tensor_map(
          {buffer.data, size_of(buffer.dtype), shape[0], shape[1], shape[3], shape[2]},
          box_rows[i]));
    }
    for (int i = 0; i < call.buffers(); ++i) append(call.buffer(i).data);
    for (const int64_t number : numbers) append(number);

    const gpu::Binary binary = binary_of(call);
    const int threads = call.attribute<int64_t>("threads");
    gpu::launch(gpu::loaded(binary),
                {call.attribute<int64_t>("blocks"), threads, binary.shared_bytes}, stream,
                argument);
  }
};

}  // namespace

void add_targets(xla::Targets& targets) { xla::add_targets<PairsOp, LoadKernel>(targets); }

}  // namespace jax_ops::pairs
