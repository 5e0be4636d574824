// How a grid covers a row space.
//
// A team is the threads that hold one row together: part of a warp, a warp, or a block. A team
// keeps its columns and walks down the rows of one group, so what belongs to the columns (weights,
// and their gradients) can stay in its registers. A row too wide for one team is cut into segments,
// whose teams meet in a cluster or, failing that, between two passes.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/rows.h"
#include "gpu/host/device.h"

namespace jax_ops::gpu {

// Rows that a walking team has on their way. More only crowd the memory's queues.
constexpr int kStages = 3;
constexpr int kMaxReducerBytes = 16;

constexpr int kPartsPerLane = 4;

// Shared memory holds a cluster's two mailboxes, the exchanges' buffers, and then the stages.
constexpr int kMailboxesBytes = 16;

// Partial results that meet in shared memory, in two buffers that are used in turn.
struct Exchange {
  int parts;
  int lanes;  // That share the work of merging them.
  // Multiples of 16. Each lane loads kPartsPerLane parts whether they exist or not.
  int offset, buffer_bytes;

  int end() const { return offset + 2 * buffer_bytes; }
};

struct TeamLayout {
  Divisor threads;   // In a team.
  Divisor segments;  // Teams side by side on a row.
  Divisor slots;     // Rows of a group in hand at once: slot s walks rows s, s + slots, ...
  uint32_t teams_per_block;
  int steps;
  uint32_t slots_in_last_step;
  Exchange in_block, in_cluster;
  int stages_offset;
  bool is_clustered;
};

// The two passes over rows whose segments are not in one cluster.
enum class Pass {
  kOnly,
  kMeasure,  // Each team writes its segment's partial result, and stops there.
  kApply,    // The merged result is in the place of segment 0.
};

struct Split {
  Pass pass;
  RowView partials;  // A reducer for each segment of each row.
};

// What accesses have to be ready for. Each level costs instructions and registers.
enum class Edges {
  kWholePacks,  // Rows are whole packs, and take one pass.
  kCutPacks,    // A row may start and end inside a pack, at the same place in every array.
  kUnaligned,   // An array's packs may be at any address.
};

// Which compiled tile a launch takes. The common calls have tiles that know their types: every
// array is float16, bfloat16 or float32, or narrow ones are bfloat16 and wide ones float32, and all
// are aligned alike. A general tile takes any call, through uniform branches.
struct TileChoice {
  DType narrow, wide;  // In a general tile, only the size of `wide` matters.
  Edges edges;         // kUnaligned stands for a general tile.
  int packs;           // For each thread.

  bool is_general() const { return edges == Edges::kUnaligned; }
  void generalize_if(bool condition) { edges = condition ? Edges::kUnaligned : edges; }
};

// The most packs that a kernel has registers for in a thread, by the size of the wide type.
struct PackLimits {
  int of_16_bits, of_32_bits;

  constexpr int of(int element_bytes) const { return element_bytes == 2 ? of_16_bits : of_32_bits; }
};

constexpr int general_packs(int element_bytes) { return element_bytes == 2 ? 1 : 2; }

// Everything that a plan depends on, but for the device.
struct RowWork {
  int64_t groups, rows, width;
  int64_t max_slots;     // Where each slot has partial results to store; else 0.
  TileChoice tile;       // But for its packs, which the plan chooses.
  int64_t staged_bytes;  // For each element, over the arrays that are read.
  PackLimits limits;
  int64_t starts_cheaply;  // Whether a walking team has little to load before its rows.
};

struct Role {
  RowView view;
  bool is_wide, is_input;
};

// The first array is the team's leader.
RowWork row_work(const RowSpace& space, std::initializer_list<Role> arrays, PackLimits limits);

struct TeamPlan {
  TileChoice tile;
  TeamLayout layout;
  LaunchShape launch;

  bool takes_two_passes() const { return layout.segments.value > 1 && !layout.is_clustered; }
};

// Teams that walk many rows, through stages in shared memory. This serves any work.
TeamPlan plan_walk(const RowWork& work, const Device& device);

// Teams that load `rows` rows at once, store them and end. With few registers to a thread, the
// device hides their latency by itself and keeps its accesses in order, which memory likes best.
// It takes rows of whole packs that one block can hold, in a tile that is not general.
std::optional<TeamPlan> plan_sweep(const RowWork& work, const Device& device, int rows);

constexpr int kHeldPacks = 8;

// Teams that hold one row in shared memory, and end. A thread takes an even number of packs,
// and if it can kHeldPacks, so that finding its place and meeting the others cost little. It takes
// rows of whole packs that a block or a cluster has room for, in a tile that is not general.
std::optional<TeamPlan> plan_hold(const RowWork& work, const Device& device);

// A bound on a plan's segments, from the shape alone: no device's teams are narrower than this.
inline int64_t max_segments(int64_t width) { return ceil_div(width + 7, 1024); }

}  // namespace jax_ops::gpu
