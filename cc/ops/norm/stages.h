// The stages that a GPU's norm may have before and after its statistics: dropout, and quantizing.
#pragma once

#include "gpu/tile/scalar_math.h"
#include "gpu/tile/team.h"
#include "ops/norm/arguments.h"

namespace jax_ops::norm {

// `column` is that of the pack's first element.
template <class Tile>
JAX_OPS_DEVICE gpu::Values<Tile> dropped(const Dropout& dropout, const Seed& seed, int64_t column,
                                         const gpu::Values<Tile>& values) {
  using Acc = typename Tile::Acc;
  uint32_t bits = 0;
  if constexpr (Tile::kEdges == gpu::Edges::kWholePacks) {
    gpu::unrolled<Tile::kPack / 4>([&](int i) {
      bits |= dropout.keeps_four(seed, static_cast<uint32_t>(column) / 4 + i) << 4 * i;
    });
  } else {
    bits = dropout.keeps(seed, column, Tile::kPack);
  }
  return gpu::Values<Tile>::generate(
      [&](int i) { return bits >> i & 1 ? values[i] * dropout.factor.as<Acc>() : 0; });
}

template <class Tile>
JAX_OPS_DEVICE gpu::Largest magnitude(const gpu::Row<Tile>& row, const gpu::PerPack<Tile>& values) {
  gpu::Largest found{0};
  gpu::unrolled<Tile::kPacks>([&](int pack) {
    if (!row.has(pack)) return;
    const auto own = row.masked(pack, values[pack]);
    gpu::unrolled<Tile::kPack>([&](int i) { found.merge({fabsf(static_cast<float>(own[i]))}); });
  });
  return found;
}

// Of `values / scale`.
template <class Tile, class Format>
JAX_OPS_DEVICE auto codes(Format, const gpu::Values<Tile>& values, float inverse_scale) {
  gpu::Pack<uint8_t, typename Tile::Acc, Tile::kPack> pack{};
  gpu::unrolled<Tile::kPack / 2>([&](int pair) {
    const float low = static_cast<float>(values[2 * pair]) * inverse_scale,
                high = static_cast<float>(values[2 * pair + 1]) * inverse_scale;
    uint32_t both;
    if constexpr (std::is_same_v<Format, Quantized::Int8>) {
      both = Format::round_number(low) | Format::round_number(high) << 8;
    } else {
      both = gpu::vendor::to_float8_pair<Format>(low, high);
    }
    pack.words[pair / 2] |= both << 16 * (pair % 2);
  });
  // Only a row whose scale is not finite has a NaN, and its other values are 0.
  if (std::is_same_v<Format, Quantized::Int8> && !(inverse_scale > 0)) pack = {};
  return pack;
}

}  // namespace jax_ops::norm
