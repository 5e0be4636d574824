#include "ops/matmul/plan.h"

namespace jax_ops::matmul {
namespace {

// Hopper's figures. Another device loses only the balance of its last wave.
constexpr int64_t kMultiprocessors = 132;
constexpr int64_t kBandBytes = 16 << 20;
// Starting an item takes about as long as a tile with this much of K.
constexpr int64_t kStartBytes = 256;
// And so does filling and sorting its lists, for each of their entries.
constexpr int64_t kListStartBytes = 256;
constexpr int64_t kCpuTasks = 32;

bool is_one_row(const MatrixView& view) {
  return !view || (view.row_stride == 0 && view.column_stride != 0);
}

// The steps and the mask of `AffineSteps`, and perhaps `more` steps.
bool is_affine(const Product& product, uint32_t more = 0) {
  return (product.steps & ~more) < 1 << kActivation && is_one_row(product.terms[kBias]) &&
         !product.where;
}

bool stores_softmax(const Product& product) {
  const MatrixView& view = product.product;
  return is_affine(product, 1 << kExponential | 1 << kFactor) && product.has(kExponential) &&
         view.dtype == DType::kBFloat16 && view.column_stride == 2 &&
         product.terms[kFactor].column_stride == 0 &&
         !(product.wanted & ~(bit(kLevel) | bit(kExponentials)));
}

Epilogue epilogue_for(const Product& product, bool has_warpgroups) {
  if (product.differences) return Epilogue::kBest;
  if (has_warpgroups && stores_softmax(product)) return Epilogue::kSoftmax;
  if (!is_affine(product) || product.product || product.rows.dtype == DType::kFloat64)
    return Epilogue::kGeneral;
  if (product.best.k && (has_warpgroups || size_of(product.rows.dtype) == 2))
    return Epilogue::kBest;
  if (product.wanted == bit(kMax)) return Epilogue::kMax;
  if (product.wanted == (bit(kMax) | bit(kArgMax))) return Epilogue::kArgMax;
  if (product.wanted == (bit(kLevel) | bit(kExponentials))) return Epilogue::kLogSumExp;
  return Epilogue::kGeneral;
}

bool suits_warpgroups(const Product& product) {
  return product.rows.dtype != DType::kFloat64 && !product.exact && !product.differences &&
         (!product.best.k || is_affine(product));
}

}  // namespace

int band_rows(int64_t row_bytes) {
  return clamp<int64_t>(kBandBytes / row_bytes / 256, 1, 1024) * 256;
}

int64_t splits(bool gpu, int64_t groups, int64_t rows, int64_t columns, int64_t row_bytes,
               int64_t k) {
  // A split that gives k results should have many more columns than that.
  const int64_t tiles = ceil_div(columns, kTileColumns),
                most_for_k = max<int64_t>(columns / (32 * k + 1), 1);
  if (!gpu) {
    return clamp<int64_t>(kCpuTasks / (groups * ceil_div(rows, kCpuTaskRows)), 1,
                          min(ceil_div(tiles, 4), most_for_k));
  }

  const int64_t block_rows = row_bytes <= 256 ? 256 : 128, band = band_rows(row_bytes);
  const int64_t blocks = groups * ceil_div(rows, block_rows),
                most = min(min(tiles, most_for_k), kMultiprocessors);
  const auto cost = [&](int64_t splits) {
    const int64_t item = ceil_div(tiles, splits) * max(row_bytes, kStartBytes) + kStartBytes +
                         (k ? kListStartBytes * (k + 16) : 0);
    return ceil_div(blocks * splits, kMultiprocessors) * item;
  };
  // One band's items should fill the device. More splits must gain 4%, since a short item's
  // running maximum changes more often.
  int64_t best = rows > band ? clamp<int64_t>(kMultiprocessors * block_rows / band, 1, most) : 1;
  for (int64_t candidate = best + 1; candidate <= most; ++candidate) {
    if (cost(candidate) * 100 < cost(best) * 96) best = candidate;
  }
  return best;
}

int64_t list_bytes(int64_t groups, int64_t rows, int64_t splits, int k, int64_t accumulator_bytes,
                   int64_t operand_bytes) {
  const int64_t entry_bytes = 2 * accumulator_bytes, block_rows = min<int64_t>(rows, 256);
  const int64_t block =
      block_rows * (4 * BestSpace{k}.crowded() + (rows < 256 ? 256 : 128)) * entry_bytes;
  const int64_t blocks =
      min(groups * splits * ceil_div(rows, 256), kMultiprocessors * 256 / block_rows);
  // Fewer blocks run at once, rather than take much more than the operands and the results do.
  const int64_t allowed = operand_bytes + 4 * groups * rows * k * entry_bytes + (48 << 20);
  return clamp(allowed, block, blocks * block);
}

Plan plan(const Product& product, const gpu::Device& device) {
  const bool uses_warpgroups = device.has_warpgroups && suits_warpgroups(product);
  return {epilogue_for(product, uses_warpgroups), uses_warpgroups};
}

}  // namespace jax_ops::matmul
