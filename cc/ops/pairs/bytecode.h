// A program as the CPU interprets it. jax_ops/_src/pairs/cpu.py assembles one.
#pragma once

#include <vector>

#include "cpu/instruction_sets.h"
#include "ops/pairs/device/operations.h"

namespace jax_ops::pairs {

// An instruction works through a tile: this many vectors, with a row in each lane, for each of this
// many columns. A few such tiles fit in L1.
constexpr int kTileVectors = 4, kTileColumns = 16;
constexpr int kMappedSide = 64;

// clang-format off
#define JAX_OPS_OTHER_OPCODES(X) \
  X(number) X(read_float) X(read_integer) X(read_boolean) X(look_up) X(select) \
  X(dot) X(distance) X(sum) X(weighted_sum) X(softmax) X(best) X(product) \
  X(add_to_columns) X(add_to_element) X(add_to_table)

#define JAX_OPS_FLOAT(name, ...) float_##name,
#define JAX_OPS_INTEGER(name, ...) integer_##name,
#define JAX_OPS_OTHER(name) name,
enum class Opcode : int64_t {
  JAX_OPS_FLOAT_OPERATIONS(JAX_OPS_FLOAT)
  JAX_OPS_INTEGER_OPERATIONS(JAX_OPS_INTEGER)
  JAX_OPS_OTHER_OPCODES(JAX_OPS_OTHER)
};
#undef JAX_OPS_FLOAT
#undef JAX_OPS_INTEGER
#undef JAX_OPS_OTHER

#define JAX_OPS_FLOAT(name, ...) "floats::" #name,
#define JAX_OPS_INTEGER(name, ...) "integers::" #name,
#define JAX_OPS_OTHER(name) #name,
constexpr const char* kOpcodeNames[] = {
  JAX_OPS_FLOAT_OPERATIONS(JAX_OPS_FLOAT)
  JAX_OPS_INTEGER_OPERATIONS(JAX_OPS_INTEGER)
  JAX_OPS_OTHER_OPCODES(JAX_OPS_OTHER)
};
#undef JAX_OPS_FLOAT
#undef JAX_OPS_INTEGER
#undef JAX_OPS_OTHER
// clang-format on

// Some vectors of a task's memory. A value that no row or no column changes is held only once for
// all of them, and has a stride of 0.
struct Register {
  int64_t first, row_stride, column_stride;
};

// The details are, for each opcode that has any:
//   number:       its bits
//   read_*:       the buffer, and the place in its vector
//   look_up:      the buffer; a is the place
//   dot:          the rows' buffer, the columns', their length
//   distance:     the same, and the buffer of the scales or -1
//   sum:          the result's buffer and the place in its vector; it adds a × b
//   weighted_sum: the result's buffer, that of the values, their length
//   softmax:      the same, where the values may be -1; its results are three buffers in a row
//   best:         the buffer of the values, which that of the indices follows, and k; b is the mask
//   product:      the result's buffer
//   add_to_columns: as for weighted_sum, with the rows' values, and the result's stride for parts
//   add_to_element: the result's buffer, the place in its vector, and its stride for parts
//   add_to_table:   the buffer and that stride; b is the place, and each entry is a sum and its
//   error
// The last three add to memory, so the tasks of a part run one after another.
// A sink keeps its state in `result`. A product keeps its rows' vectors in `a`.
struct Instruction {
  Opcode opcode;
  Register result, a, b, c;
  int64_t details[4];
};

// Each buffer has a stride, in elements, for each axis of the batch, for rows, and for columns or,
// in a result, splits.
struct Launch {
  int64_t rows, columns, splits, split_columns, vectors;
  bool is_double;
  std::vector<char*> buffers;
  const int64_t *extents, *strides;
  int rank;
  int64_t tile_map;  // A buffer, or -1. It is as in device/tiles.h, for squares of kMappedSide.
  // Buffers, or -1. Where they are false, that side's values may hold anything.
  int64_t present_rows, present_columns;
  // Those that no column changes come first, and run once for each task.
  const Instruction *instructions, *for_each_tile, *end;
};

// interpreter.simd.cc defines it for the instruction set that it is compiled for.
template <cpu::Isa>
struct CpuTask {
  static int rows(const Launch& launch);
  static void run(const Launch& launch, int64_t group, int64_t split, int64_t first_row,
                  int64_t part);
};

}  // namespace jax_ops::pairs
