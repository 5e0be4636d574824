// Which kernel reduces a product, and in how many parts.
#pragma once

#include "gpu/host/device.h"
#include "ops/matmul/arguments.h"

namespace jax_ops::matmul {

constexpr int kCpuTaskRows = 128;

// From the shapes alone, since lowering does not know the device and must size the fields.
int64_t splits(bool gpu, int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes,
               int64_t k);

// The workspace for a GPU's lists of the k best, from the shapes alone.
int64_t list_bytes(int64_t groups, int64_t rows, int64_t splits, int k, int64_t accumulator_bytes,
                   int64_t operand_bytes);

// How many rows stay in a GPU's cache while the columns stream past.
int band_rows(int64_t row_bytes);

// The common reductions of an affine function of the product have epilogues of their own.
enum class Epilogue { kMax, kArgMax, kLogSumExp, kBest, kSoftmax, kGeneral };

struct Plan {
  Epilogue epilogue;
  bool uses_warpgroups;
};

Plan plan(const Product& product, const gpu::Device& device);

// Whether the columns' operand is K × N in memory. Of the GPU loops only Hopper's reads that,
// and only with 16-bit elements in aligned rows.
inline bool has_columns_across(const Product& product) {
  return product.columns.column_stride > size_of(product.columns.dtype);
}

}  // namespace jax_ops::matmul
