// The stages that a GPU's norm may have before and after its statistics: dropout, and quantizing.
#pragma once

#include "gpu/device/scalar_math.h"
#include "gpu/tile/team.h"
#include "ops/norm/arguments.h"

namespace jax_ops::norm {

// A bit for each element of the pack that starts at `column`.
template <class Tile>
JAX_OPS_DEVICE uint32_t draw_kept(const Dropout& dropout, const Seed& seed, int64_t column) {
  if constexpr (Tile::kEdges != gpu::Edges::kWholePacks)
    return dropout.keeps(seed, column, Tile::kPack) & gpu::Row<Tile>::kWhole;
  uint32_t kept = 0;
  gpu::unrolled<Tile::kPack / 4>([&](int i) {
    kept |= dropout.keeps_four(seed, static_cast<uint32_t>(column) / 4 + i) << 4 * i;
  });
  return kept;
}

template <class Acc, int kCount>
JAX_OPS_DEVICE auto dropped(const Dropout& dropout, uint32_t kept,
                            const gpu::Fragment<Acc, kCount>& values) {
  return values.generate(
      [&](int i) { return kept >> i & 1 ? values[i] * dropout.factor.as<Acc>() : 0; });
}

template <class Tile>
JAX_OPS_DEVICE gpu::Largest magnitude(const gpu::Values<Tile>& values) {
  gpu::Largest found{fabsf(static_cast<float>(values[0]))};
  gpu::unrolled<Tile::kPack - 1>(
      [&](int i) { found.merge({fabsf(static_cast<float>(values[i + 1]))}); });
  return found;
}

template <class Tile>
JAX_OPS_DEVICE gpu::Largest magnitude(const gpu::Row<Tile>& row, const gpu::PerPack<Tile>& values) {
  gpu::Largest found{0};
  gpu::unrolled<Tile::kPacks>([&](int pack) {
    if (row.has(pack)) found.merge(magnitude<Tile>(row.masked(pack, values[pack])));
  });
  return found;
}

// Of `values / scale`.
template <class Tile, class Format>
JAX_OPS_DEVICE auto codes(Format, const gpu::Values<Tile>& values, float inverse_scale) {
  gpu::Pack<uint8_t, typename Tile::Acc, Tile::kPack> pack{};
  const auto scaled = [&](int i) { return static_cast<float>(values[i]) * inverse_scale; };
  if constexpr (std::is_same_v<Format, Quantized::Int8>) {
    gpu::unrolled<Tile::kPack>(
        [&](int i) { pack.words[i / 4] |= Format::round_number(scaled(i)) << 8 * (i % 4); });
    // Only a row whose scale is not finite has a NaN, and its other values are 0.
    if (!(inverse_scale > 0)) pack = {};
  } else {
    gpu::unrolled<Tile::kPack / 2>([&](int pair) {
      const uint32_t both =
          gpu::vendor::to_float8_pair<Format>(scaled(2 * pair), scaled(2 * pair + 1));
      pack.words[pair / 2] |= both << 16 * (pair % 2);
    });
  }
  return pack;
}

}  // namespace jax_ops::norm
